"""The few kinds of plot that reports are made of."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from parsp_mm.report.tables import shown

Series = Sequence[float | None]

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")
MARKERS = "os^Dv"
LARGEST_ANNOTATED = 10
CHARACTERS_PER_INCH = 10
COLUMN_INCHES = 4.0

STYLE: Any = {
    "text.parse_math": False,  # Task names are users' text.
    "font.size": 9.5,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ad",
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
    "savefig.dpi": 140,
    "pdf.fonttype": 42,  # Publishers refuse Type 3.
}


def panels(count: int, height: float, *, stacked: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(10 if count > 1 or stacked else 6.5, height), layout="constrained")
    grid = figure.subplots(*((count, 1) if stacked else (1, count)), squeeze=False)
    return figure, list(grid.flatten())


def to_one_column(figure: Figure) -> None:
    """Stack its panels, at a width where a paper's column leaves the letters about 8 points high."""
    axes = [one for one in figure.axes if one.get_subplotspec()]
    specs = [spec for one in axes if (spec := one.get_subplotspec())]
    is_row = bool(specs) and specs[0].get_geometry()[:2] == (1, len(axes))
    if is_row and len(axes) > 1:
        for one, place in zip(axes, figure.add_gridspec(len(axes), 1), strict=True):  # type: ignore[call-overload]
            one.set_subplotspec(place)
    height = figure.get_figheight()
    figure.set_size_inches(COLUMN_INCHES, 0.8 * height * len(axes) if is_row else height)


def _name_ticks(axes: Axes, names: Sequence[str]) -> None:
    inches = axes.get_position().width * axes.figure.bbox.width / axes.figure.dpi
    is_crowded = max(map(len, names), default=0) * len(names) > CHARACTERS_PER_INCH * inches
    axes.set_xticks(range(len(names)), names, rotation=30 * is_crowded, ha="right" if is_crowded else "center")


def lines(axes: Axes, title: str, stages: Sequence[str], series: Mapping[str, Series], *, legend: bool = True) -> None:
    """One line each; a stage without a score is passed over."""
    drawn = []
    for number, values in enumerate(series.values()):
        known = {stage: value for stage, value in enumerate(values) if value is not None}
        colour, marker = COLOURS[number % len(COLOURS)], MARKERS[number % len(MARKERS)]
        drawn += axes.plot(list(known), list(known.values()), color=colour, marker=marker, markersize=4.5)
    _name_ticks(axes, stages)
    axes.set(title=title, xlabel="after learning")
    axes.set_ylim(bottom=min(0, axes.get_ylim()[0] + 0.05 * np.ptp(axes.get_ylim())))
    axes.set_ylim(top=axes.get_ylim()[1] * 1.05)
    axes.grid(axis="y")
    if legend:
        axes.legend(drawn, list(series), loc="upper left", bbox_to_anchor=(1, 1))


def heatmap(
    axes: Axes,
    title: str,
    rows: Sequence[str],
    columns: Sequence[str] | None,
    values: Sequence[Series],
    *,
    top: float | None = None,
    colours: str = "Blues",
    from_zero: bool = True,
) -> None:
    """Without names, the columns are layers, and a colour bar takes the place of numbers in the cells."""
    grid = np.array(values, dtype=float)
    top = top or max(float(np.nan_to_num(grid).max()), 1e-9)
    bottom = 0 if from_zero else min(0.9 * top, float(np.nan_to_num(grid, nan=top).min()))
    palette = colormaps[colours].with_extremes(bad="#f1f2f4")
    image = axes.imshow(np.ma.masked_invalid(grid), cmap=palette, vmin=bottom, vmax=top, aspect="auto")
    axes.set_yticks(range(len(rows)), rows)
    axes.set_title(title)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    if columns is None:
        axes.set_xlabel("layer")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        _name_ticks(axes, columns)
    if columns is None or max(grid.shape) > LARGEST_ANNOTATED:
        axes.figure.colorbar(image, ax=axes, pad=0.015, aspect=12)
        return
    for (row, column), value in np.ndenumerate(grid):
        if not np.isnan(value):
            ink = "white" if value > 0.6 * top else "#1c2430"
            axes.text(column, row, shown(float(value)), ha="center", va="center", color=ink)


def dumbbells(axes: Axes, title: str, names: Sequence[str], starts: Series, ends: Series) -> None:
    """From a hollow mark to a filled one, in the colours that `lines` gives the same names."""
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        if start is not None and end is not None:
            colour = COLOURS[row % len(COLOURS)]
            axes.plot([start, end], [row, row], color=colour)
            axes.plot(start, row, "o", color=colour, markerfacecolor="white", markersize=7)
            axes.plot(end, row, "o", color=colour, markersize=7)
    axes.set_yticks(range(len(names)), names)
    axes.set(title=title, ylim=(len(names) - 0.5, -0.5))
    axes.grid(axis="x")
