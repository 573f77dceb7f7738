"""A whole task at Llama-3.1-8B's shape, on random weights."""

from importlib.util import find_spec

import torch

from parsp_mm import Learner

from .harness import Figures, Results, alone, timed
from .peers import EPOCHS, train_with_peft
from .random_models import LLAMA_8B, random_llama, random_task

SHARED_WORDS = OWN_WORDS = 128


def task_at_8b(rows: int = 256) -> Results:
    if not torch.cuda.is_available():
        yield {"skipped": "no CUDA device"}
        return
    yield {"contender": "parsp", **(ours := alone(one_task, LLAMA_8B, rows, False))}
    if find_spec("peft"):
        peer = alone(one_task, LLAMA_8B, rows, True)
        yield {"contender": "peft + Trainer", **peer, "times slower": peer["seconds"] / ours["seconds"]}


def one_task(shape: Figures, rows: int, with_peft: bool) -> Figures:
    learner = Learner(*random_llama(shape), training={"epochs": EPOCHS})
    task = random_task(rows, SHARED_WORDS, OWN_WORDS)
    if with_peft:
        return {"seconds": timed(lambda: train_with_peft(learner, task))[0]}
    once = timed(learner._course.protect_something)[0] + timed(learner._course.note_base_answers)[0]
    return {"seconds": timed(lambda: learner.learn(task))[0], "seconds once for the base model": once}
