"""`python -m benchmarks [NAME[=ROWS]]...` prints a line of JSON for each result."""

import os
import sys
from collections.abc import Callable
from functools import partial

from parsp_mm.errors import ParspError, require, unknown

from . import cliffs, gpu, knowledge, ladder, life, long_runs, memory, parts, scale, shipping, whole_task
from .harness import Results, show

BENCHMARKS: dict[str, Callable[..., Results]] = {
    "task": whole_task.with_shared_prefix,
    "task-no-prefix": whole_task.without_shared_prefix,
    "task-long-answers": whole_task.long_answers,
    "task-pictures": whole_task.pictures,
    "matmul": whole_task.matmul_share,
    "ladder": ladder.rung,
    "ladder-nf4": partial(ladder.rung, quantization="nf4"),
    "step": parts.training_step,
    "attribution": parts.attribution,
    "selection": parts.selection,
    "evaluation": parts.evaluation,
    "rounding": parts.rounding,
    "small-steps": shipping.small_steps,
    "encoder": scale.second_look,
    "basis": scale.basis_update,
    "rows": scale.more_rows,
    "tasks": scale.more_tasks,
    "long-rows": memory.long_rows,
    "estimates": memory.estimates,
    "run-size": long_runs.folder_size,
    "opening": long_runs.opening,
    "cliffs": cliffs.sweeps,
    "facts": knowledge.spread_of_facts,
    "corrections": life.corrections,
    "corrections-lora": partial(life.corrections, method="lora"),
    "gpu": gpu.task_at_8b,
}

if __name__ == "__main__":
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    asked = [word.split("=") for word in sys.argv[1:] or BENCHMARKS]
    try:
        for name, *_ in asked:
            require(name in BENCHMARKS, unknown("benchmark", name, BENCHMARKS))
        for name, *size in asked:
            for figures in BENCHMARKS[name](*map(int, size)):
                show(name, figures)
    except ParspError as error:
        sys.exit(f"error: {error}")
