"""The sections of one run's report."""

import math
from collections.abc import Callable
from statistics import fmean

from parsp_mm.model.encoders import is_in_encoder
from parsp_mm.protection.capacity import capacity_warnings
from parsp_mm.report.confidence import confidence
from parsp_mm.report.figures import COLOURS, heatmap, lines, panels
from parsp_mm.report.findings import findings, never_given_notes
from parsp_mm.report.merges import merge
from parsp_mm.report.summary import (
    MOST_COLUMNS,
    details_table,
    has_scores,
    labels_table,
    metric_of,
    score_table,
    scored_anchors,
    stage_names,
    task_table,
)
from parsp_mm.report.tables import without_folders
from parsp_mm.section import Cell, Section, Table
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import Record
from parsp_mm.store.results import averaged_tasks

UNIT_NAMES = {"ffn": "FFN neurons", "attention": "Attention heads"}
SAMPLES_PER_TASK = 3
LONGEST_SAMPLE = 140
ANCHORS_PER_FIGURE = 3


def learned_and_lost(run: RunFolder) -> Section | None:
    if not run.record.tasks:
        return None
    notes = [*findings(run), *never_given_notes(run), "Training rows are scored just after their task is learned."]
    tables = [table for table in (task_table(run.record), labels_table(run)) if table.rows]
    return Section("Learned and lost", "\n".join(notes), tables=tables)


def scores(run: RunFolder) -> Section | None:
    record = run.record
    if not has_scores(record):
        return None
    section = Section(
        "Scores",
        "Each row is the model after one more task, scored without being told which task a prompt is from.",
        tables=[matrix_table := score_table(record)],
    )
    tasks = [task for _, task in averaged_tasks(record)]
    if len(record.tasks) > MOST_COLUMNS:
        matrix_table.folded_under = "Every score after every task"
        figure, (axes,) = panels(1, 3.0, stacked=True)
        numbered = averaged_tasks(record)
        curves_read = ("when learned", "o:", [at for at, _ in numbered]), ("now", "s-", [-1] * len(numbered))
        for label, style, stages_read in curves_read:
            found = [record.scores[at].get(task.name) for at, task in zip(stages_read, tasks, strict=True)]
            axes.plot(
                [at for at, _ in numbered], [math.nan if one is None else one for one in found], style, label=label
            )
        axes.set(xlabel="task", ylabel="score")
        axes.legend()
        section.figures["scores"] = figure
    elif tasks:
        stages, names = stage_names(record), [task.name for task in tasks]
        figure, (left, right) = panels(2, max(3.4, 0.3 * len(stages)))
        matrix = [[stage.get(name) for name in names] for stage in record.scores]
        heatmap(left, "Score matrix", stages, names, matrix, top=None if tasks[0].is_loss else 100)
        left.set(xlabel="scored on", ylabel="after learning")
        curves = {name: [stage.get(name) for stage in record.scores[1:]] for name in names}
        lines(right, "Forgetting curves", stages[1:], curves)
        section.figures["scores"] = figure
    return section


def anchors(run: RunFolder) -> Section | None:
    record = run.record
    if not record.anchors:
        return None
    protected = ", ".join(anchor.name for anchor in record.anchors if anchor.protected) or "nothing"
    section = Section("Anchors", f"Abilities that were never trained. Protected: {protected}.")
    scored = scored_anchors(record)
    for start in range(0, len(scored), ANCHORS_PER_FIGURE):
        some = scored[start : start + ANCHORS_PER_FIGURE]
        figure, axes = panels(len(some), 2.6)
        for anchor, panel in zip(some, axes, strict=True):
            title = f"{anchor.name}: {metric_of(anchor)} ({'lower' if anchor.is_loss else 'higher'} is better)"
            series = {anchor.name: [stage.get(anchor.name) for stage in record.scores]}
            lines(panel, title, stage_names(record), series, legend=False)
        section.figures[f"anchors-{start // ANCHORS_PER_FIGURE + 1}" if start else "anchors"] = figure
    return section


def spill_over(run: RunFolder) -> Section | None:
    asked = [(task.name, row) for task in run.record.tasks for row in run.spill_over(task)]
    changed = sorted(
        (one for one in asked if one[1]["before"] != one[1]["after"]), key=lambda one: -one[1]["has_spilled"]
    )
    rows: list[list[Cell]] = [
        [name, row["request"], row["before"], row["after"], "spilled" if row["has_spilled"] else ""]
        for name, row in changed
    ]
    text = (
        f"Before each task, the model wrote requests that begin as the task's do. Of these {len(asked)}, {len(rows)} "
        "were answered in other words after it. An answer has spilled if it took the task's words."
    )
    table = Table(
        "spill-over", ["task", "model-written request", "before", "after", "note"], rows, "Answers that changed"
    )
    return Section("Spill-over", text, tables=[table] if rows else []) if asked else None


def details(run: RunFolder) -> Section | None:
    stages = {name: (run, stage) for stage, name in enumerate(stage_names(run.record))}
    tables = [table for entry in run.record.entries if (table := details_table(entry, "after", stages))]
    return Section("In detail", tables=tables) if tables else None


def _layer_count(record: Record) -> int:
    inputs = [source for entry in record.entries for source in entry.capacity if not is_in_encoder(source)]
    return 1 + max(int(key.partition(".")[0]) for key in (*record.base.units, *inputs))


def _units_by_task(record: Record, kind: str) -> dict[str, set[tuple[str, int]]]:
    return {
        task.name: {(key, unit) for key, units in task.region.items() if key.endswith(kind) for unit in units}
        for task in record.tasks
        # A damped task has most of the units on offer, so overlap says little.
        if task.region and task.method.get("projection") != "damped"
    }


def _share_by_layer(record: Record, kind: str, units: set[tuple[str, int]]) -> list[float | None]:
    keys = [f"{layer}.{kind}" for layer in range(_layer_count(record))]
    sizes = record.base.units
    return [100 * sum(key == own for own, _ in units) / sizes[key] if key in sizes else None for key in keys]


def regions(run: RunFolder) -> Section | None:
    record = run.record
    units = {kind: _units_by_task(record, kind) for kind in UNIT_NAMES}
    if not (names := list(units["ffn"])):
        return None
    where, rows_of_layers = panels(2, 2 * (1.0 + 0.22 * len(names)), stacked=True)
    overlap, squares = panels(2, max(2.8, 0.3 * len(names)))
    table = Table("overlap", ["units", "task", *names], [], "Overlap of regions (intersection over union, %)")
    for kind, by_layer, square in zip(UNIT_NAMES, rows_of_layers, squares, strict=True):
        chosen = list(units[kind].values())
        shares = [_share_by_layer(record, kind, some) for some in chosen]
        heatmap(by_layer, f"{UNIT_NAMES[kind]} selected (% of the layer)", names, None, shares)
        ious = [[100 * len(a & b) / len(a | b) if a | b else None for b in chosen] for a in chosen]
        heatmap(square, f"{UNIT_NAMES[kind]} in common (IoU, %)", names, names, ious, top=100, colours="Purples")
        table.rows += [[UNIT_NAMES[kind], name, *row] for name, row in zip(names, ious, strict=True)]
    text = "The units that each task was allowed to change. Where regions overlap, only a null space keeps tasks apart."
    return Section("Where each task lives", text, {"regions": where, "overlap": overlap}, [table])


def capacity(run: RunFolder) -> Section | None:
    record = run.record
    maps: dict[str, dict[str, list[float | None]]] = {}
    for kind in UNIT_NAMES:
        used: set[tuple[str, int]] = set()
        for name, units in _units_by_task(record, kind).items():
            used |= units
            free = [None if share is None else 100 - share for share in _share_by_layer(record, kind, used)]
            maps.setdefault(f"{UNIT_NAMES[kind]} that no task has used (%)", {})[name] = free
    table = Table("capacity", ["after", "layer", "input", "width", "free dimensions", "old energy covered (%)"], [])
    for entry in (one for one in record.entries if one.capacity):
        covered: list[list[float]] = [[] for _ in range(_layer_count(record))]
        for source, found in sorted(entry.capacity.items(), key=lambda item: int(item[0].partition(".")[0])):
            layer, _, role = source.partition(".")
            if not is_in_encoder(source):
                covered[int(layer)].append(100 * found["covered"])
            table.rows.append([entry.name, int(layer), role, found["width"], found["free"], 100 * found["covered"]])
        title = "Old energy inside the protected subspace (%)"
        maps.setdefault(title, {})[entry.name] = [fmean(shares) if shares else None for shares in covered]
    if not maps:
        return None
    figure, axes = panels(len(maps), sum(1.0 + 0.22 * len(rows) for rows in maps.values()), stacked=True)
    for panel, (title, rows) in zip(axes, maps.items(), strict=True):
        heatmap(panel, title, list(rows), None, list(rows.values()), top=100, colours="YlGn", from_zero=False)
    table.folded_under = "Free dimensions of every input"
    text = "What is left for later tasks, after each one. Old energy outside the protected subspace can be disturbed."
    entries = [entry for entry in record.entries if entry.coverage]
    names = list(dict.fromkeys(name for entry in entries for name in entry.coverage))
    by_task = Table("coverage", ["energy protected (%), after", *names], [])
    for entry in entries:
        by_task.rows.append(
            [entry.name, *(100 * entry.coverage[name] if name in entry.coverage else None for name in names)]
        )
    for warning in capacity_warnings(entries[-1].coverage, entries[-1].capacity) if entries else ():
        text += f" Warning: {warning}"
    return Section("Capacity", text, {"capacity": figure}, [one for one in (by_task, table) if one.rows])


def training(run: RunFolder) -> Section | None:
    tasks = run.record.tasks
    if not tasks:
        return None
    columns = ["task", "learning rate", "steps", "last loss", "best validation loss", "|delta|", "prompts cut"]
    columns.append("test rows also in train")
    rows: list[list[Cell]] = [
        [
            task.name,
            task.lr,
            len(task.losses) or None,
            task.losses[-1] if task.losses else None,
            min(task.validation_losses, default=None),
            task.delta_norm,
            sum(task.cut_rows.values()),
            task.test_rows_in_train,
        ]
        for task in tasks
    ]
    section = Section("Training", tables=[Table("training", columns, rows)])
    doubted: list[list[Cell]] = [
        [task.name, origin, "no" if task.skipped_rows else "yes"] for task in tasks for origin in task.doubted_rows
    ]
    if doubted:
        section.tables.append(Table("doubted-rows", ["task", "row that looks mislabelled", "trained"], doubted))
    if any(task.losses for task in tasks):
        figure, (axes,) = panels(1, 2.5, stacked=True)
        starts = [sum(len(task.losses) for task in tasks[:number]) for number in range(len(tasks))]
        for number, (start, task) in enumerate(zip(starts, tasks, strict=True)):
            axes.plot(range(start, start + len(task.losses)), task.losses, color=COLOURS[number % len(COLOURS)])
        if len(tasks) <= MOST_COLUMNS:
            axes.set_xticks(starts, [task.name for task in tasks], ha="left")
        axes.set(title="Training loss by step", ylim=(0, None))
        axes.grid()
        section.figures["training"] = figure
    return section


def samples(run: RunFolder) -> Section | None:
    record = run.record
    table = Table("samples", ["task", "prompt", "true answer", "at the start", "when learned", "at the end"], [])
    for stage, task in enumerate(record.tasks, start=1):
        learned = [] if task.is_loss else run.predictions(stage, task.name)
        # A place is better drawn than listed.
        learned = learned if learned and learned[0].get("answer") else []
        start, end = (run.predictions(at, task.name) for at in (0, len(record.tasks)))
        # An answer that was lost comes first, since that is what a reader looks for.
        lost = [index for index, row in enumerate(learned) if end and end[index]["score"] < row["score"]]
        spread = range(0, len(learned), math.ceil(len(learned) / SAMPLES_PER_TASK) or 1)
        for index in list(dict.fromkeys([*lost[:1], *spread]))[:SAMPLES_PER_TASK]:
            prompt = " ".join((learned[index].get("prompt") or learned[index].get("text", "")).split())
            prompt = prompt if len(prompt) <= LONGEST_SAMPLE else f"{prompt[:LONGEST_SAMPLE]} …"
            answers = [rows[index]["prediction"] if rows else None for rows in (start, learned, end)]
            table.rows.append([task.name, prompt, learned[index].get("answer"), *answers])
    text = "A few rows of each task, led by one that was lost, if any was. The predictions folder has them all."
    return Section("Sample predictions", text, tables=[table]) if table.rows else None


def settings(run: RunFolder) -> Section:
    setup, tasks = run.record.setup, run.record.tasks
    found = {"model": setup.model, "adapter": setup.adapter, "dtype": setup.dtype, "seed": setup.seed}
    found |= {f"method.{key}": value for key, value in setup.method.items()}
    found |= {f"training.{key}": value for key, value in setup.training.items()}
    found |= tasks[-1].environment if tasks else {}
    rows: list[list[Cell]] = [[key, without_folders(str(value))] for key, value in found.items() if value is not None]
    return Section("Settings", tables=[Table("settings", ["key", "value"], rows, "Every setting and version")])


LEADING: tuple[Callable[[RunFolder], Section | None], ...] = (
    learned_and_lost,
    merge,
    scores,
    anchors,
    spill_over,
    details,
    confidence,
)
FOLLOWING: tuple[Callable[[RunFolder], Section | None], ...] = (regions, capacity, training, samples, settings)
