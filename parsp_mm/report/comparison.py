"""The sections of a comparison between runs."""

from collections.abc import Callable, Mapping, Sequence

from matplotlib.figure import Figure

from parsp_mm.errors import require, unknown
from parsp_mm.report.figures import dumbbells, lines, panels
from parsp_mm.report.statistics import (
    Interval,
    change_over_rows,
    group_runs,
    mean_and_spread,
    paired_difference,
    run_names,
)
from parsp_mm.report.summary import SUMMARIES, details_table, metric_of, scored_anchors, stage_names
from parsp_mm.report.tables import without_folders
from parsp_mm.section import Cell, Section, Table
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.results import averaged_tasks

Groups = Mapping[str, Sequence[RunFolder]]


def comparison_sections(runs: Sequence[RunFolder], against: str | None) -> list[Section]:
    """`against` names the group that differences are taken from; by default `parsp`, or else the first."""
    groups = group_runs(runs)
    against = against or ("parsp" if "parsp" in groups else next(iter(groups)))
    require(against in groups, unknown("group", against, groups))
    text = (
        "AP is the mean score of each task just after it was learned, FP (also called ACC) the mean at the end, and "
        "Forget the difference. BWT is the mean change of every task but the last."
    )
    sections = [Section("Runs", text, tables=[_runs_table(runs)])]
    if any(run.record.tasks for run in runs):
        sections[0].figures["comparison"] = _overview(groups)
    if len(groups) < len(runs):
        text = "Runs that differ only in seed or task order, with the sample standard deviation."
        sections.append(Section("Means", text, tables=[_means_table(groups)]))
    if len(groups) > 1:
        text = (
            "95% intervals between runs with the same seed, order and test rows. Over rows: a paired bootstrap, which "
            "takes these trained models as given. Over runs: a paired t interval, which needs several seeds or orders."
        )
        sections.append(Section(f"Differences from {against}", text, tables=[_differences_table(groups, against)]))
    if _anchor_titles(runs):
        text = (
            "What each method left of the anchors, with a paired 95% bootstrap interval over rows, beside how well it "
            "learned: a method that learns nothing forgets nothing."
        )
        sections.insert(1, Section("Anchors", text, tables=[_anchors_table(groups)]))
    return [*sections, Section("Tasks at the end", tables=[_tasks_table(runs), *_details_tables(runs)])]


def _bounds(interval: Interval | None) -> tuple[Cell, Cell]:
    return interval or (None, None)


def _anchors_table(groups: Groups) -> Table:
    table = Table("anchors", ["anchor", "group", "before", "after", "change", "from", "to", "AP", "FP"], [])
    for anchor, title in _anchor_titles([run for group in groups.values() for run in group]).items():
        for name, group in groups.items():
            before, after = (mean_and_spread(run.record.scores[at].get(anchor) for run in group)[0] for at in (0, -1))
            if before is not None and after is not None:
                interval = _bounds(change_over_rows(group, anchor))
                learned = (mean_and_spread(run.results[key] for run in group)[0] for key in ("ap", "fp"))
                table.rows.append([title, name, before, after, after - before, *interval, *learned])
    return table


def _details_tables(runs: Sequence[RunFolder]) -> list[Table]:
    entries = {entry.name: entry for run in runs for entry in run.record.entries}
    tables = []
    for name, entry in entries.items():
        alike = {
            run_name: run
            for run_name, run in zip(run_names(runs), runs, strict=True)
            if any(other.name == name and metric_of(other) == metric_of(entry) for other in run.record.entries)
        }
        bases = {run.record.base.fingerprint for run in alike.values()}
        start = {"zero-shot": (next(iter(alike.values())), 0)} if len(bases) == 1 else {}
        tables.append(details_table(entry, "run", start | {run_name: (run, -1) for run_name, run in alike.items()}))
    return [table for table in tables if table]


def _anchor_titles(runs: Sequence[RunFolder]) -> dict[str, str]:
    return {one.name: f"{one.name} ({metric_of(one)})" for run in runs for one in scored_anchors(run.record)}


def _runs_table(runs: Sequence[RunFolder]) -> Table:
    anchors = _anchor_titles(runs)
    columns = ["run", "method", "lr", "seed", "tasks", *SUMMARIES]
    columns += [f"{title} {when}" for title in anchors.values() for when in ("before", "after")]
    rows: list[list[Cell]] = []
    for name, run in zip(run_names(runs), runs, strict=True):
        record, results = run.record, run.results
        rows.append(
            [name, without_folders(results["method"]), record.tasks[0].lr if record.tasks else None, record.setup.seed]
        )
        rows[-1] += [len(record.tasks), *(results[key] for key in SUMMARIES.values())]
        rows[-1] += [record.scores[stage].get(anchor) for anchor in anchors for stage in (0, -1)]
    return Table("runs", columns, rows)


def _means_table(groups: Groups) -> Table:
    anchors = _anchor_titles([run for group in groups.values() for run in group])
    measures = [*SUMMARIES, *(f"{title} after" for title in anchors.values())]
    rows: list[list[Cell]] = []
    for name, group in groups.items():
        values = [[run.results[key] for run in group] for key in SUMMARIES.values()]
        values += [[run.record.scores[-1].get(anchor) for run in group] for anchor in anchors]
        rows.append([name, len(group), *(cell for some in values for cell in mean_and_spread(some))])
    return Table("means", ["group", "runs", *(title for name in measures for title in (name, f"{name} sd"))], rows)


def _differences_table(groups: Groups, against: str) -> Table:
    columns = ["group", "pairs", f"FP minus {against}'s", "rows: from", "rows: to", "runs: from", "runs: to"]
    rows: list[list[Cell]] = []
    for name in (name for name in groups if name != against):
        if found := paired_difference(groups[name], groups[against]):
            rows.append([name, found.pairs, found.mean, *_bounds(found.over_rows), *_bounds(found.over_runs)])
        else:
            rows.append([name, 0, *[None] * 5])
    return Table("differences", columns, rows)


def _tasks_table(runs: Sequence[RunFolder]) -> Table:
    tasks = list(dict.fromkeys(task.name for run in runs for task in run.record.tasks))
    rows: list[list[Cell]] = [
        [name, *(run.record.scores[-1].get(task) for task in tasks)]
        for name, run in zip(run_names(runs), runs, strict=True)
    ]
    return Table("tasks", ["run", *tasks], rows)


def _mean_so_far(run: RunFolder, stage: int) -> float | None:
    learned = [task.name for at, task in averaged_tasks(run.record) if at <= stage]
    return mean_and_spread(run.record.scores[stage].get(name) for name in learned)[0]


def _overview(groups: Groups) -> Figure:
    runs = [run for group in groups.values() for run in group]
    orders = {tuple(stage_names(run.record)) for run in runs}
    stages = list(orders.pop()) if len(orders) == 1 else [str(n) for n in range(max(map(len, orders)))]

    def curves(score: Callable[[RunFolder, int], float | None]) -> dict[str, list[float | None]]:
        return {
            name: [
                mean_and_spread(score(run, stage) for run in group if stage < len(run.record.scores))[0]
                for stage in range(len(stages))
            ]
            for name, group in groups.items()
        }

    plots = {}
    # Under `scoring: ends` there is no curve to draw between the first task and the last.
    if all(_mean_so_far(run, stage) is not None for run in runs for stage in range(1, len(run.record.tasks))):
        plots["Mean of the tasks so far"] = stages[1:], {name: at[1:] for name, at in curves(_mean_so_far).items()}
    if anchor := next(iter(_anchor_titles(runs).items()), None):
        plots[f"Anchor: {anchor[1]}"] = stages, curves(lambda run, stage: run.record.scores[stage].get(anchor[0]))
    figure, axes = panels(1 + len(plots), max(3.2, 1.2 + 0.25 * len(groups)))
    ap, fp = ([mean_and_spread(run.results[key] for run in one)[0] for one in groups.values()] for key in ("ap", "fp"))
    dumbbells(axes[0], "Learned (AP ○) and kept (FP ●)", list(groups), ap, fp)
    for panel, (title, (names, series)) in zip(axes[1:], plots.items(), strict=True):
        lines(panel, title, names, series, legend=False)
    return figure
