"""Rebuild a run's memory from its old rows, each with the weights and settings that it was remembered with."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor

from parsp_mm.console import notice
from parsp_mm.data.task import Task
from parsp_mm.errors import ParspError, naming, require
from parsp_mm.hashing import derive_seed
from parsp_mm.methods.method import make_method
from parsp_mm.model.backbone import Backbone
from parsp_mm.protection.deltas import merge
from parsp_mm.store.first_moments import FIRST_SKETCHES, converted, is_first_form, sketches_of
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import Entry, memory_file
from parsp_mm.store.restoring import deltas_to_merge, limit_rows, put_heads
from parsp_mm.training.general import OWN_ANCHOR, General
from parsp_mm.training.workspace import Workspace


def mend_memory(
    run: RunFolder, backbone: Backbone, load_base: Callable[[], Backbone], known: Mapping[str, Task]
) -> None:
    """Before a step is taken. The memory may have been dropped, or have the form that format 4 gave it."""
    if not (name := run.record.memory):
        return
    if not run.can_read(name):
        run.add(name, rebuilt_memory(run, load_base, known))
    elif is_first_form(run.tensor_names(name)):
        old = run.tensors(name)
        try:
            _old_tasks(run, known)
        except ParspError as error:
            notice(f"Converting {name}. It will have no old labels to rehearse, without the old rows: {error}")
            new = converted(backbone, old)
        else:
            new = rebuilt_memory(run, load_base, known)
        run.add(FIRST_SKETCHES, sketches_of(old))
        run.add(name, new)


def rebuilt_memory(run: RunFolder, load_base: Callable[[], Backbone], known: Mapping[str, Task]) -> dict[str, Tensor]:
    record, workspace = run.record, Workspace()
    with naming(f"{record.memory} is missing, and only the old training rows can rebuild it"):
        tasks = _old_tasks(run, known)
    notice(f"Rebuilding {record.memory} from the old training rows")
    backbone, merged = load_base(), 0
    general = General(backbone, record.base.fingerprint)
    # That of a merge cannot be made from rows.
    pooled = sum(step.protected for step in record.merged)
    tensors = run.tensors(memory_file(pooled)) if pooled else {}

    def merge_up_to(stage: int) -> None:
        nonlocal merged
        while merged < stage:
            merge(backbone.weights, deltas_to_merge(run, backbone, record.tasks[merged]))
            put_heads(run, backbone, merged := merged + 1)

    for entry in record.remembered[pooled:]:
        # Its rows are made on the weights that it began with.
        merge_up_to(entry.stage - (entry in record.tasks))
        limit_rows(backbone, entry.max_tokens)
        rows = workspace.encode(backbone, tasks[entry.name], "train", str(merged)) if entry.name in tasks else []
        method, is_taught = make_method(entry.method), entry in record.tasks
        memory, task = method.new_memory(), tasks.get(entry.name) or general.anchor(method)
        assert memory is not None
        kept = memory.before_step(backbone, rows, task) if is_taught else None
        merge_up_to(entry.stage)
        if task.name == OWN_ANCHOR:
            tensors = general.memory(memory, task).tensors
        else:
            rows = rows or workspace.encode(backbone, task, "train", str(merged))
            seed = derive_seed(record.setup.seed, task.name, "memory")
            with backbone.keeping(kept):
                tensors = (
                    replace(memory, tensors=tensors).after_step(backbone, rows, seed, task, taught=is_taught).tensors
                )
    return tensors


def _old_tasks(run: RunFolder, known: Mapping[str, Task]) -> dict[str, Task]:
    own = run.record.steps[len(run.record.merged) :]
    return {one.name: _old_task(one, known) for one in own if one.protected and not one.is_default}


def _old_task(entry: Entry, known: Mapping[str, Task]) -> Task:
    task = known.get(entry.name) or entry.task()
    require(task.train is not None, f"those of '{entry.name}' were given in memory")
    require(task.digest("train") == entry.digests["train"], f"{task.train} has changed")
    return task
