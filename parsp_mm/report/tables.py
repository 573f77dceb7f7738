"""A table as CSV, Markdown and LaTeX, and on the terminal. In each, text stays text."""

import csv
import io
import re
from collections.abc import Sequence

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from parsp_mm.console import printable
from parsp_mm.section import Cell, Table

FORMULA_STARTS = ("=", "+", "-", "@")
WIDTH_IN_A_PIPE = 200
FOLDERS = re.compile(r"(?<![^=\s'\"])(?:/|[A-Za-z]:\\)(?:[^=]*[/\\])?")
NAMED_IN_LATEX = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
NAMED_IN_LATEX |= {"`": "asciigrave"}
LATEX = {ord(sign): rf"\text{name}{{}}" for sign, name in NAMED_IN_LATEX.items()}
LATEX |= {ord(sign): f"\\{sign}" for sign in "&%$#_{}"} | dict.fromkeys([*range(32), 127], "")
# In LaTeX's default encoding, only the typewriter font has a straight double quote.
LATEX[ord('"')] = r"\texttt{\char34}"


def shown(cell: Cell) -> str:
    if cell is None:
        return ""
    if isinstance(cell, float):
        return f"{cell:.1f}" if abs(cell) >= 10 else f"{cell:.2f}" if abs(cell) >= 1 or not cell else f"{cell:.2g}"
    return printable(str(cell))


def without_folders(text: str) -> str:
    """Each absolute path in a name or a setting is cut to its last part, since a report is passed on."""
    return FOLDERS.sub("", text)


def is_numeric(table: Table, column: int) -> bool:
    return not any(isinstance(row[column], str) for row in table.rows)


def to_csv(table: Table) -> str:
    def defused(cell: Cell) -> Cell:
        if not isinstance(cell, str):
            return cell
        # A spreadsheet would run it as a formula.
        return "'" * cell.lstrip().startswith(FORMULA_STARTS) + printable(cell)

    text = io.StringIO()
    csv.writer(text).writerows(map(defused, row) for row in (table.columns, *table.rows))
    return text.getvalue()


def to_markdown(table: Table) -> str:
    def escaped(cell: Cell) -> str:
        text = " ".join(shown(cell).split()).replace("&", "&amp;").replace("<", "&lt;")
        return re.sub(r"([\\`*_|\[\]~$])", r"\\\1", text)

    rule = ["--:" if is_numeric(table, column) else "---" for column in range(len(table.columns))]
    lines = [map(escaped, table.columns), rule, *(map(escaped, row) for row in table.rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def to_latex(table: Table) -> str:
    """For `booktabs`."""

    def line(cells: Sequence[Cell]) -> str:
        texts = (" ".join(shown(cell).split()).translate(LATEX) for cell in cells)
        # Braces keep signs from joining into ligatures, and a first `[` or `*` from the line break before it.
        return " & ".join(re.sub(r"^(?=[\[*])|(?<=[-'!?,])(?=[-',])", "{}", text) for text in texts) + r" \\"

    columns = "".join("r" if is_numeric(table, column) else "l" for column in range(len(table.columns)))
    head = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(table.columns), r"\midrule"]
    return "\n".join([*head, *map(line, table.rows), r"\bottomrule", r"\end{tabular}", ""])


def print_table(table: Table) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = WIDTH_IN_A_PIPE
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for column, name in enumerate(table.columns):
        drawn.add_column(Text(shown(name)), justify="right" if is_numeric(table, column) else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(shown(cell)) for cell in row))
    console.print(drawn)
