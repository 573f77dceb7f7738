"""What a task has learned of its own training rows, label by label."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from statistics import fmean, median
from typing import Any

from parsp_mm.console import quoted
from parsp_mm.data.examples import Example
from parsp_mm.data.task import Task
from parsp_mm.hashing import sample
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded, common_start
from parsp_mm.model.evaluation import mean_score, score_rows
from parsp_mm.registry import metrics
from parsp_mm.scratch import Scratch
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.stored_rows import asking, last_predictions
from parsp_mm.training.corrections import plain

# Past these a sample is scored, in which every label has some rows.
MOST_ROWS, MOST_POSITIONS, FEWEST_ROWS = 256, 4096, 4
MOST_WORDS = 4
DOUBTFUL_SCORE = 50
MOST_NAMED = 10


@dataclass(frozen=True)
class OwnScore:
    metric: str
    score: float
    scored: list[dict[str, Any]]
    rows: int
    """How many could have been scored."""
    labels: list[dict[str, Any]]
    """Each with its `label`, `rows`, `score` and `is_given`."""


def score_own_rows(backbone: Backbone, task: Task, trained: Sequence[Encoded], scratch: Scratch) -> OwnScore:
    questions = [one for row in task.rows("train") for one in row.questions()]
    is_short = all(one.answer for one in questions) and 2 * sum(row.has_label for row in trained) > len(trained)
    by_label: dict[str, list[Example]] = defaultdict(list)
    for one in questions:
        by_label[plain(one.answer)].append(one)
    # Sentences are content, which a report must not pass on.
    is_named = is_short and median(len(label.split()) for label in by_label) <= MOST_WORDS
    has_labels = is_named and 2 <= len(by_label) <= len(questions) / 2
    shared = common_start(row.prompt[:-1] for row in trained)
    positions = sum(len(row.tokens) - shared for row in trained)
    affordable = min(MOST_ROWS, max(FEWEST_ROWS, MOST_POSITIONS * len(questions) // positions))
    if has_labels:
        sizes = [len(some) for some in by_label.values()]
        fitting = (most for most in range(affordable, 0, -1) if sum(min(most, size) for size in sizes) <= affordable)
        most = max(FEWEST_ROWS, next(fitting, 0))
        chosen = [one for some in by_label.values() for one in sample(some, most, 0)]
    else:
        chosen = sample(questions, affordable, 0)
    metric = _metric_for(task, questions, is_short)
    asked = replace(asking(task, chosen, task.answer_classes if backbone.task_heads else ()), metric=metric)
    rows = [row for one in asked.questions for row in backbone.windows(one, task.max_text_tokens, task.cut)]
    scored = score_rows(backbone, asked, rows, scratch)
    if not has_labels:
        return OwnScore(metric, mean_score(scored), scored, len(questions), [])
    labels = _by_label(task, by_label, scored)
    score = fmean([one["score"] for one in labels], [one["rows"] for one in labels])
    return OwnScore(metric, score, scored, len(questions), labels)


def _metric_for(task: Task, questions: Sequence[Example], is_short: bool) -> str:
    """The task's own, unless that would say nothing about these rows."""
    if any(one.is_document for one in questions):
        return "nll"
    if all(one.text for one in questions) and task.metric == "accuracy":
        return "cloze"
    if metrics.get(task.metric).is_loss:
        return "accuracy" if is_short else task.metric
    # Without test rows nobody chose `accuracy`, and prose seldom comes back word for word.
    return "nll" if task.metric == "accuracy" and not (is_short or task.test) else task.metric


def _by_label(task: Task, by_label: dict[str, list[Example]], scored: list[dict[str, Any]]) -> list[dict[str, Any]]:
    given, own = {plain(row["prediction"]) for row in scored}, defaultdict(list)
    for row in scored:
        own[plain(row["answer"])].append(row)
    is_error = metrics.get(task.metric).is_error
    return [
        {
            # What a correction says is often what must not be passed on, so the run keeps only its place.
            "label": f"the answer of {PurePath(some[0].origin).name}" if task.corrects else some[0].answer,
            "rows": len(some),
            "score": mean_score(own[label]),
            "is_given": label in given or any(row["score"] == (0 if is_error else 100) for row in own[label]),
        }
        for label, some in sorted(by_label.items())
    ]


def is_in_doubt(scored: Sequence[dict[str, Any]]) -> bool:
    """Where near answers earn part of a score, a task can be learned with no answer exactly right."""
    return mean_score(scored) < DOUBTFUL_SCORE and sum(0 < row["score"] < 100 for row in scored) <= len(scored) / 2


def shortfall(run: RunFolder, task: Task, own: OwnScore) -> str | None:
    """What was not learned, with an example and the likely remedy."""
    metric = metrics.get(own.metric)
    if metric.is_loss or metric.is_error:
        return None
    missing = [one["label"] for one in own.labels if not one["is_given"]]
    wrong = [row for row in own.scored if not row["score"]]
    if wrong and is_in_doubt(own.scored):
        finding = f"{task.name} is not learned."
    elif wrong and missing:
        finding = f"{task.name} is not wholly learned."
        wrong.sort(key=lambda row: row["answer"] not in missing)
    else:
        return None
    if missing:
        more = f" and {len(missing) - MOST_NAMED} more" if len(missing) > MOST_NAMED else ""
        finding += f" Never given: {', '.join(missing[:MOST_NAMED])}{more}."
    if wrong[0].get("answer"):
        asked = quoted(wrong[0].get("prompt") or wrong[0].get("text"))
        finding += f" {asked} gets {quoted(wrong[0]['prediction'])}, not {quoted(wrong[0]['answer'])}."
    return f"{finding} {_remedy(run, task, own, wrong)}"


def _remedy(run: RunFolder, task: Task, own: OwnScore, wrong: list[dict[str, Any]]) -> str:
    wanted = {plain(row.get("answer")) for row in own.scored}
    ((usual, _),) = Counter(plain(row["prediction"]) for row in wrong).most_common(1)
    for earlier in [] if task.corrects or usual in wanted else run.record.tasks:
        if any(plain(row.get("answer")) == usual for row in last_predictions(run, earlier.name)):
            return (
                f"The model keeps to '{usual}' from {earlier.name}. If the new rows overrule that, "
                "undo this task and learn it with --corrects (in a config or in Python: corrects)."
            )
    return "Try more epochs or a higher lr, and check that the answers follow from the prompts."
