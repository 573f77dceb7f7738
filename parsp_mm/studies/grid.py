"""One config, many runs: every combination of its methods, settings, orders and seeds."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from parsp_mm.console import notice
from parsp_mm.data.task import sharing_reads
from parsp_mm.errors import ParspError, naming, require, unknown
from parsp_mm.files import file_name
from parsp_mm.scratch import Scratch
from parsp_mm.section import Table
from parsp_mm.store.folder import RunFolder, holds_run, locked, runs_in_grid
from parsp_mm.studies.config import Config, parse_config, typed
from parsp_mm.studies.config_file import assign, find_config, packaged_configs, read_config, with_assignments
from parsp_mm.studies.estimate import COLUMNS, estimate_memory
from parsp_mm.studies.joining import takes_media, with_joined_model
from parsp_mm.studies.reteaching import config_of, require_same_rows
from parsp_mm.studies.stream import check_config, run_stream
from parsp_mm.training.workspace import Workspace

SHARED = "shared"


@dataclass(frozen=True, kw_only=True)
class Grid:
    methods: list[Any] = field(default_factory=list)
    """Each is a name, or a method's keys with an optional `label`. It replaces `method` as a whole."""
    settings: dict[str, list[Any]] = field(default_factory=dict)
    """For each dotted key, the values to try."""
    orders: dict[str, list[str]] = field(default_factory=dict)
    """Lists of task names, each under a name of its own."""
    seeds: list[int] = field(default_factory=list)
    """Every combination runs with each of them."""


@dataclass(frozen=True)
class Cell:
    config: Config
    label: str | None = None
    folder: str = ""
    """Within the output folder; empty for a config without a grid."""


def plan_runs(name: str, assignments: Sequence[str] = (), out: Path | None = None) -> list[Cell]:
    # `parsp run demo --out demo` means the packaged config the second time too.
    is_resumed = out is not None and out.resolve() == Path(name).resolve() and name in packaged_configs()
    if holds_run(Path(name)) and not is_resumed:
        with naming(name):
            config = parse_config(with_assignments(config_of(run := RunFolder.open(name)), assignments), Path.cwd())
            require_same_rows(config, run)
            return [Cell(config)]
    path = find_config(name)
    with naming(path):
        raw = read_config(path, assignments)
        grid = raw.pop("grid", None)
        folder = path.resolve().parent
        return _cells(raw, typed(Grid, grid, "grid"), folder) if grid else [Cell(parse_config(raw, folder))]


def _cells(raw: dict[str, Any], grid: Grid, folder: Path) -> list[Cell]:
    for key, values in grid.settings.items():
        require(bool(values), f"grid.settings.{key} is empty")
    cells = []
    for method, values in product(grid.methods or [raw.get("method") or {}], product(*grid.settings.values())):
        require(isinstance(method, str | dict), f"grid.methods: expected a name or keys and values, found {method!r}")
        keys = {"name": method} if isinstance(method, str) else dict(method)
        label = keys.pop("label", None) or _describe(keys)
        variant = raw | {"method": keys}
        for key, value in zip(grid.settings, values, strict=True):
            variant = assign(variant, key, value)
            label += f" {key.removeprefix('method.')}={value}"
        config = parse_config(variant, folder)
        orders: list[str | None] = [*grid.orders] or [None]
        for order, seed in product(orders, grid.seeds or [config.seed]):
            tasks = config.tasks if order is None else _ordered(config, order, grid.orders[order])
            # The seed is always in the name, so that a grid can gain seeds later and keep its finished runs.
            name = "-".join(filter(None, (label, order, f"seed{seed}"))).replace(" ", "-")
            cells.append(Cell(replace(config, tasks=tasks, seed=seed), label, file_name(name)))
    folders = [cell.folder for cell in cells]
    for name in folders:
        require(folders.count(name) == 1, f"grid: two runs would be named '{name}'; give them different labels")
    return cells


def _describe(method: Mapping[str, Any]) -> str:
    name = str(method.get("name", "parsp")).rpartition(":")[2]
    return " ".join([name, *(f"{key}={value}" for key, value in method.items() if key != "name")])


def _ordered(config: Config, order: str, names: list[str]) -> list[Any]:
    tasks = {task.name: task for task in config.tasks}
    for name in names:
        require(name in tasks, f"grid.orders.{order}: {unknown('task', name, tasks)}")
        require(names.count(name) == 1, f"grid.orders.{order}: '{name}' appears twice")
    return [tasks[name] for name in names]


@sharing_reads()
def dry_run(cells: Sequence[Cell], out: Path | None) -> Table:
    """Check every run and estimate its memory. No weight is loaded, and nothing is written to `out`."""
    table, workspace = Table("memory", COLUMNS, []), Workspace()
    for cell in cells:
        config = cell.config
        require(
            not config.join or takes_media(config),
            "a dry run needs the joined model: make it with `parsp join`, and name it with --set model=DIR",
        )
        skeleton = check_config(config, out and out / cell.folder, workspace)
        table.rows.append([cell.folder or config.method["name"], *estimate_memory(config, skeleton, workspace)])
    return table


def run_cells(cells: Sequence[Cell], out: Path) -> tuple[list[RunFolder], list[str]]:
    """Check every run first, and skip those that are finished. Also returns why any of a grid failed."""
    is_grid = bool(cells[0].folder)
    require(not (is_grid and holds_run(out)), f"{out} holds a single run, not a grid; choose another folder")
    require(is_grid or not runs_in_grid(out), f"{out} holds a grid, not a single run; choose another folder")
    workspace = Workspace(shared=Scratch(out / SHARED) if is_grid else None)
    if cells[0].config.join:
        with locked(out):
            tasks = [task for cell in cells for task in cell.config.tasks]
            cells = [replace(cell, config=with_joined_model(cell.config, out, tasks)) for cell in cells]
    with sharing_reads():
        for cell in cells:
            check_config(cell.config, out / cell.folder, workspace)
    runs, failures = [], []
    with locked(out):
        for number, cell in enumerate(cells, start=1):
            if is_grid:
                notice(f"\nRun {number} of {len(cells)}: {cell.folder}")
            try:
                runs.append(run_stream(cell.config, out / cell.folder, workspace, cell.label))
            except ParspError as error:
                if not is_grid:
                    raise
                failures.append(f"{cell.folder}: {error}")
                notice(f"This run failed, and the grid goes on: {error}")
            # A model's modules refer to each other, so only a collection frees its weights.
            gc.collect()
    return runs, failures
