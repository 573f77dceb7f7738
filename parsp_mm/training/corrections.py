"""What a correction overrules, and whether a task that was not learned needed to be one."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from parsp_mm.data.task import Task
from parsp_mm.hashing import sample
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import LONGEST_LABEL
from parsp_mm.model.decoding import answer
from parsp_mm.model.evaluation import mean_score
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import Learned

ROWS_ASKED = 24
OVERRULED_SHARE = 0.2
LEARNED_SHARE = 0.5
DOUBTFUL_SCORE = 50


def _plain(text: str | None) -> str:
    return (text or "").strip().lower()


def given_and_wanted(backbone: Backbone, task: Task, least_share: float = 0.0) -> list[tuple[str, str]]:
    """The model's answers to some training rows with short answers, if more than that share are, and the true ones."""
    examples = [one for row in sample(task.rows("train"), ROWS_ASKED, 0) for one in row.questions() if one.answer]
    rows = [(one, backbone.encode(one, task.max_text_tokens, task.cut)) for one in examples[:ROWS_ASKED]]
    asked = [pair for pair in rows if pair[1].has_label]
    if backbone.task_heads or len(asked) <= least_share * len(rows):
        return []
    texts = answer(backbone, [row for _, row in asked], LONGEST_LABEL)
    return [
        (_plain(backbone.read(one, text).text), _plain(one.answer)) for (one, _), text in zip(asked, texts, strict=True)
    ]


def overruled(answers: Sequence[tuple[str, str]]) -> dict[str, list[str]]:
    """Each answer that the model often gives wrongly, with those that it is to give instead."""
    wrong = Counter(given for given, wanted in answers if given != wanted)
    return {
        old: sorted({wanted for given, wanted in answers if given == old != wanted})
        for old, count in wrong.items()
        if count >= OVERRULED_SHARE * len(answers)
    }


def without_contradicted(rows: list[dict[str, Any]], corrections: Sequence[Learned]) -> list[dict[str, Any]]:
    """An old row that is now answered as a correction asks gets no weight in its task's score."""

    def is_contradicted(row: dict[str, Any]) -> bool:
        return any(_plain(row["prediction"]) in one.overrules.get(_plain(row.get("answer")), ()) for one in corrections)

    marked = [row | {"contradicted": True, "weight": 0.0} if is_contradicted(row) else row for row in rows]
    return marked if any(row["weight"] for row in marked) else [row | {"contradicted": True} for row in rows]


def is_in_doubt(scored: Sequence[dict[str, Any]]) -> bool:
    """Where near answers earn part of a score, a task can be learned with no answer exactly right."""
    return mean_score(scored) < DOUBTFUL_SCORE and sum(0 < row["score"] < 100 for row in scored) <= len(scored) / 2


def why_not_learned(run: RunFolder, backbone: Backbone, task: Task) -> str | None:
    # Among long answers, a short one is prose too.
    answers = given_and_wanted(backbone, task, least_share=0.5)
    right = sum(given == wanted for given, wanted in answers)
    if right >= LEARNED_SHARE * len(answers):
        return None
    finding = f"{task.name} is not learned: {right} of {len(answers)} training rows are answered right."
    old = overruled(answers).keys() - {wanted for _, wanted in answers}
    for stage, earlier in enumerate([] if task.corrects else run.record.tasks, start=1):
        if held := old & {_plain(row.get("answer")) for row in run.predictions(stage, earlier.name)}:
            return (
                f"{finding} The model keeps to '{min(held)}' from {earlier.name}. If the new rows overrule that, "
                "undo this task and learn it with --corrects (in a config or in Python: corrects)."
            )
    return f"{finding} Try more epochs or a higher lr, and check that the answers follow from the prompts."
