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
from parsp_mm.model.decoding import answer_with_confidence
from parsp_mm.model.losses import answer_losses
from parsp_mm.model.thoughts import spelled_out
from parsp_mm.registry import metrics
from parsp_mm.scratch import Scratch


def score_rows(backbone: Backbone, task: Task, rows: Sequence[Encoded], scratch: Scratch) -> list[dict[str, Any]]:
    """Each test row with its raw prediction, score and weight. `scratch` must be specific to the weights."""
    metric, questions = metrics.get(task.metric)(), iter(task.questions)
    examples: list[Example] = []
    for row in rows:
        examples.append(examples[-1] if row.window else next(questions))
    limit = task.max_new_tokens or max(len(row.targets) for row in rows) + metric.spare_tokens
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
    metric.prepare([_compared(backbone, example) for example in examples])
    return [_scored(backbone, metric, example, by_row[index]) for index, example in enumerate(examples)]


def _predict(
    backbone: Backbone, task: Task, metric: Metric, asked: Sequence[tuple[Example, Encoded]], limit: int
) -> list[Prediction]:
    examples, rows = zip(*asked, strict=True)
    if metric.is_loss:
        pairs = zip(answer_losses(backbone, rows), rows, strict=True)
        return [Prediction(loss=loss / len(row.targets), targets=len(row.targets)) for loss, row in pairs]
    with backbone.sharing_prompts():
        written = answer_with_confidence(backbone, rows, limit)
        answers = zip(examples, written, _alternatives(backbone, task, metric, examples), strict=True)
    return [
        replace(backbone.read(example, text), confidence=round(confidence, 3), log_probabilities=chances)
        for example, (text, confidence), chances in answers
    ]


def _alternatives(
    backbone: Backbone, task: Task, metric: Metric, examples: Sequence[Example]
) -> list[dict[str, float]]:
    wanted = [(index, text) for index, example in enumerate(examples) for text in metric.alternatives(example)]
    chances: list[dict[str, float]] = [{} for _ in examples]
    if wanted:
        rows = [_begun_with(backbone, task, examples[at], text) for at, text in wanted]
        for (index, text), loss in zip(wanted, answer_losses(backbone, rows), strict=True):
            chances[index][text] = -loss
    return chances


def _begun_with(backbone: Backbone, task: Task, example: Example, text: str) -> Encoded:
    """Without the end token: a model that has lost the answer's form may know the answer all the same."""
    turns = [*example.messages[:-1], {"role": "assistant", "content": text}] if example.messages else ()
    row = backbone.encode(replace(example, answer=text, messages=turns), task.max_text_tokens, task.cut)
    # A continuation has none.
    return row if example.text else replace(row, tokens=row.tokens[:-1], trained=row.trained[:-1])


def _spells_reasoning(backbone: Backbone, example: Example) -> bool:
    """Reasoning may take any path, so only what follows it is then compared."""
    return (
        "</think>" in example.answer and not (example.text or backbone.task_heads) and bool(backbone.prompter.thoughts)
    )


def _compared(backbone: Backbone, example: Example) -> Example:
    return replace(example, answer=spelled_out(example.answer)[1]) if _spells_reasoning(backbone, example) else example


def _scored(backbone: Backbone, metric: Metric, example: Example, prediction: Prediction) -> dict[str, Any]:
    stored = {**example.to_dict(), "prediction": None if metric.is_loss else prediction.text}
    if _spells_reasoning(backbone, example):
        example, prediction = _compared(backbone, example), replace(prediction, text=spelled_out(prediction.text)[1])
    details = metric.details(example, prediction)
    return {
        **stored,
        **({} if prediction.confidence is None else {"confidence": prediction.confidence}),
        "score": float(metric.score(example, prediction)),
        "weight": float(metric.weight(example, prediction)),
        **({"details": details} if details else {}),
    }


def mean_score(scored: Sequence[dict[str, Any]]) -> float:
    return float(sum(row["score"] * row["weight"] for row in scored) / sum(row["weight"] for row in scored))
