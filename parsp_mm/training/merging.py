"""Make one run of several, from their updates and memories alone."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from parsp_mm.console import notice, progress
from parsp_mm.data.task import Task
from parsp_mm.methods.method import make_method
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.blocks import Matrix
from parsp_mm.protection.deltas import Delta, from_tensors, merge, merged, to_tensors
from parsp_mm.protection.moments import SKETCHES, Moments
from parsp_mm.protection.pooling import Pool, added_up, prototype_digests, weighed
from parsp_mm.protection.region import united
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.merged_record import joined_run, own_steps, require_mergeable
from parsp_mm.store.parts import common_steps, independent, memory_after
from parsp_mm.store.record import CONFLICTS, Learned, memory_file, update_file
from parsp_mm.store.restoring import apply_updates, limit_rows, load_base
from parsp_mm.training.checks.check import check_before_training
from parsp_mm.training.course import Course
from parsp_mm.training.drift_control import note_drift
from parsp_mm.training.rebuilding import mend_memory
from parsp_mm.training.reconciling import ROWS_ASKED, Label, conflicts, reconciling_update, rows_to_keep

Changes = dict[str, dict[range, list[Delta]]]
"""The tasks' deltas by matrix, and by the runs that have them."""


def merge_runs(
    runs: Sequence[RunFolder], model: str | Path | None, device: str, trust_code: bool, known: Mapping[str, Task] = {}
) -> Course:
    require_mergeable(runs, trust_code)
    parts = independent(list(runs))
    own_steps(parts)
    # A colleague's run may name a base that only their machine has.
    source = min(runs, key=lambda run: not _names_base_at_hand(run))
    base = partial(load_base, source, model, device, trust_code)
    check_before_training(backbone := base())
    for part in parts:
        part.record.setup.model = source.record.setup.model
    course = merged_course(parts, backbone, base, known)
    # One run may hold all the others, and is then the result.
    (run := RunFolder(course.record)).become(course.run)
    course.run = course.scorer.run = run
    return course


def _names_base_at_hand(run: RunFolder) -> bool:
    name = run.record.setup.model
    return bool(name) and (not Path(name).is_absolute() or Path(name).is_dir())


def merged_course(
    parts: Sequence[RunFolder], backbone: Backbone, base: Callable[[], Backbone], known: Mapping[str, Task]
) -> Course:
    """`backbone` is the base model, and becomes the merged one. `base` loads another."""
    for part in parts:
        mend_memory(part, backbone, base, known)
    run = joined_run(parts) if len(parts) > 1 else parts[0].copy()
    if len(parts) == 1:
        apply_updates(run, backbone, len(run.record.tasks))
    limit_rows(backbone, run.record.setup.max_tokens)
    course = Course(backbone, make_method(run.record.setup.method), run)
    course.scorer.known = dict(known)
    if len(parts) > 1:
        notice(f"Merging {len(run.record.tasks)} tasks of {len(parts)} runs")
        _pool_into(course, parts)
        course.score_now(run.record.entries)
    return course


def _pool_into(course: Course, parts: Sequence[RunFolder]) -> None:
    backbone, record, empty = course.backbone, course.record, course.method.new_memory()
    assert isinstance(empty, Moments)
    memories = [replace(empty, tensors=one.tensors(one.record.memory) if one.record.memory else {}) for one in parts]
    pool = Pool(memories, [None if one is None else replace(empty, tensors=one) for one in _shared_memories(parts)])
    changes, tensors, deltas = _changes(parts), {}, {}
    remembered = {matrix for memory in memories if memory.tensors for matrix in memory.matrices(backbone)}
    for matrix in progress([one for one in backbone.matrices if one in remembered or one.key in changes], "pooling"):
        inputs = pool.sums(matrix, "inputs")
        if matrix.key in changes:
            deltas[matrix.key] = added_up(matrix, weighed(matrix, inputs, changes[matrix.key]))
        if matrix in remembered:
            for side, sums in (("inputs", inputs), ("gradients", pool.sums(matrix, "gradients"))):
                tensors[f"{matrix.key}.{side}"], tensors[f"{matrix.key}.{side}_unit"] = sums.total.packed()
            tensors[f"{matrix.key}.sketch"] = _sketch(course, parts, memories, matrix)
    memory, labels = replace(empty, tensors=tensors), _labels(parts, memories)
    if record.remembered:
        record.memory = memory_file(len(record.remembered))
        course.run.add(record.memory, memory.with_prototypes([label.prototype for label in labels]).tensors)
    if record.tasks:
        rows = [own for run in range(len(parts)) for own in _rows_of(course, run, labels, changes)]
        _enter_update(course, _reconciled(course, deltas, memory, [row for own in rows for row in own[ROWS_ASKED:]]))
        with course.answering():
            note_drift(course, record.tasks[-1])
            if found := conflicts(course, labels, rows):
                course.run.add(CONFLICTS, found)


def _rows_of(course: Course, run: int, labels: Sequence[Label], changes: Changes) -> list[list[Encoded]]:
    """For each label of one run, on that run's own weights."""
    backbone, own = course.backbone, [label for label in labels if label.run == run]
    deltas = {
        matrix.key: added_up(matrix, some)
        for matrix in (backbone.matrices if own else ())
        if (some := [one for runs, found in changes.get(matrix.key, {}).items() if run in runs for one in found])
    }
    with merged(backbone.weights, deltas, keep=False), course.answering():
        return [rows_to_keep(backbone, label, course.record.setup.seed) for label in progress(own, "making up rows")]


def _reconciled(course: Course, deltas: dict[str, Delta], memory: Moments, rows: list[Encoded]) -> dict[str, Delta]:
    backbone, last = course.backbone, course.record.tasks[-1]
    last.region = united([task.region or {} for task in course.record.tasks])
    if not rows:
        return deltas
    with merged(backbone.weights, deltas, keep=False):
        more, region = reconciling_update(course, memory, rows)
    last.region = united([last.region, region])
    both = {matrix: [one[matrix.key] for one in (deltas, more) if matrix.key in one] for matrix in backbone.matrices}
    return {matrix.key: added_up(matrix, some) for matrix, some in both.items() if some}


def _enter_update(course: Course, deltas: dict[str, Delta]) -> None:
    last = course.record.tasks[-1]
    merge(course.backbone.weights, deltas)
    course.run.add(update_file(last.stage), to_tensors(deltas))
    last.fingerprint = course.backbone.fingerprint()
    last.delta_norm = math.hypot(*(delta.norm() for delta in deltas.values()))


def _shared_memories(parts: Sequence[RunFolder]) -> Iterator[dict[str, Tensor] | None]:
    for earlier, part in pairwise(parts):
        steps = common_steps(earlier, part)
        own = memory_after(part, steps)
        yield memory_after(earlier, steps) if own is None else own


def _changes(parts: Sequence[RunFolder]) -> Changes:
    changes: Changes = defaultdict(lambda: defaultdict(list))
    for first, (part, steps) in enumerate(zip(parts, own_steps(parts), strict=True)):
        for task in (step for step in steps if isinstance(step, Learned)):
            runs = range(first, first + sum(one.record.has_entry(task.name) for one in parts))
            for key, delta in from_tensors(part.tensors(update_file(task.stage))).items():
                changes[key][runs].append(delta)
    return dict(changes)


def _sketch(course: Course, parts: Sequence[RunFolder], memories: Sequence[Moments], matrix: Matrix) -> Tensor:
    """With a column for each of the merged run's steps."""
    columns: dict[str, Tensor] = {}
    for part, memory in zip(parts, memories, strict=True):
        if (sketch := memory.sketch(matrix.key)) is not None:
            columns = dict(zip((one.name for one in part.record.remembered), sketch.unbind(1), strict=True)) | columns
    unknown = torch.zeros(matrix.columns, SKETCHES)
    return torch.stack([columns.get(step.name, unknown) for step in course.record.remembered], dim=1).bfloat16()


def _labels(parts: Sequence[RunFolder], memories: Sequence[Moments]) -> list[Label]:
    """Of a step that several runs have, a correction in any of them drops a label."""
    held = [prototype_digests(memory) for memory in memories]
    found = []
    for at, (part, memory) in enumerate(zip(parts, memories, strict=True)):
        owners = {one: step.name for step in part.record.steps for one in step.prototypes}
        for known_as, label in zip(held[at], memory.prototypes, strict=True):
            name = owners.get(known_as, part.record.steps[-1].name)
            holders = [number for number, other in enumerate(parts) if other.record.has_entry(name)]
            if holders[0] == at and all(known_as in held[number] for number in holders):
                found.append(Label(name, at, label))
    return found
