"""How costs grow: with width, rows, tasks, and a second look at the same media."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
import transformers

from parsp_mm import Learner, Task
from parsp_mm.model.own_text import packaged_prompts
from parsp_mm.protection.memory import fold

from .harness import MODEL, Figures, Results, alone, dbpedia, empty_cache, in_turns, peak_gib, timed

WIDTHS = (8192, 28672)
KEPT = 256
SMALL: Figures = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 3}


def basis_update() -> Results:
    for count in (256, 1024):
        work = {
            str(width): partial(fold, torch.randn(width, KEPT), torch.randn(count, width), KEPT) for width in WIDTHS
        }
        narrow, wide = in_turns(work, 5).values()
        found = {"N": count, "seconds at 8,192": narrow, "times as long at 3.5 times the width": wide / narrow}
        if count == 256:
            vectors = torch.randn(count + KEPT, WIDTHS[0])
            found["times faster than dense"] = timed(partial(torch.linalg.eigh, vectors.T @ vectors))[0] / narrow
        yield found


def _small_learner() -> Learner:
    """Random weights, four narrow layers: a small model shows any overhead that grows the more plainly."""
    config = transformers.AutoConfig.from_pretrained(MODEL, **SMALL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    method = {"calibration_rows": 32, "memory_rows": 32}
    learner = Learner(
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32), tokenizer, method=method
    )
    learner.protect(Task("general", packaged_prompts("general")))
    return learner


def _one_task(rows: int) -> Figures:
    some = dbpedia(100).rows("train")
    numbered = [replace(some[at % len(some)], prompt=f"{at} {some[at % len(some)].prompt}") for at in range(rows)]
    learner = _small_learner()
    seconds, _ = timed(lambda: learner.learn(Task("rows", numbered, max_text_tokens=40, epochs=1)))
    return {"rows": rows, "milliseconds a row": 1000 * seconds / rows}


def more_rows(rows: int = 200) -> Results:
    for count in (rows, 10 * rows):
        yield alone(_one_task, count)


def _many_tasks(count: int) -> Figures:
    learner, task, seconds, peaks = _small_learner(), replace(dbpedia(32), test=None, epochs=1), [], []
    with TemporaryDirectory() as folder:
        for number in range(10 * count):
            taught = timed(partial(learner.learn, replace(task, name=str(number))))[0]
            seconds.append(taught + timed(partial(learner._course.run.commit, Path(folder)))[0])
            peaks.append(peak_gib())
    first, last = median(seconds[:count]), median(seconds[-count:])
    return {
        "tasks": 10 * count,
        "last to first, time": last / first,
        "last to first, memory": peaks[-1] / peaks[count - 1],
    }


def more_tasks(rows: int = 3) -> Results:
    yield alone(_many_tasks, rows)


def _encoder_calls(rows: int) -> Figures:
    model, calls, found = "HuggingFaceTB/SmolVLM-256M-Instruct", [0], {}
    task = Task("shapes", "#questions", format="drawn-shapes", max_train_rows=rows, epochs=2)
    with empty_cache():
        for name in ("lora", "full"):
            learner = Learner.from_pretrained(model, method=name, processor={"do_image_splitting": False})
            tower = learner.model.get_submodule(learner._course.backbone.frozen_encoders[0])
            tower.register_forward_hook(lambda *_: calls.append(1))
            learner.learn(task)
            found[f"encoder passes in two epochs of {name}"] = sum(calls)
            calls.clear()
    return {"pictures": len({row.image for row in task.rows("train")}), **found}


def second_look(rows: int = 4) -> Results:
    yield alone(_encoder_calls, rows)
