"""The parts of a task, each against its plain form."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from parsp_mm import Learner, Lesson
from parsp_mm.data.metric import Metric
from parsp_mm.methods.method import make_method
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded, plan_passes
from parsp_mm.model.blocks import Block
from parsp_mm.model.decoding import decode_plainly
from parsp_mm.model.evaluation import score_rows
from parsp_mm.model.tracing import unit_writes
from parsp_mm.protection.attribution import Attribution
from parsp_mm.protection.deltas import lost_to_rounding
from parsp_mm.protection.region import attributed_region
from parsp_mm.protection.updates import Update, attached
from parsp_mm.scratch import Scratch

from .harness import MODEL, Figures, Results, dbpedia, encoded, in_turns, plain_backbone, timed

SPARSITY = 0.05
NAIVE_ROWS = 2


def _step(backbone: Backbone, rows: Sequence[Encoded], optimiser: torch.optim.Optimizer) -> None:
    with backbone.batch(rows) as batch:
        logits = backbone.logits(batch.inputs, batch.answer_positions)
        cross_entropy(logits, batch.targets.to(logits.device)).backward()
    optimiser.step()


def step_cost(backbone: Backbone, update: Update, rows: Sequence[Encoded]) -> tuple[float, int]:
    """Seconds for a step after the first, and the bytes of gradients and optimiser state."""
    with attached(backbone, update, 0) as parameters:
        optimiser = torch.optim.AdamW(parameters, lr=1e-5, fused=True)
        _step(backbone, rows, optimiser)
        optimiser.zero_grad()
        seconds, _ = timed(lambda: _step(backbone, rows, optimiser))
        held = [one.grad for one in parameters] + [part for own in optimiser.state.values() for part in own.values()]
        return seconds, sum(tensor.nbytes for tensor in held if tensor is not None)


def compare_steps(backbone: Backbone, rows: Sequence[Encoded], rounds: int) -> Results:
    few: Figures = {"projection": "hard", "calibration_rows": len(rows), "memory_positions": 256}
    methods = {name: make_method({"name": name, **few}) for name in ("parsp", "parsp-paper")}
    memory = methods["parsp"].new_memory()
    lesson = Lesson(adapter=backbone, rows=rows, seed=0, memory=memory and memory.remember(backbone, rows, 0))
    updates = {name: method.begin(lesson) for name, method in methods.items()}
    costs = [{name: step_cost(backbone, update, rows[:8]) for name, update in updates.items()} for _ in range(rounds)]
    ours, printed = (sorted(one[name] for one in costs)[rounds // 2] for name in updates)
    yield {"seconds": ours[0], "times faster": printed[0] / ours[0], "share of the memory": ours[1] / printed[1]}


def training_step(rows: int = 16) -> Results:
    return compare_steps(plain_backbone(), encoded(plain_backbone(), dbpedia(rows)), 5)


@torch.no_grad()
def _naive_scores(backbone: Backbone, measured: Attribution, block: Block) -> Tensor:
    """Eq. 3 with one projection onto the vocabulary for each unit and example, batched over the units."""
    writes, scores = unit_writes(block, measured.activations, backbone.device), []
    for residual, activations, target in zip(writes.residual, writes.activations, measured.targets, strict=True):
        added = (activations[:, None] * writes.directions).unflatten(0, (block.units, -1)).sum(dim=1)
        logits = backbone.head_module(backbone.final_norm_module(torch.cat([residual[None], residual + added])))
        chances = logits.log_softmax(dim=1)[:, target]
        scores.append(chances[1:] - chances[0])
    return torch.stack(scores).mean(dim=0)


@torch.no_grad()
def _plain_forward(backbone: Backbone, rows: Sequence[Encoded]) -> None:
    for group in plan_passes(rows):
        with backbone.batch([rows[index] for index in group], plain=True) as batch:
            backbone.logits(batch.inputs, batch.answer_positions)


def attribution(rows: int = 256) -> Results:
    backbone = plain_backbone()
    some = encoded(backbone, dbpedia(rows))
    passing, measured = timed(lambda: Attribution.measure(backbone, some))
    screening, _ = timed(lambda: [measured.screen(block) for block in backbone.blocks])
    choosing, _ = timed(lambda: attributed_region(backbone, measured, SPARSITY, exact=False))
    few = Attribution.measure(backbone, some[:NAIVE_ROWS])
    naive, _ = timed(lambda: [_naive_scores(backbone, few, block) for block in backbone.blocks])
    forward, _ = timed(lambda: _plain_forward(backbone, some))
    yield {
        "seconds": passing + choosing,
        "times faster": (passing + naive * rows / NAIVE_ROWS) / (passing + choosing),
        "the screen, in plain forward passes": (passing + screening) / forward,
    }


def selection(rows: int = 256) -> Results:
    measured = Attribution.measure(backbone := plain_backbone(), encoded(backbone, dbpedia(rows)))
    region, exact = (attributed_region(backbone, measured, SPARSITY, exact=flag) for flag in (False, True))
    same = sum(len(set(units) & set(region.get(key, ()))) for key, units in exact.items())
    yield {"rows": rows, "share of the exact selection": same / sum(map(len, exact.values()))}


def evaluation(rows: int = 96) -> Results:
    """After a short training, as in a stream: an untrained model's answers run on."""
    learner = Learner.from_pretrained(
        MODEL, method={"projection": "hard", "null_space": False, "calibration_rows": 16}, training={"epochs": 1}
    )
    learner.learn(replace(task := dbpedia(128, rows), test=None))
    backbone = learner._course.backbone
    some = encoded(backbone, task, "test")
    answers: dict[int, str] = {}
    limit = max(len(row.targets) for row in some) + Metric.spare_tokens

    def generate() -> None:
        for group in plan_passes(some):
            tokens = decode_plainly(backbone, [some[index] for index in group], limit)
            answers.update(zip(group, map(backbone.prompter.decode, tokens), strict=True))

    scored: list[Figures] = []
    contenders: dict[str, Callable[[], object]] = {
        "ours": lambda: scored.extend(score_rows(backbone, task, some, Scratch())),
        "generate": generate,
    }
    seconds = in_turns(contenders, 2)
    same = all(scored[index]["prediction"] == text for index, text in answers.items())
    yield {"seconds": seconds["ours"], "times faster": seconds["generate"] / seconds["ours"], "same answers": same}


def rounding(rows: int = 256) -> Results:
    """What a merge into bf16 would lose. One run is scaled to each rate, since such small steps add up linearly."""
    backbone, rate = plain_backbone(), 3e-5
    some = encoded(backbone, dbpedia(rows, shared_prefix=False))
    update = make_method({"projection": "hard", "null_space": False, "calibration_rows": 16}).begin(
        Lesson(adapter=backbone, rows=some, seed=0)
    )
    with attached(backbone, update, 0) as parameters:
        optimiser = torch.optim.AdamW(parameters, lr=rate, weight_decay=0)
        for start in range(0, rows, 8):
            optimiser.zero_grad()
            _step(backbone, some[start : start + 8], optimiser)
        deltas = update.deltas()
    halved = partial(torch.nn.Parameter, requires_grad=False)
    weights = {key: replace(own := backbone.weights[key], parameter=halved(own.parameter.bfloat16())) for key in deltas}
    for other in (3e-6, 1e-5, 3e-5):
        scaled = {key: replace(delta, values=delta.values * other / rate) for key, delta in deltas.items()}
        norm = float(torch.stack([delta.values.norm() for delta in scaled.values()]).norm())
        yield {"rate": other, "steps": rows // 8, "share lost": lost_to_rounding(weights, scaled) / norm}
