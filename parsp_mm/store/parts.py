"""The runs that a merge was made of. It keeps them whole, so that it can be made again without one of their tasks."""

from dataclasses import replace
from itertools import takewhile
from pathlib import PurePosixPath

from torch import Tensor

from parsp_mm.hashing import digest
from parsp_mm.store.first_moments import is_first_form
from parsp_mm.store.folder import PARTS, RunFolder
from parsp_mm.store.moving import follow_move
from parsp_mm.store.record import SUMMED, Entry, Record, memory_file


def _stored_name(name: str, version: str) -> str:
    """By content, so that what the runs have in common is stored once."""
    return f"{PARTS}{version[:32]}{PurePosixPath(name).suffix}"


def keep_part(run: RunFolder, part: RunFolder) -> str:
    """Returns the file of its record."""
    names = sorted(set(part.names_in("")) - set(part.names_in(SUMMED)))
    files = {name: part.version(name) for name in names if part.can_read(name)}
    for name, version in files.items():
        run.borrow(_stored_name(name, version), part, name)
    stored = replace(part.record, files=files).to_dict()
    run.add(file := f"{PARTS}{stored['seal']}.jsonl", [stored])
    return file


def parts_of(run: RunFolder) -> list[RunFolder]:
    parts = []
    for file in run.record.merge.parts if run.record.merge else ():
        part = RunFolder(Record.from_dict(run.rows(file)[0]))
        for name, version in list(part.record.files.items()):
            part.borrow(name, run, _stored_name(name, version))
        if run.path:
            follow_move(part.record, run.path)
        part.record.setup.model = run.record.setup.model
        parts.append(part)
    return parts


def identity(step: Entry) -> tuple[str, str]:
    """The model writes its default anchor a little differently on each kind of device."""
    return step.name, "" if step.is_default else digest(step.digests, getattr(step, "fingerprint", None))


def history(run: RunFolder) -> list[tuple[str, str]]:
    return list(map(identity, run.record.steps))


def common_steps(first: RunFolder, second: RunFolder) -> list[Entry]:
    pairs = zip(first.record.steps, second.record.steps, strict=False)
    common = [step for step, _ in takewhile(lambda pair: identity(pair[0]) == identity(pair[1]), pairs)]
    # The last task of a merge holds the update of all of them, so runs have either the whole merge in common or none.
    is_whole = len(common) >= max(len(run.record.merged) for run in (first, second))
    return common if is_whole else [step for step in common if step.stage == 0]


def memory_after(run: RunFolder, steps: list[Entry]) -> dict[str, Tensor] | None:
    """What the run remembered after these first steps, if it has kept that."""
    if not (count := sum(step.protected for step in steps)):
        return {}
    if len(steps) < len(run.record.merged):
        parts = (part for part in parts_of(run) if history(part)[: len(steps)] == list(map(identity, steps)))
        return next(filter(None, (memory_after(part, steps) for part in parts)), None)
    is_kept = run.can_read(file := memory_file(count)) and not is_first_form(run.tensor_names(file))
    return run.tensors(file) if is_kept else None


def independent(runs: list[RunFolder]) -> list[RunFolder]:
    """In one order whatever theirs was, with merges taken apart, and without those that another one continues."""
    runs = _longest(runs)
    if not any(map(_is_bare_merge, runs)) or len(runs) == 1:
        return runs
    return independent([part for run in runs for part in (parts_of(run) if _is_bare_merge(run) else [run])])


def _is_bare_merge(run: RunFolder) -> bool:
    return 0 < len(run.record.merged) == len(run.record.steps)


def _longest(runs: list[RunFolder]) -> list[RunFolder]:
    runs = sorted(runs, key=history)
    return [
        run
        for at, run in enumerate(runs)
        if all(len(common_steps(run, later)) < len(run.record.steps) for later in runs[at + 1 :])
    ]
