"""What a command prints when it ends."""

from collections.abc import Collection, Sequence
from pathlib import Path

from parsp_mm import ranks
from parsp_mm.console import notice, printable
from parsp_mm.errors import require
from parsp_mm.report.findings import findings, label_notes
from parsp_mm.report.pages import write_comparison
from parsp_mm.report.summary import MOST_COLUMNS, SUMMARIES, has_scores, score_table, task_table
from parsp_mm.report.tables import print_table, shown
from parsp_mm.section import Section
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.report_files import PAGE
from parsp_mm.store.results import averaged_tasks


def print_run(run: RunFolder, folder: Path) -> None:
    record = run.record
    if record.tasks:
        print_table(task_table(record))
    for note in label_notes(run):
        print(printable(note))
    if has_scores(record) and len(record.tasks) <= MOST_COLUMNS:
        print_table(score_table(record))
    if averaged_tasks(record):
        ap, fp, forget, bwt = (shown(run.results[key]) or "n/a" for key in SUMMARIES.values())
        drift = f"   Drift {last}" if (last := record.tasks[-1].shown_drift) else ""
        print(f"Learned (AP) {ap}   Kept (FP) {fp}   Forget {forget}   BWT {bwt}{drift}")
    for note in findings(run):
        print(printable(note))
    if record.unlearned:
        print(printable(f"Not yet learned: {', '.join(record.unlearned)}. Go on with `parsp run`."))
    print(f"Report: {folder / PAGE}")


def print_comparison(runs: Sequence[RunFolder], folder: Path, against: str | None = None) -> None:
    if ranks.index() > 0:
        return
    if empty := [str(run.path) for run in runs if not run.record.tasks]:
        notice(f"Left out, since they have learned no task: {', '.join(empty)}")
        runs = [run for run in runs if run.record.tasks]
        require(bool(runs), "no run has learned a task")
    sections = write_comparison(runs, folder, against)
    print_sections(sections, folder, {table.name for section in sections for table in section.tables} - {"tasks"})


def print_sections(sections: Sequence[Section], folder: Path, tables: Collection[str]) -> None:
    for table in (table for section in sections for table in section.tables if table.name in tables):
        print_table(table)
    print(f"Report: {folder / PAGE}")
