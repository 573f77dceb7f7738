"""`parsp compare` of probes: did the tasks' top units move together or apart, and in which layers?"""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import torch
from matplotlib import rc_context
from matplotlib.ticker import MaxNLocator

from parsp_mm import Section, Table
from parsp_mm.errors import require
from parsp_mm.report.figures import COLOURS, MARKERS, STYLE, panels
from parsp_mm.report.pages import write_page
from parsp_mm.store.folder import holds_run

from .overlap import change
from .probe_report import KINDS
from .probe_result import SUMMARY, ProbeResult

COLUMNS = ("probe", "units", "first", "second", "layer", "change of IoU (points)", "from", "to")
SETTINGS = ("top", "attention", "positions", "answer_positions", "attribution")


def compare_probes(folders: Sequence[Path], out: Path) -> list[Section]:
    """Each later probe against the first."""
    require(len(folders) > 1, "name two probes or more")
    require(not (holds_run(out) or (out / SUMMARY).exists()), f"{out} holds a run or a probe; choose another folder")
    base, *others = map(ProbeResult, folders)
    for other in others:
        require(_shape(other) == _shape(base), f"{other.folder} has other tasks, rows or settings than {base.folder}")
    top, draws = (base.summary["settings"][key] for key in ("top", "resamples"))
    whole, by_layer = Table("change", COLUMNS, []), Table("change-by-layer", COLUMNS, [], "Every layer")
    with rc_context(STYLE):
        figure, axes = panels(len(base.summary["kinds"]), 3.4)
        for panel, (kind, own) in zip(axes, base.summary["kinds"].items(), strict=True):
            for number, other in enumerate(others):
                for at, pair in enumerate(combinations(base.summary["tasks"], 2)):
                    before, after = (
                        [[one.scores[f"{task}/{layer}.{kind}"] for layer in own["layers"]] for task in pair]
                        for one in (base, other)
                    )
                    band = change(before, after, top, draws, torch.Generator().manual_seed(0))
                    points = [[100 * value for value in values] for values in (band.value, band.low, band.high)]
                    for layer, *figures in zip(["all", *map(str, own["layers"])], *points, strict=True):
                        table = whole if layer == "all" else by_layer
                        table.rows.append([other.folder.name, KINDS[kind], *pair, layer, *figures])
                    if at == 0:
                        colour, marker = COLOURS[number % len(COLOURS)], MARKERS[number % len(MARKERS)]
                        panel.fill_between(own["layers"], points[1][1:], points[2][1:], color=colour, alpha=0.16)
                        panel.plot(own["layers"], points[0][1:], color=colour, marker=marker, label=other.folder.name)
            panel.axhline(0, color="black", linewidth=0.6)
            panel.set(title=KINDS[kind], xlabel="layer", ylabel="change of IoU (points)")
            panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes[0].legend()
        text = "Above zero, two tasks share more of their top units than in the first probe. The intervals are 95%, "
        text += "from a paired bootstrap over rows. The figure shows the first two tasks."
        sections = [Section("Change of overlap", text, {"change": figure}, [whole, by_layer])]
        write_page(
            out, title="Probes compared", subtitle=f"Against {base.folder.name}", headlines={}, sections=sections
        )
    return sections


def _shape(result: ProbeResult) -> object:
    found = result.summary
    shapes = {key: scores.shape for key, scores in result.scores.items()}
    return shapes, found.get("digests"), [found["settings"].get(key) for key in SETTINGS]
