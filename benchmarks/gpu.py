"""Whole tasks at Llama-3.1-8B's shape, on random weights, against peft's LoRA."""

import gc
from dataclasses import replace

import torch

from parsp_mm import Learner, Task

from .harness import Figures, Results, empty_cache, peak_gib, timed
from .peers import BATCH_SIZE, EPOCHS, score, train_with_peft
from .random_models import LLAMA_8B, random_llama, random_task

# The words of the instruction, of a prompt and of an answer.
KINDS = {"shared instruction": (96, 48, 2), "no instruction": (0, 48, 2), "long answers": (0, 48, 128)}
# Small batches leave a GPU waiting for Python.
PEFT_BATCHES = (BATCH_SIZE, 4 * BATCH_SIZE)
# As is usual at this size.
PEFT_RATE = 2e-4


def task_at_8b(rows: int = 500) -> Results:
    if not torch.cuda.is_available():
        yield {"skipped": "no CUDA device"}
        return
    yield {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    yield from against_peft(LLAMA_8B, rows)


def against_peft(shape: Figures, rows: int) -> Results:
    with empty_cache():
        seconds, learner = timed(lambda: _learner(shape))
        yield {"seconds once for the base model": seconds}
        # The first use of a library loads its kernels.
        learner.learn(few := replace(random_task(BATCH_SIZE, 8, 8), test=None, epochs=1))
        train_with_peft(learner, few)
        del learner
        for kind, words in KINDS.items():
            task = random_task(rows, *words)
            task = task if words[2] == 2 else replace(task, test=None)
            yield {"rows": kind, "contender": "parsp", **(ours := one_task(shape, task, 0))}
            for batch_size in PEFT_BATCHES:
                peer = one_task(shape, task, batch_size)
                peer["times slower"] = peer["seconds"] / ours["seconds"]
                yield {"rows": kind, "contender": f"peft, batches of {batch_size}", **peer}


def _learner(shape: Figures) -> Learner:
    learner = Learner(*random_llama(shape), training={"epochs": EPOCHS})
    learner._course.protect_something()
    learner._course.note_base_answers()
    return learner


def one_task(shape: Figures, task: Task, peft_batch: int) -> Figures:
    """Without a batch size for peft, the default method learns it."""
    gc.collect()
    learner, rows = _learner(shape), replace(task, test=None)
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    if peft_batch:
        seconds, _ = timed(lambda: train_with_peft(learner, rows, batch_size=peft_batch, rate=PEFT_RATE))
    else:
        seconds, _ = timed(lambda: learner.learn(rows))
    return {"seconds": seconds, "peak GiB": peak_gib(), "accuracy": score(learner, task) if task.test else None}
