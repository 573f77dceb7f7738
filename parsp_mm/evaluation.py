"""Score a model on a task's rows. Nothing tells it which task they are from."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from parsp_mm.backbone.adapter import Adapter
from parsp_mm.backbone.batches import Encoded, plan_passes
from parsp_mm.console import progress
from parsp_mm.metric import Prediction
from parsp_mm.registry import metrics
from parsp_mm.runs.scratch import Scratch
from parsp_mm.task import Task

# Beyond the longest true answer, so that an answer that runs on is not cut back into a hit.
SPARE_TOKENS = 3


@torch.no_grad()
def answer_losses(adapter: Adapter, rows: Sequence[Encoded]) -> list[float]:
    """Each row's loss, summed over its targets."""
    with adapter.batch(rows) as batch:
        logits = adapter.logits(batch.inputs, batch.answer_positions)
    losses = cross_entropy(logits, batch.targets.to(logits.device), reduction="none").cpu()
    return [float(part.sum()) for part in losses.split([len(row.targets) for row in rows])]


def score_rows(adapter: Adapter, task: Task, rows: Sequence[Encoded], scratch: Scratch) -> list[dict[str, Any]]:
    """Each test row with its raw prediction, score and weight. `scratch` must be specific to the weights."""
    metric = metrics.get(task.metric)()
    limit = task.max_new_tokens or max(len(row.targets) for row in rows) + SPARE_TOKENS
    scratch = scratch.within(metric.is_loss, limit, rows)
    passes = plan_passes(rows)
    found = scratch.get("predictions")
    done = [[Prediction(**fields) for fields in group] for group in found[0]] if found else []
    for group in progress(passes[len(done) :], f"scoring {task.name}"):
        some = [rows[index] for index in group]
        if metric.is_loss:
            pairs = zip(answer_losses(adapter, some), some, strict=True)
            done.append([Prediction(loss=loss / len(row.targets), targets=len(row.targets)) for loss, row in pairs])
        else:
            done.append([Prediction(text=text) for text in adapter.answer(some, limit)])
        if len(done) == len(passes) or scratch.is_due():
            scratch.put("predictions", [[asdict(prediction) for prediction in group] for group in done])
    by_row = {
        index: one for group, many in zip(passes, done, strict=True) for index, one in zip(group, many, strict=True)
    }
    return [
        {
            **example.to_dict(),
            "prediction": None if metric.is_loss else by_row[index].text,
            "score": float(metric.score(example, by_row[index])),
            "weight": float(metric.weight(example, by_row[index])),
        }
        for index, example in enumerate(task.rows("test"))
    ]


def mean_score(scored: Sequence[dict[str, Any]]) -> float:
    return float(sum(row["score"] * row["weight"] for row in scored) / sum(row["weight"] for row in scored))
