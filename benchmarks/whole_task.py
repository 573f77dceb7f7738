"""A whole task against peft's LoRA."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from parsp_mm import Learner
from parsp_mm.model.products import through_onednn

from .harness import DTYPE, MODEL, Figures, Results, alone, dbpedia, in_turns, timed
from .peers import EPOCHS, score, train_with_peft

ROWS = 500
OURS: dict[str, Figures] = {"parsp": {"name": "parsp"}, "our lora": {"name": "lora"}}


def with_shared_prefix(rows: int = ROWS) -> Results:
    return _against_peers(rows, True)


def without_shared_prefix(rows: int = ROWS) -> Results:
    return _against_peers(rows, False)


def _against_peers(rows: int, shared_prefix: bool) -> Results:
    peers = {trainer: alone(_peer, trainer, rows, shared_prefix) for trainer in ("Trainer", "SFTTrainer")}
    for trainer, found in peers.items():
        yield {"contender": f"peft + {trainer}", "rows": rows, **found}
    for name, method in OURS.items():
        found = alone(_ours, method, rows, shared_prefix)
        ratios = {f"times faster than {trainer}": peer["seconds"] / found["seconds"] for trainer, peer in peers.items()}
        yield {"contender": name, **found, **ratios}


def _learner(method: Figures, shared_prefix: bool) -> Learner:
    learner = Learner.from_pretrained(MODEL, method=method, training={"epochs": EPOCHS}, dtype=DTYPE)
    if not shared_prefix:
        # The chat template's system turn would be one.
        learner.processor.chat_template = None
        vars(learner._course.backbone).pop("prompter", None)
    return learner


def _ours(method: Figures, rows: int, shared_prefix: bool) -> Figures:
    learner, task = _learner(method, shared_prefix), dbpedia(rows, shared_prefix=shared_prefix)
    # Once for a base model, so not a task's cost.
    learner._course.protect_something()
    learner._course.note_base_answers()
    seconds, _ = timed(lambda: learner.learn(replace(task, test=None)))
    return {"seconds": seconds, "accuracy": learner.evaluate(task)}


def _peer(trainer: str, rows: int, shared_prefix: bool) -> Figures:
    learner, task = _learner({"name": "lora"}, shared_prefix), dbpedia(rows, shared_prefix=shared_prefix)
    seconds, _ = timed(lambda: train_with_peft(learner, task, trainer))
    return {"seconds": seconds, "accuracy": score(learner, task)}


def matmul_share(rows: int = 96) -> Results:
    """The arithmetic of a task's matrix products in each second, against that of one large product."""
    learner, task = _learner({"name": "parsp"}, True), replace(dbpedia(rows), test=None)
    learner.learn(replace(task, name="first", max_train_rows=8))
    operations = counted(lambda: learner.learn(replace(task, name="counted")))
    seconds, _ = timed(lambda: learner.learn(task))
    square = torch.randn(2048, 2048).to(learner.model.device, learner.model.dtype)
    layer = torch.nn.Linear(len(square), len(square), bias=False).to(square).requires_grad_(False)
    with through_onednn([layer]):
        fastest = min(in_turns({"torch": lambda: square @ square, "ours": lambda: layer(square)}, 5).values())
    best = 2 * len(square) ** 3 / fastest
    yield {"GFLOP/s of one product": best / 1e9, "share reached": operations / seconds / best}


def counted(work: Callable[[], object]) -> int:
    """The floating-point operations of its matrix products, without those of fused attention on a CPU."""
    # The counter does not know oneDNN's products.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), FlopCounterMode(display=False) as counter:
        work()
    return int(counter.get_total_flops())
