"""What a command prints when it ends."""

from collections.abc import Sequence
from pathlib import Path

from parsp_mm.report.pages import PAGE, write_comparison
from parsp_mm.report.summary import SUMMARIES, score_table
from parsp_mm.report.tables import print_table, shown
from parsp_mm.runs.folder import RunFolder


def print_run(run: RunFolder, folder: Path) -> None:
    print_table(score_table(run.record))
    ap, fp, forget = (shown(run.results[key]) or "n/a" for key in SUMMARIES.values())
    print(f"Learned (AP) {ap}   Kept (FP) {fp}   Forget {forget}\nReport: {folder / PAGE}")


def print_comparison(runs: Sequence[RunFolder], folder: Path, against: str | None = None) -> None:
    for section in write_comparison(runs, folder, against):
        for table in section.tables:
            if table.name != "tasks":
                print_table(table)
    print(f"Report: {folder / PAGE}")
