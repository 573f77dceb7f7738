"""Merge run folders; and teach a config's tasks apart, in processes that share nothing but a folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from parsp_mm import ranks
from parsp_mm.console import notice
from parsp_mm.errors import require
from parsp_mm.methods.method import make_method
from parsp_mm.model.loading import at_revision, load_skeleton
from parsp_mm.report.pages import write_run_report
from parsp_mm.store.folder import RunFolder, holds_run, locked
from parsp_mm.store.merged_record import require_mergeable, require_merging_method
from parsp_mm.store.parts import history, parts_of
from parsp_mm.studies.config import Config
from parsp_mm.studies.grid import Cell, run_cells
from parsp_mm.training.merging import merge_runs

MERGED = "merged"


def merge_folders(folders: Sequence[Path], out: Path, model: str | None, device: str, trust_code: bool) -> RunFolder:
    runs = [RunFolder.open(folder) for folder in folders]
    require(not holds_run(out), f"{out} already holds a run; choose another folder")
    for run in (run for run in runs if run.record.unlearned):
        notice(f"Warning: {run.path} has not yet learned {', '.join(run.record.unlearned)}.")
    require_mergeable(runs, trust_code)
    with locked(out):
        (run := merge_runs(runs, model, device, trust_code).run).commit(out)
        write_run_report(run)
    return run


def teach_apart(config: Config, out: Path, numbers: Sequence[int], count: int) -> Path | None:
    """These of the `count` parts, counted from 1. Whoever finds all parts finished merges them, and returns where."""
    require(2 <= count <= len(config.tasks), f"{len(config.tasks)} tasks cannot be taught in {count} parts")
    require(config.join is None, "make the joined model first with `parsp join`, and name it with --set model=DIR")
    require(not holds_run(out), f"{out} holds a single run; choose another folder")
    skeleton = load_skeleton(at_revision(config.model, config.revision), config.adapter, config.processor)
    require(not config.training["encoders"], "runs that train encoders cannot be merged")
    require_merging_method(make_method(config.method).settled(skeleton), "this config's runs")
    folders = [out / f"part-{number}-of-{count}" for number in range(1, count + 1)]
    out.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        notice(f"\nPart {number} of {count}")
        tasks = config.tasks[len(config.tasks) * (number - 1) // count : len(config.tasks) * number // count]
        run_cells([Cell(replace(config, tasks=tasks))], folders[number - 1])
    if ranks.processes() > 1:
        notice(f"Once all parts are finished, merge them: parsp merge {out}/part-* --out {out / MERGED}")
        return None
    with FileLock(out / "merge.lock"):
        runs = [RunFolder.open(folder) for folder in folders if holds_run(folder)]
        if waiting := count - sum(not run.record.unlearned for run in runs):
            notice(f"{waiting} of {count} parts are not finished. The last to finish merges them.")
            return None
        if holds_run(out / MERGED):
            is_theirs = list(map(history, parts_of(RunFolder.open(out / MERGED)))) == sorted(map(history, runs))
            require(is_theirs, f"{out / MERGED} holds another run than the merge of these parts; move it away")
        else:
            merge_folders(folders, out / MERGED, config.model, config.device, trust_code=True)
    return out / MERGED
