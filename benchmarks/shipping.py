"""Whether a bf16 base learns at a rate whose steps are far below its precision."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from parsp_mm import Learner, Task
from parsp_mm.store.audit import audit_run

from .harness import MODEL, Results, clinc

PAPERS_RATE = 3e-5


def _with_few_rows(task: Task) -> Task:
    few = replace(task, options={**task.options, "rows": 2})
    return Task(task.name, few.rows("train"), task.rows("test"))


def small_steps(steps: int = 200) -> Results:
    """A task's eight rows are one batch, so an epoch is a step."""
    tasks = [_with_few_rows(clinc(number)) for number in (1, 2, 3)]
    for dtype in ("float32", "bfloat16"):
        learner = Learner.from_pretrained(MODEL, method={"lr": PAPERS_RATE}, training={"epochs": steps}, dtype=dtype)
        for task in tasks:
            learner.learn(replace(task, test=None))
        with TemporaryDirectory() as name:
            learner.save(run := Path(name, "run"))
            learner.export(export := Path(name, "export"), dtype="bfloat16")
            exported = Learner.from_pretrained(export, dtype=dtype)
            yield {
                "dtype": dtype,
                "on the training rows": fmean(learner.evaluate(replace(task, test=task.train)) for task in tasks),
                "FP": fmean(map(learner.evaluate, tasks)),
                "after a bf16 export": fmean(map(exported.evaluate, tasks)),
                "audit's failures": audit_run(run).failures,
            }
