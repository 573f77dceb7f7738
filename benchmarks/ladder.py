"""Three tasks on real weights of three sizes, at the defaults and under peft."""

from dataclasses import replace
from functools import partial
from statistics import fmean

from parsp_mm import Learner, Task
from parsp_mm.errors import require
from parsp_mm.protection.drift import TEXT

from .harness import DTYPE, Figures, Results, alone, clinc, empty_cache, timed
from .peers import score, train_adapter, with_lora

MODELS = {
    millions: f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    for millions, size in ((135, "135M"), (360, "360M"), (1700, "1.7B"))
}


def rung(millions: int = 135, *, quantization: str | None = None) -> Results:
    require(millions in MODELS, f"the ladder has models of {list(MODELS)} million weights, not of {millions}")
    for with_peft in (False, True):
        found = alone(_on_real_weights, MODELS[millions], quantization, with_peft)
        yield {"contender": "peft + Trainer" if with_peft else "parsp", "millions": millions, **found}


def _on_real_weights(model: str, quantization: str | None, with_peft: bool) -> Figures:
    with empty_cache():
        learner = Learner.from_pretrained(model, dtype=DTYPE, quantization=quantization)
        return stream(learner, [clinc(number) for number in (1, 2, 3)], with_peft)


def stream(learner: Learner, tasks: list[Task], with_peft: bool) -> Figures:
    """peft goes on training one adapter, since a merge would quantise an nf4 base again."""
    course = learner._course
    once = timed(course.note_base_answers)[0] + (0 if with_peft else timed(course.protect_something)[0])
    teach = partial(train_adapter, with_lora(learner), learner) if with_peft else learner.learn
    seconds, learned = 0.0, []
    for task in tasks:
        seconds += timed(partial(teach, replace(task, test=None)))[0]
        learned.append(score(learner, task))
    kept = [*(score(learner, task) for task in tasks[:-1]), learned[-1]]
    figures = {"AP": fmean(learned), "FP": fmean(kept), "drift": course.drift()[TEXT], "seconds": seconds}
    return figures | {"seconds once for the base model": once}
