"""What a command prints when it ends."""

from collections.abc import Collection, Sequence
from pathlib import Path

from parsp_mm import ranks
from parsp_mm.report.pages import PAGE, write_comparison
from parsp_mm.report.summary import SUMMARIES, score_table
from parsp_mm.report.tables import print_table, shown
from parsp_mm.section import Section
from parsp_mm.store.folder import RunFolder


def print_run(run: RunFolder, folder: Path) -> None:
    print_table(score_table(run.record))
    ap, fp, forget, bwt = (shown(run.results[key]) or "n/a" for key in SUMMARIES.values())
    print(f"Learned (AP) {ap}   Kept (FP) {fp}   Forget {forget}   BWT {bwt}\nReport: {folder / PAGE}")


def print_comparison(runs: Sequence[RunFolder], folder: Path, against: str | None = None) -> None:
    if ranks.index() > 0:
        return
    sections = write_comparison(runs, folder, against)
    print_sections(sections, folder, {table.name for section in sections for table in section.tables} - {"tasks"})


def print_sections(sections: Sequence[Section], folder: Path, tables: Collection[str]) -> None:
    for table in (table for section in sections for table in section.tables if table.name in tables):
        print_table(table)
    print(f"Report: {folder / PAGE}")
