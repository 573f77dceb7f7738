"""The parts of a report. A modality or study adds its own with `register_section`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Cell = str | float | None


@dataclass
class Table:
    """Rows under named columns, which a report writes as HTML, CSV, Markdown and LaTeX."""

    name: str
    """Of its files."""
    columns: Sequence[str]
    rows: list[list[Cell]]
    """Text always stays text, whatever it looks like. None is an empty cell."""
    folded_under: str = ""
    """If given, the page shows the table only when this line is clicked."""


@dataclass
class Card:
    title: str
    text: str
    items: list[tuple[str, list[str]]]
    """Captions, each with its pictures and clips as data URIs."""


@dataclass
class Section:
    """A part of a report, with its text, figures and tables."""

    title: str
    text: str = ""
    figures: "dict[str, Figure]" = field(default_factory=dict)
    """By the name of their files."""
    tables: list[Table] = field(default_factory=list)
    cards: list[Card] = field(default_factory=list)
