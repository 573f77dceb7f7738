"""Score the tasks and anchors that a run knows, and enter the scores in its record."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from parsp_mm.console import notice
from parsp_mm.data.metric import keeps_score
from parsp_mm.data.task import Task
from parsp_mm.errors import ParspError, require
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.evaluation import mean_score, score_rows
from parsp_mm.registry import metrics
from parsp_mm.scratch import Scratch
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import Entry, Learned, predictions_file
from parsp_mm.store.results import set_apart
from parsp_mm.store.stored_rows import last_predictions, stored_test
from parsp_mm.training.corrections import Asked, covered_rows, outdated_rows, plain
from parsp_mm.training.workspace import Workspace

Scored = list[dict[str, Any]]


@dataclass
class Scorer:
    backbone: Backbone
    run: RunFolder
    known: dict[str, Task] = field(default_factory=dict)
    """Tasks whose rows are at hand. The others are read again from where the record says they were."""

    def score(self, task: Task, workspace: Workspace, scratch: Scratch, covered: Collection[int] = ()) -> Scored:
        require(bool(task.rows("test")), f"task '{task.name}' has no test rows")
        rows = workspace.encode(self.backbone, task, "test")
        self.backbone.prepare(rows)
        whole = score_rows(self.backbone, task, rows, scratch)
        scored = set_apart(whole, covered)
        note = f"; {mean_score(whole):.4g} with the {len(covered)} rows that a correction overrules" if covered else ""
        notice(f"  {task.name}: {mean_score(scored):.4g} ({task.metric}){note}")
        return scored

    def score_again(
        self, entries: list[Entry], workspace: Workspace, scratch: Scratch, covers: Mapping[str, list[int]] = {}
    ) -> dict[str, Scored | None]:
        """None for a task that can no longer be scored as it was. `covers` are those of a correction in progress."""
        found = {entry.name: self._find(entry) for entry in entries if "test" in entry.digests}
        return {
            name: self.score(task, workspace, scratch, {*self._covered(name), *covers.get(name, ())}) if task else None
            for name, task in found.items()
        }

    def find_covered(self, correction: Learned, asked: Sequence[Asked], workspace: Workspace) -> None:
        """Enter in a correction which earlier test rows it overrules."""
        documents = "\n".join(row.text for row in self.known[correction.name].rows("train") if row.is_document)
        for entry in self.run.record.entries:
            if "test" not in entry.digests or not (task := self._find(entry)):
                continue
            rows = workspace.encode(self.backbone, task, "test")
            questions = list(accumulate(not row.window for row in rows))
            answers = [task.questions[at - 1].answer for at in questions]
            old = [Asked(row.prompt, plain(answer)) for row, answer in zip(rows, answers, strict=True)]
            found = {*covered_rows(old, asked), *outdated_rows(answers, documents)}
            if new := sorted(found - (before := self._covered(entry.name))):
                correction.covers[entry.name] = new
                correction.supersedes += [entry.name] * (len(new) + len(before) == len(rows))

    def restate(self, correction: Learned) -> None:
        """Once it is part of the run, the scores before it leave out the same rows as those after it."""
        earlier = self.run.record.scores[: correction.stage]
        for name in correction.covers.keys() - correction.supersedes:
            correction.scores_before[name] = [scores.get(name) for scores in earlier]
            for stage, scores in enumerate(earlier):
                if name in scores:
                    rows = self.run.predictions(stage, name)
                    scores[name] = mean_score(rows) if rows else None

    def _covered(self, name: str) -> set[int]:
        if not any(task.settings["corrects"] for task in self.run.record.tasks):
            return set()
        # Corrections of format 4 left their marks only there.
        marked = {at for at, row in enumerate(last_predictions(self.run, name)) if row.get("contradicted")}
        return marked | self.run.record.covered(name)

    def enter(self, stage: int, name: str, scored: Scored | None) -> None:
        record = self.run.record
        record.scores[stage][name] = None if scored is None else mean_score(scored)
        if scored is not None:
            file = predictions_file(stage, name)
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
