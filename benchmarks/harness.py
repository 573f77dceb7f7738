"""What the benchmarks share: the model, the rows, and ways to measure."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from unittest.mock import patch

import torch

from parsp_mm import Learner, Task
from parsp_mm.errors import require
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded

T = TypeVar("T")
Figures = dict[str, Any]
Results = Iterator[Figures]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPE = os.environ.get("PARSP_BENCH_DTYPE", "auto")
TEXT_TOKENS = 40


def data(name: str) -> Path:
    require("PARSP_DATA" in os.environ, f"this benchmark reads {name} under PARSP_DATA (docs/benchmarks.md)")
    return Path(os.environ["PARSP_DATA"]) / name


def clinc(number: int, split: str = "test") -> Task:
    """Four intents with 24 training rows each."""
    path, options = data("text/clinc150/data_full.json"), {"task": number, "intents": 4, "rows": 24}
    return Task(f"t{number:02}", f"{path}#train", f"{path}#{split}", format="clinc", options=options, max_test_rows=48)


def dbpedia(rows: int, test_rows: int = 100, *, shared_prefix: bool = True) -> Task:
    folder = data("text/cl_benchmark/TC/dbpedia")
    limits: Figures = {"max_train_rows": rows, "max_test_rows": test_rows, "max_text_tokens": TEXT_TOKENS, "cut": "end"}
    task = Task("dbpedia", folder / "train.json", folder / "test.json", format="cl-benchmark", **limits)
    if shared_prefix:
        return task
    train, test = (
        [replace(row, instruction="", choices=()) for row in task.rows(split)] for split in ("train", "test")
    )
    return replace(task, train=train, test=test)


@cache
def plain_backbone() -> Backbone:
    return Learner.from_pretrained(MODEL)._course.backbone


def encoded(backbone: Backbone, task: Task, split: str = "train") -> list[Encoded]:
    return [backbone.encode(row, task.max_text_tokens, task.cut) for row in task.rows(split)]


def timed(work: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def in_turns(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each one's median seconds. Taking turns spreads a machine's slow spells over all of them."""
    seconds = [{name: timed(work)[0] for name, work in contenders.items()} for _ in range(rounds)]
    return {name: median(one[name] for one in seconds) for name in contenders}


def peak_gib() -> float:
    if torch.cuda.is_available():
        return float(torch.cuda.max_memory_allocated()) / 2**30
    if (status := Path("/proc/self/status")).exists():
        # Unlike getrusage, this does not carry over the peak of the process that started this one.
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def alone(work: Callable[..., Figures], *arguments: object) -> Figures:
    """In a process of its own, since a process has only one peak."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_with_peak, work, *arguments).result()


def _with_peak(work: Callable[..., Figures], *arguments: object) -> Figures:
    return work(*arguments) | {"peak GiB": peak_gib()}


@contextmanager
def empty_cache() -> Iterator[None]:
    """As in the first run on a base model."""
    with TemporaryDirectory() as folder, patch.dict(os.environ, PARSP_CACHE=folder):
        yield


def show(name: str, figures: Figures) -> None:
    rounded = {key: float(f"{value:.3g}") if isinstance(value, float) else value for key, value in figures.items()}
    print(json.dumps({"benchmark": name, **rounded}), flush=True)
