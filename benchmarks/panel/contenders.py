"""What learns a stream: the default method, LoRA with replay or on all rows at once, and a discriminant."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from parsp_mm import Learner, Task
from parsp_mm.model import tracing
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded, common_start
from parsp_mm.training.session import Session

from ..harness import Figures
from .editors import alpha_edit, edited, memit
from .streams import Stream, still_right

Settings = Mapping[str, Mapping[str, Any]]
JOINT = {"name": "lora", "rank": 16, "alpha": 32, "lr": 1e-3}
REPLAY = {"name": "lora", "replay": 0.1, "lr": 1e-3}
JOINT_STEPS = 400
SHRINKAGE = 0.5


def _learner(stream: Stream, seed: int, method: Mapping[str, Any], training: Mapping[str, Any]) -> Learner:
    learner = Learner.from_pretrained(stream.model, method=method, training=training, seed=seed, **stream.options)
    for anchor in stream.anchors:
        learner.protect(anchor)
    return learner


def in_order(stream: Stream, seed: int, settings: Settings, method: Mapping[str, Any] = {}) -> Figures:
    learner = _learner(stream, seed, {**method, **settings["method"]}, settings["training"])
    for task in stream.tasks:
        with Session(learner._course, task, "all" if task is stream.tasks[-1] else "minimal") as session:
            session.train()
    results = learner.results
    run = learner._course.run
    anchors = {name: still_right(run.predictions(0, name), run.predictions(-1, name)) for name in results["anchors"]}
    return {
        "ap": results["ap"],
        "fp": results["fp"],
        "drift": results["drift"][-1],
        "media_drift": results["media_drift"][-1],
        "learned": [row[at] for at, row in enumerate(results["matrix"])],
        "kept": results["matrix"][-1],
        "anchors": anchors,
    }


def with_replay(stream: Stream, seed: int, settings: Settings) -> Figures:
    return in_order(stream, seed, settings, REPLAY)


def joint(stream: Stream, seed: int, settings: Settings) -> Figures:
    rows = [row for task in stream.tasks for row in task.rows("train")]
    training = {"batch_size": 16, "epochs": max(3, round(16 * JOINT_STEPS / len(rows))), **settings["training"]}
    learner = _learner(replace(stream, anchors=()), seed, JOINT | dict(settings["method"]), training)
    learner.learn(Task("all", rows))
    kept = [learner.evaluate(task) for task in stream.tasks]
    return {"fp": fmean(kept), "drift": learner.results["drift"][-1], "kept": kept}


def discriminant(stream: Stream, seed: int, _: Settings) -> Figures:
    """It trains nothing: each label's mean of a frozen layer's states, and one pooled covariance."""
    backbone = _learner(stream, seed, {}, {})._course.backbone
    train, test = ([row for task in stream.tasks for row in task.rows(split)] for split in ("train", "test"))
    labels = sorted({row.answer for row in train})
    points = _mean_states(backbone, [backbone.encode(row) for row in (*train, *test)])
    seen, asked = normalize(points - points[: len(train)].mean(dim=0), dim=1).split([len(train), len(test)])
    members = one_hot(torch.tensor([labels.index(row.answer) for row in train])).double()
    means = members.T @ seen / members.sum(dim=0)[:, None]
    spread = (seen - members @ means).T.cov(correction=0)
    weights = torch.linalg.solve(spread + SHRINKAGE * spread.diagonal().mean() * torch.eye(len(spread)), means.T)
    chosen = (asked @ weights - (means * weights.T).sum(dim=1) / 2).argmax(dim=1)
    hits = iter([100.0 * (labels[at] == row.answer) for at, row in zip(chosen.tolist(), test, strict=True)])
    kept = [fmean(next(hits) for _ in task.rows("test")) for task in stream.tasks]
    return {"fp": fmean(kept), "kept": kept}


def _mean_states(backbone: Backbone, rows: Sequence[Encoded]) -> Tensor:
    """Of a medium's tokens as they enter the decoder, or else of a prompt's own tokens halfway up."""
    prompts = [row.prompt for row in rows]
    start, end, means = common_start(prompts), common_start(prompt[::-1] for prompt in prompts), {}
    layer = 0 if rows[0].media else len(backbone.layouts) // 2
    backbone.prepare(rows)
    for group in backbone.passes(rows):
        for row, states in tracing.states_entering(backbone, layer, [rows[at] for at in group]).items():
            means[row] = states[start : len(row.prompt) - end].double().mean(dim=0)
    return torch.stack([means[row] for row in rows])


def untaught(stream: Stream, seed: int, _: Settings, part: str = "questions") -> Figures:
    learner = _learner(stream, seed, {}, {})
    kept = [
        learner.evaluate(replace(one, test=str(one.test).replace("#questions", f"#{part}"))) for one in stream.tasks
    ]
    return {"fp": fmean(kept), "kept": kept}


def serves(contender: str, name: str, stream: Stream) -> bool:
    return name == ONLY_FOR[contender] if contender in ONLY_FOR else stream.has_labels


ONLY_FOR = {"memit": "facts", "alpha-edit": "facts", "untaught": "passages", "in-view": "passages"}
CONTENDERS: dict[str, Callable[[Stream, int, Settings], Figures]] = {
    "parsp": in_order,
    "replay": with_replay,
    "joint": joint,
    "discriminant": discriminant,
    "memit": partial(edited, memit),
    "alpha-edit": partial(edited, alpha_edit),
    "untaught": untaught,
    "in-view": partial(untaught, part="in-view"),
}
