"""Score a model on a task's rows. Nothing tells it which task they are from."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from parsp_mm import ranks
from parsp_mm.console import progress
from parsp_mm.data.examples import Example
from parsp_mm.data.metric import Metric, Prediction
from parsp_mm.data.task import Task
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.decoding import answer
from parsp_mm.model.losses import answer_losses
from parsp_mm.registry import metrics
from parsp_mm.scratch import Scratch

# Beyond the longest true answer, so that an answer that runs on is not cut back into a hit.
SPARE_TOKENS = 3


def score_rows(backbone: Backbone, task: Task, rows: Sequence[Encoded], scratch: Scratch) -> list[dict[str, Any]]:
    """Each test row with its raw prediction, score and weight. `scratch` must be specific to the weights."""
    metric, questions = metrics.get(task.metric)(), iter(task.questions)
    examples: list[Example] = []
    for row in rows:
        examples.append(examples[-1] if row.window else next(questions))
    limit = task.max_new_tokens or max(len(row.targets) for row in rows) + SPARE_TOKENS
    passes = backbone.passes(rows, limit)
    scratch = scratch.within(task.metric, limit, rows, passes)
    found = scratch.get("predictions")
    done = [[Prediction(**fields) for fields in group] for group in found[0]] if found else []
    for start in progress(range(len(done), len(passes), ranks.count()), f"scoring {task.name}"):
        own = ranks.share(passes[start : start + ranks.count()])
        predicted = [
            _predict(backbone, task, metric, [(examples[at], rows[at]) for at in group], limit) for group in own
        ]
        done += [group for of_rank in ranks.gather(predicted) for group in of_rank]
        if len(done) == len(passes) or scratch.is_due():
            scratch.put("predictions", [[asdict(prediction) for prediction in group] for group in done])
    by_row = {
        index: one for group, many in zip(passes, done, strict=True) for index, one in zip(group, many, strict=True)
    }
    metric.prepare(examples)
    return [_scored(metric, example, by_row[index]) for index, example in enumerate(examples)]


def _predict(
    backbone: Backbone, task: Task, metric: Metric, asked: Sequence[tuple[Example, Encoded]], limit: int
) -> list[Prediction]:
    examples, rows = zip(*asked, strict=True)
    if metric.is_loss:
        pairs = zip(answer_losses(backbone, rows), rows, strict=True)
        return [Prediction(loss=loss / len(row.targets), targets=len(row.targets)) for loss, row in pairs]
    with backbone.sharing_prompts():
        answers = zip(
            examples, answer(backbone, rows, limit), _alternatives(backbone, task, metric, examples), strict=True
        )
    return [replace(backbone.read(example, text), log_probabilities=chances) for example, text, chances in answers]


def _alternatives(
    backbone: Backbone, task: Task, metric: Metric, examples: Sequence[Example]
) -> list[dict[str, float]]:
    wanted = [(index, text) for index, example in enumerate(examples) for text in metric.alternatives(example)]
    chances: list[dict[str, float]] = [{} for _ in examples]
    if wanted:
        rows = [
            backbone.encode(replace(examples[at], answer=text), task.max_text_tokens, task.cut) for at, text in wanted
        ]
        # Without the end token: a model that has lost the answer's form may know the answer all the same.
        rows = [replace(row, tokens=row.tokens[:-1], trained=row.trained[:-1]) for row in rows]
        for (index, text), loss in zip(wanted, answer_losses(backbone, rows), strict=True):
            chances[index][text] = -loss
    return chances


def _scored(metric: Metric, example: Example, prediction: Prediction) -> dict[str, Any]:
    details = metric.details(example, prediction)
    return {
        **example.to_dict(),
        "prediction": None if metric.is_loss else prediction.text,
        "score": float(metric.score(example, prediction)),
        "weight": float(metric.weight(example, prediction)),
        **({"details": details} if details else {}),
    }


def mean_score(scored: Sequence[dict[str, Any]]) -> float:
    return float(sum(row["score"] * row["weight"] for row in scored) / sum(row["weight"] for row in scored))
