"""A whole task against peft's LoRA."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from parsp_mm import Learner, Task
from parsp_mm.model.products import through_onednn

from .harness import DTYPE, MODEL, Figures, Results, alone, data, dbpedia, empty_cache, in_turns, timed
from .panel.streams import SEEING, flowers
from .peers import EPOCHS, score, train_with_peft

ROWS = 500
PICTURE_EPOCHS = 5
Rows = Callable[[int], tuple[Learner, Task]]


def with_shared_prefix(rows: int = ROWS) -> Results:
    return _against_peers(_under_instruction, rows)


def without_shared_prefix(rows: int = ROWS) -> Results:
    return _against_peers(_bare, rows)


def long_answers(rows: int = 128) -> Results:
    return _against_peers(_worked_sums, rows)


def pictures(rows: int = 96) -> Results:
    return _against_peers(_flowers, rows, ["Trainer"])


def _against_peers(make: Rows, rows: int, trainers: Sequence[str] = ("Trainer", "SFTTrainer")) -> Results:
    yield {"contender": "parsp", "rows": rows, **(ours := alone(_ours, make, rows))}
    for trainer in trainers:
        peer = alone(_peer, make, rows, trainer)
        yield {"contender": f"peft + {trainer}", **peer, "times slower": peer["seconds"] / ours["seconds"]}


def _learner(model: str = MODEL) -> Learner:
    return Learner.from_pretrained(model, training={"epochs": EPOCHS}, dtype=DTYPE)


def _under_instruction(rows: int) -> tuple[Learner, Task]:
    return _learner(), dbpedia(rows)


def _bare(rows: int) -> tuple[Learner, Task]:
    learner = _learner()
    # The chat template's system turn would be a shared prefix.
    learner.processor.chat_template = None
    vars(learner._course.backbone).pop("prompter", None)
    return learner, dbpedia(rows, shared_prefix=False)


def _worked_sums(rows: int) -> tuple[Learner, Task]:
    train, test = (data(f"text/gsm8k/{split}.jsonl") for split in ("train", "test"))
    return _learner(), Task("sums", train, test, "nll", format="gsm8k", max_train_rows=rows, max_test_rows=32)


def _flowers(rows: int) -> tuple[Learner, Task]:
    tasks = flowers("validation", 0).tasks
    tasks = tasks[: math.ceil(rows / len(tasks[0].rows("train")))]
    train, test = ([row for task in tasks for row in task.rows(split)] for split in ("train", "test"))
    return _learner(SEEING), Task("flowers", train[:rows], test, epochs=PICTURE_EPOCHS)


def _ours(make: Rows, rows: int) -> Figures:
    learner, task = make(rows)
    # Once for a base model, so not a task's cost.
    learner._course.protect_something()
    learner._course.note_base_answers()
    with empty_cache():
        seconds, _ = timed(lambda: learner.learn(replace(task, test=None)))
    return {"seconds": seconds, task.metric: learner.evaluate(task)}


def _peer(make: Rows, rows: int, trainer: str) -> Figures:
    learner, task = make(rows)
    seconds, _ = timed(lambda: train_with_peft(learner, task, trainer))
    return {"seconds": seconds, task.metric: score(learner, task)}


def matmul_share(rows: int = 96) -> Results:
    """The arithmetic of a task's matrix products in each second, against that of one large product."""
    learner, task = _learner(), replace(dbpedia(rows), test=None)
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
