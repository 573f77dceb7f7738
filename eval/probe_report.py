"""The probe's report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from parsp_mm import Section, Table
from parsp_mm.report.figures import COLOURS, STYLE, panels
from parsp_mm.report.pages import write_page

from .probe_gallery import gallery
from .probe_result import ProbeResult
from .silencing import Units

KINDS = {"ffn": "FFN", "attention": "Attention"}
GREY, DARK = "#8a939e", "#1c2430"


def write_probe_report(result: ProbeResult, tops: Mapping[str, Units]) -> list[Section]:
    folder, found = result.folder, result.summary
    top = f"top {100 * found['settings']['top']:g}%"
    with rc_context(STYLE):
        parts = _overlap(found), _by_layer(found), gallery(result), _sweep(found), _causal(found), _map(tops)
        sections = [one for one in parts if one]
        headlines = {KINDS[kind]: (f"{100 * found['iou'][kind]:.1f}%", f"IoU of the {top}") for kind in found["kinds"]}
        write_page(
            folder,
            title=f"Neuron overlap in {Path(found['model']).name}",
            subtitle=" against ".join(found["tasks"][:2]),
            headlines=headlines | {"Chance": (f"{100 * found['chance']:.1f}%", "two random sets")},
            sections=sections,
        )
    return sections


def _overlap(found: Mapping[str, Any]) -> Section:
    columns = ["units", "first", "second", "IoU (%)", "from", "to", "chance", "first's ceiling", "second's ceiling"]
    table = Table("overlap", columns, [])
    for kind, own in found["kinds"].items():
        for pair in own["pairs"]:
            ceilings = [own["ceilings"][task]["value"] for task in pair["tasks"]]
            figures = (pair["value"], pair["low"], pair["high"], own["chance"], *ceilings)
            table.rows.append([KINDS[kind], *pair["tasks"], *(100 * values[0] for values in figures)])
    text = (
        "The overlap of each layer's top units, with a 95% bootstrap interval over rows. Read it between chance and "
        "the ceilings, which are what two halves of one task share. Tasks can differ in more than their modality."
    )
    return Section("Overlap", text, tables=[table])


def _band(axes: Axes, layers: list[int], band: Mapping[str, Any], label: str, colour: str, **style: Any) -> None:
    axes.fill_between(layers, band["low"][1:], band["high"][1:], color=colour, alpha=0.16, linewidth=0)
    axes.plot(layers, band["value"][1:], color=colour, label=label, **style)


def _by_layer(found: Mapping[str, Any]) -> Section:
    figure, axes = panels(len(found["kinds"]), 3.8)
    columns = ["units", "first", "second", "layer", "IoU (%)", "from", "to"]
    table = Table("layers", columns, [], "Every pair in every layer")
    for panel, (kind, own) in zip(axes, found["kinds"].items(), strict=True):
        for task, colour, style in zip(found["tasks"], COLOURS, ("--", ":"), strict=False):
            _band(panel, own["layers"], own["ceilings"][task], f"ceiling: {task}", colour, linestyle=style)
        _band(panel, own["layers"], own["pairs"][0], "between the two", DARK, marker="o", markersize=4)
        panel.fill_between(
            own["layers"], 0, own["chance"][1:], color=GREY, alpha=0.5, linewidth=0, label="up to chance"
        )
        panel.set(title=KINDS[kind], xlabel="layer", ylabel="IoU", ylim=(0, 1))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(axis="y")
        table.rows += [
            [KINDS[kind], *pair["tasks"], layer, *(100 * pair[key][at] for key in ("value", "low", "high"))]
            for pair in own["pairs"]
            for at, layer in enumerate(own["layers"], start=1)
        ]
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return Section("By layer", "The first two tasks, with 95% bands.", {"layers": figure}, [table])


def _sweep(found: Mapping[str, Any]) -> Section | None:
    if not (shares := found["settings"]["sweep"]):
        return None
    table = Table("sweep", ["units", "tasks", *(f"top {100 * share:g}%" for share in shares)], [])
    for kind, own in found["kinds"].items():
        curves = {" and ".join(pair["tasks"]): pair["sweep"] for pair in own["pairs"]} | {"chance": own["chance_sweep"]}
        table.rows += [[KINDS[kind], name, *(100 * value for value in curve)] for name, curve in curves.items()]
    return Section("Other top shares", "IoU (%), to show whether a finding hangs on the cut.", tables=[table])


def _causal(found: Mapping[str, Any]) -> Section | None:
    if not found["causal"]:
        return None
    tasks = [f"{task} ({split} rows)" for task, split in found["causal_on"].items()]
    rows = [[one["silenced"], one["neurons"], *one["loss"].values()] for one in found["causal"]]
    text = (
        "Each task's loss per answer token with a set of FFN neurons silenced. A task's own neurons are in no other "
        "task's top set, and shared ones are in several. If attribution found what matters, a task's own set hurts it "
        "more than the random set does, and hurts the others less."
    )
    return Section("Causal test", text, tables=[Table("causal", ["silenced", "neurons", *tasks], rows)])


def _map(tops: Mapping[str, Units]) -> Section | None:
    (first, mine), (second, theirs) = list(tops.items())[:2]
    if not mine:
        return None
    layers, left = [block.layer for block in mine], np.zeros(len(mine))
    sets = [
        (f"only {first}", [mine[block] & ~theirs[block] for block in mine], COLOURS[5]),
        ("both", [mine[block] & theirs[block] for block in mine], DARK),
        (f"only {second}", [~mine[block] & theirs[block] for block in mine], COLOURS[1]),
    ]
    figure, (axes,) = panels(1, 1.6 + 0.1 * len(layers))
    for name, members, colour in sets:
        counts = np.array([int(one.sum()) for one in members])
        axes.barh(layers, counts, left=left, color=colour, label=name)
        left = left + counts
    axes.set(xlabel="neurons", ylabel="layer")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=2)
    return Section("Map", "The top FFN neurons that each of the first two tasks has alone, and both.", {"map": figure})
