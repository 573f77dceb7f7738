"""What a run of many tasks costs: its folder, the start of `ask`, and the memory of an adapter's export."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from parsp_mm import Learner
from parsp_mm.protection.deltas import Delta, merge, to_tensors
from parsp_mm.protection.moments import upper_blocks
from parsp_mm.store.low_rank import Changes
from parsp_mm.store.peft_adapter import PeftAdapter
from parsp_mm.store.record import update_file
from parsp_mm.training.course import Course

from .harness import MODEL, Figures, Results, alone, clinc, empty_cache, in_turns, peak_gib
from .random_models import LLAMA_8B, random_llama, random_task

FOUR_LAYERS = LLAMA_8B | {"num_hidden_layers": 4, "vocab_size": 8000}
# As for a hundred rows of labels.
RANK = 80


def folder_size(tasks: int = 19) -> Results:
    learner = Learner.from_pretrained(MODEL)
    with TemporaryDirectory() as folder:
        for number in range(1, tasks + 1):
            learner.learn(replace(clinc(number), test=None))
            if number in (4, tasks):
                learner.save(folder)
                yield {"tasks": number, "MB": _megabytes(Path(folder))}


def _megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def opening(tasks: int = 100, shape: Figures = FOUR_LAYERS) -> Results:
    with TemporaryDirectory() as name, empty_cache():
        alone(_store_runs, folder := Path(name), tasks, shape)

        def ask(run: str) -> None:
            command = [sys.executable, "-m", "parsp_mm", "ask", str(folder / run), "w1 w2", "--max-new-tokens", "1"]
            subprocess.run(command, check=True, capture_output=True)

        seconds = in_turns({"one": lambda: ask("one"), "many": lambda: ask("many")}, 3)
        for run, count in (("one", 1), ("many", tasks)):
            figures = {"tasks": count, "MB": _megabytes(folder / run), "seconds of ask": seconds[run]}
            yield figures | {"times as long": seconds[run] / seconds["one"]} | alone(_export, folder / run)


def _store_runs(folder: Path, tasks: int, shape: Figures) -> Figures:
    """Random factors stand for what the tasks learned, since teaching them would take days on a CPU."""
    model, tokenizer = random_llama(shape)
    for part in (model.bfloat16(), tokenizer):
        part.save_pretrained(folder / "model")
    method, training = {"name": "lora", "rank": 1, "lr": 1e-12}, {"epochs": 1}
    learner = Learner.from_pretrained(str(folder / "model"), method=method, training=training, dtype="bfloat16")
    learner._course.note_base_answers = lambda: None  # type: ignore[method-assign]
    learner.learn(replace(random_task(1, 0, 2), test=None))
    learner.save(folder / "template")
    for name, count in (("one", 1), ("many", tasks)):
        course = Course.open(folder / "template", None, "auto", False, after="base")
        entry, course.run.is_past = learner._course.record.tasks[0], False
        for stage in range(1, count + 1):
            merge(course.backbone.weights, deltas := _random_update(course))
            course.run.add(update_file(stage), to_tensors(deltas))
            course.record.tasks.append(replace(entry, settings=entry.settings | {"name": str(stage)}, stage=stage))
            course.record.tasks[-1].fingerprint = course.backbone.fingerprint()
            course.record.scores.append({})
            course.record.predictions.append({})
            course.commit(folder / name)
    return {}


def _random_update(course: Course) -> dict[str, Delta]:
    def factor(*shape: int) -> torch.Tensor:
        return (torch.randn(shape) / 100).half().float()

    matrices = [block.output for block in upper_blocks(course.backbone, 0.5)][1:]
    return {
        one.key: Delta(left=factor(one.rows, RANK), values=factor(RANK, one.columns), is_rounded_once=True)
        for one in matrices
    }


def _export(run: Path) -> Figures:
    course = Course.open(run, None, "auto", False)
    changes, reset = Changes(course.run, course.backbone), Path("/proc/self/clear_refs")
    if reset.exists():
        reset.write_text("5")
    before = peak_gib()
    with TemporaryDirectory() as folder:
        PeftAdapter(changes, course.backbone, max(changes.ranks.values())).save(Path(folder), "", None)
    largest = 4 * max(matrix.rows * matrix.columns for matrix in changes.matrices) / 2**30
    return {"matrices held by the adapter's export": (peak_gib() - before) / largest}
