"""Score the tasks and anchors that a run knows, and enter the scores in its record."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from parsp_mm.console import notice
from parsp_mm.data.metric import keeps_score
from parsp_mm.data.task import Task
from parsp_mm.errors import ParspError, require
from parsp_mm.files import file_name
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.evaluation import mean_score, score_rows
from parsp_mm.registry import metrics
from parsp_mm.scratch import Scratch
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import Entry, Learned
from parsp_mm.store.stored_rows import stored_test
from parsp_mm.training.corrections import without_contradicted
from parsp_mm.training.workspace import Workspace

Scored = list[dict[str, Any]]


@dataclass
class Scorer:
    backbone: Backbone
    run: RunFolder
    known: dict[str, Task] = field(default_factory=dict)
    """Tasks whose rows are at hand. The others are read again from where the record says they were."""

    def score(self, task: Task, workspace: Workspace, scratch: Scratch, corrections: Sequence[Learned] = ()) -> Scored:
        require(bool(task.rows("test")), f"task '{task.name}' has no test rows")
        rows = workspace.encode(self.backbone, task, "test")
        self.backbone.prepare(rows)
        scored = without_contradicted(score_rows(self.backbone, task, rows, scratch), corrections)
        apart = sum("contradicted" in row for row in scored)
        note = f"; {apart} rows that a correction overrules are counted apart" if apart else ""
        notice(f"  {task.name}: {mean_score(scored):.4g} ({task.metric}){note}")
        return scored

    def score_again(self, entries: list[Entry], workspace: Workspace, scratch: Scratch) -> dict[str, Scored | None]:
        """None for a task that can no longer be scored as it was: a score on other rows would not be comparable."""
        found = {entry.name: self._find(entry) for entry in entries if "test" in entry.digests}
        corrections = [entry for entry in entries if isinstance(entry, Learned) and entry.overrules]
        corrections += [task for task in self.run.record.tasks if task.overrules]
        later = {entry.name: [one for one in corrections if one.stage > entry.stage] for entry in entries}
        return {
            name: self.score(task, workspace, scratch, later[name]) if task else None for name, task in found.items()
        }

    def enter(self, stage: int, name: str, scored: Scored | None) -> None:
        record = self.run.record
        record.scores[stage][name] = None if scored is None else mean_score(scored)
        if scored is not None:
            file = f"predictions/{stage:03}/{file_name(name)}.jsonl"
            record.predictions[stage][name] = file
            self.run.add(file, scored)

    def _find(self, entry: Entry) -> Task | None:
        try:
            task = self._from_its_file(entry) or stored_test(self.run, entry)
            self._require_comparable(entry, task)
        except ParspError as error:
            notice(f"  {entry.name} is not scored: {error}")
            return None
        return task

    def _require_comparable(self, entry: Entry, task: Task) -> None:
        metric = metrics.get(task.metric)()
        stored = (self.run.predictions(stage, entry.name) for stage in range(len(self.run.record.predictions)))
        require(
            metric.version == entry.metric_version
            or all(keeps_score(metric, task.questions, rows) for rows in stored if rows),
            f"the metric {task.metric} has changed, and would give its stored answers another score; "
            "`parsp eval --after TASK` scores any stage by today's rule",
        )

    def _from_its_file(self, entry: Entry) -> Task | None:
        task = self.known.get(entry.name) or entry.task()
        with suppress(ParspError):
            if task.test is not None and task.digest("test") == entry.digests["test"]:
                return self.known.setdefault(entry.name, task)
        return None
