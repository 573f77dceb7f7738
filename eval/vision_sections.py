"""What a vision run adds to its report: places drawn on their pictures, and the VQA answers that flipped."""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from parsp_mm import ParspError, Section, Table, register_section
from parsp_mm.data.media.boxes import Box
from parsp_mm.data.media.heatmaps import load_heatmap
from parsp_mm.data.media.images import load_image
from parsp_mm.store.folder import RunFolder

from .places import MARKED_LEVEL

Row = dict[str, Any]

COLUMNS = 5
PICTURES = 10
THUMBNAIL = (400, 400)
TRUE, PREDICTED = "#00e5ff", "#ff6d00"


@register_section("places")
def places(run: RunFolder) -> Section | None:
    text = (
        "At the end: the truth in blue, the model's answer in orange. The rows run evenly from the best to the worst."
    )
    section = Section("Places", text)
    for entry in run.record.entries:
        rows = [row for row in run.predictions(-1, entry.name) if "size" in row.get("details", {})]
        rows = sorted(_with_pictures(rows), key=lambda row: (-row["score"], -row["details"].get("iou", 0)))
        if shown := _evenly(rows, PICTURES):
            figure, panels = _gallery(entry.name, shown)
            for row, panel in zip(shown, panels, strict=True):
                _draw_places(panel, row)
            section.figures[f"places-{entry.name}"] = figure
    return section if section.figures else None


@register_section("flipped answers")
def flipped_answers(run: RunFolder) -> Section | None:
    section = Section("Answers that flipped")
    for anchor in run.record.anchors:
        before, after = (run.predictions(stage, anchor.name) for stage in (0, -1))
        if not (run.record.tasks and before and after and "in_form" in before[0].get("details", {})):
            continue
        flips = [(old, new) for old, new in zip(before, after, strict=True) if old["score"] != new["score"]]
        flips.sort(key=lambda pair: pair[1]["score"] - pair[0]["score"])
        counts = Counter(new["score"] < old["score"] for old, new in flips)
        section.text += f"{anchor.name}: of {len(after)} answers, {counts[True]} got worse and {counts[False]} better. "
        table = Table(f"flipped-{anchor.name}", ["question", "true", "before", "after", "change"], [], "Every flip")
        table.rows = [
            [old["prompt"], old["answer"], old["prediction"], new["prediction"], new["score"] - old["score"]]
            for old, new in flips
        ]
        section.tables += [table] if flips else []
        if shown := _evenly(_with_pictures([new | {"before": old["prediction"]} for old, new in flips]), COLUMNS):
            section.figures[f"flipped-{anchor.name}"], panels = _gallery(anchor.name, shown)
            for row, panel in zip(shown, panels, strict=True):
                true, old, new = (_short(row[key], 22) for key in ("answer", "before", "prediction"))
                panel.set_xlabel(f"true: {true}\nbefore: {old}\nafter: {new}", fontsize=8, loc="left")
    return section if section.text else None


def _with_pictures(rows: Sequence[Row]) -> list[Row]:
    """A run outlives its data."""
    return [row for row in rows if "image" in row and Path(row["image"]).is_file()]


def _evenly(rows: Sequence[Row], count: int) -> list[Row]:
    return [rows[at] for at in sorted({round(step * (len(rows) - 1) / (count - 1)) for step in range(count)}) if rows]


def _short(text: str, length: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _gallery(title: str, rows: Sequence[Row]) -> tuple[Figure, list[Axes]]:
    lines = math.ceil(len(rows) / COLUMNS)
    figure = Figure(figsize=(10, 0.5 + 2.4 * lines), layout="constrained")
    figure.suptitle(title, x=0.005, ha="left")
    panels = [figure.add_subplot(lines, COLUMNS, number + 1) for number in range(len(rows))]
    for row, panel in zip(rows, panels, strict=True):
        panel.set_title(textwrap.fill(_short(row["prompt"], 56), 30), fontsize=8)
        panel.set(xticks=[], yticks=[])
        panel.spines[:].set_visible(False)
        try:
            picture = load_image(row["image"])
        except ParspError:
            continue
        width, height = picture.size
        picture.thumbnail(THUMBNAIL)
        panel.imshow(picture, extent=(0, width, height, 0))
        panel.set_autoscale_on(False)
    return figure, panels


def _draw_places(panel: Axes, row: Row) -> None:
    details = row["details"]
    if "heatmap" in row and Path(row["heatmap"]).is_file():
        width, height = details["size"]
        truth = load_heatmap(row["heatmap"])
        panel.contour(truth, [MARKED_LEVEL], colors=TRUE, linewidths=1.4, extent=(0, width, 0, height), origin="lower")
    elif "box" in row:
        _draw(panel, row["box"], TRUE)
    if details["box"] is None:
        panel.set_xlabel(f"unreadable: {_short(row['prediction'], 18)}", fontsize=8)
        return
    _draw(panel, details["box"], PREDICTED)
    panel.set_xlabel(f"IoU {details['iou']:.2f}" if "iou" in details else "hit" if row["score"] else "miss", fontsize=8)


def _draw(panel: Axes, box: Box, colour: str) -> None:
    x1, y1, x2, y2 = box
    if (x1, y1) == (x2, y2):
        panel.plot(x1, y1, "o", color=colour, markeredgecolor="white", markersize=8)
    else:
        panel.add_patch(
            Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor=colour, linewidth=1.8, clip_on=False)
        )
