"""`python -m benchmarks.manual` writes the tables of the manual and the README from the JSON in `results/`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

from .kept_results import RESULTS, read_results

Row = dict[str, Any]

ROOT = Path(__file__).parents[1]
PAGES = ("README.md", "docs/results.md")
BLOCK = re.compile(r"(<!-- generated: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
SETTING = ("stream", "model", "split", "tasks")
RUN = (*SETTING, "contender", "seed")
UNSHOWN = ("kept", "command", "cpu_seconds", "validation_fp")
NOT_MEASURED = "Not measured yet.\n"
CONTENDERS = {
    "parsp": "parsp",
    "replay": "LoRA with replay",
    "keep-lora": "KeepLoRA",
    "joint": "Joint LoRA",
    "discriminant": "Discriminant",
    "memit": "MEMIT",
    "alpha-edit": "AlphaEdit",
    "untaught": "Untaught",
    "in-view": "Passage in view",
}
STREAMS = {
    "clinc": "Intents (CLINC150)",
    "hwu64": "Intents (HWU64)",
    "superni": "Unlike tasks (Super-NaturalInstructions)",
    "tools": "Tool calls, articles and intents",
    "facts": "Reworded facts (CounterFact)",
    "passages": "Questions on documents (SQuADShifts)",
    "flowers": "Photographs of flowers",
    "boxes": "Boxes (Pascal VOC)",
    "cells": "Boxes (BCCD)",
    "arabic_commands": "Spoken commands",
    "keywords": "Spoken keywords",
}


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 10 or value == round(value, 1) else f"{value:.3g}"
    return "" if value is None else str(value).replace("|", r"\|")


def _score(value: float | None) -> float | None:
    return None if value is None else round(float(value), 1)


def table(rows: Sequence[Row], heads: int = 0) -> str:
    """A column with no value is left out. Of the first `heads` columns, those that repeat the row above stay empty."""
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if name != "benchmark"]
    names = [name for name in names if any(_cell(row.get(name)) for row in rows)]
    if not names:
        return NOT_MEASURED
    is_numeric = [all(isinstance(row.get(name), int | float | None) for row in rows) for name in names]
    cells = [[_cell(row.get(name)) for name in names] for row in rows]
    lines = [names, cells[0]]
    for above, line in pairwise(cells):
        same = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(above[:heads], line, strict=False))))
        lines.append([""] * same + line[same:])
    written = ["|" + "".join(f" {cell} |" if cell else " |" for cell in line) for line in lines]
    written.insert(1, "|" + "".join("--:|" if numeric else "---|" for numeric in is_numeric))
    return "\n".join(written) + "\n"


def _commands(commands: Iterable[str]) -> str:
    return f"```sh\n{lines}\n```\n" if (lines := "\n".join(dict.fromkeys(commands))) else ""


def _paragraphs(*parts: str) -> str:
    return "\n".join(part.rstrip("\n") + "\n" for part in parts if part)


def _of(row: Row, keys: Sequence[str]) -> tuple[Any, ...]:
    return tuple(row[key] for key in keys)


def _method(row: Row) -> str:
    return CONTENDERS.get(name := str(row["contender"]), name)


def _rank(name: str, known: Mapping[str, str]) -> tuple[int, str]:
    return [*known, name].index(name), name


def _in_order(row: Row) -> tuple[Any, ...]:
    """Within a stream and a model, test rows come first, and then the longest stream."""
    setting = _rank(row["stream"], STREAMS), row["model"], row["split"] != "test", -row["tasks"]
    return *setting, _rank(row["contender"], CONTENDERS), row["settings"], row["seed"]


def _panel_table(rows: Sequence[Row], columns: Sequence[Row]) -> str:
    """`columns` are each row's own, between its stream and its scores."""
    lines = [
        {name.capitalize(): row[name] for name in SETTING}
        | own
        | {"Seed": row["seed"], "AP": _score(row.get("ap")), "FP": _score(row.get("fp")), "Drift": row.get("drift")}
        | {"Anchors": "; ".join(_anchor(*one) for one in row.get("anchors", {}).items()), "Commit": row["commit"]}
        for row, own in zip(rows, columns, strict=True)
    ]
    commands = _commands(row["command"] for row in rows if "command" in row)
    notes = " ".join(row["note"] for row in rows if "note" in row)
    return _paragraphs(table(lines, len(SETTING)), notes, commands)


def _anchor(name: str, scores: Sequence[float | None]) -> str:
    before, after, *known = (_cell(_score(one)) for one in scores)
    return f"{name} {before}→{after}" + "".join(f" ({one})" for one in known)


def ablations(changed: Sequence[Row], defaults: Sequence[Row]) -> str:
    usual = {_of(row, RUN): row.get("fp") for row in defaults}

    def own(row: Row) -> Row:
        before, after = usual.get(_of(row, RUN)), row.get("fp")
        words = [] if row["contender"] == "parsp" else [_method(row)]
        change = None if before is None or after is None else _score(after - before)
        return {"Settings": " ".join([*words, *(f"`{one}`" for one in row["settings"])]), "Change of FP": change}

    return _panel_table(changed, list(map(own, changed)))


def headline(defaults: Sequence[Row]) -> str:
    """For each stream and model, the first setting in which the default method has run, as means over seeds."""
    runs: dict[tuple[Any, ...], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in defaults:
        runs[_of(row, SETTING)][row["contender"]].append(row)

    def mean(rows: Sequence[Row], key: str) -> float | None:
        values = [row[key] for row in rows if row.get(key) is not None]
        return fmean(values) if values else None

    lines: dict[tuple[str, str], Row] = {}
    for (stream, model, split, tasks), by in runs.items():
        if (ours := by.get("parsp")) and (stream, model) not in lines:
            line = {"Stream": STREAMS.get(stream, stream), "Model": model, "Tasks": tasks, "Scored on": split}
            line |= {"Seeds": len(ours), "When learned": _score(mean(ours, "ap"))}
            line |= {"At the end": _score(mean(ours, "fp")), "Drift": mean(ours, "drift")}
            rivals = {name: _score(mean(by[key], "fp")) for key, name in CONTENDERS.items() if key != "parsp"}
            lines[stream, model] = line | rivals
    return table(list(lines.values()))


def merging(rows: Sequence[Row]) -> str:
    first = {"stream": "Stream", "tasks": "Tasks", "runs": "Runs", "contender": "Contender", "fp": "FP"}
    first |= {"drift": "Drift", "commit": "Commit"}

    def further(row: Row) -> str:
        others = {key: value for key, value in row.items() if key not in (*first, *UNSHOWN) and value is not None}
        others |= {"conflicts": len(row["conflicts"])} if "conflicts" in row else {}
        return "; ".join(f"{key.replace('_', ' ')}: {_cell(value)}" for key, value in others.items())

    rows = sorted(rows, key=lambda row: row["stream"])
    lines = [{name: row.get(key) for key, name in first.items()} | {"Also": further(row)} for row in rows]
    contenders = {row["contender"] for row in rows}
    commands = (" ".join(word for word in row["command"].split() if word not in contenders) for row in rows)
    return _paragraphs(table(lines, 3), _commands(commands))


def benchmark(entry: Row) -> str:
    command, seeds = entry.get("command", []), entry.get("seeds")
    origin = [f"Commit {entry['commit']}"] if "commit" in entry else []
    origin += [f"seed{'s' * (len(seeds) > 1)} {_cell(seeds)}"] if seeds else []
    return _paragraphs(
        f"### {entry['title']}" if "title" in entry else "",
        _commands([command] if isinstance(command, str) else command),
        " ".join(filter(None, [entry.get("note"), f"{', '.join(origin)}." if origin else ""])),
        table(entry["rows"]),
    )


def blocks(folder: Path) -> dict[str, str]:
    def read(name: str) -> list[Row]:
        return read_results(folder / f"{name}.json")

    # A baseline that the panel has run since replaces the earlier figure.
    runs = {(*_of(row, RUN), *row["settings"]): row for row in (*read("earlier-baselines"), *read("panel"))}
    rows = sorted(runs.values(), key=_in_order)
    defaults = [row for row in rows if not row["settings"]]
    methods = [{"Method": _method(row)} for row in defaults]
    sections = defaultdict(list)
    for entry in read("benchmarks"):
        sections[entry.get("section", "other-benchmarks")].append(benchmark(entry))
    return {
        "headline": headline(defaults),
        "defaults": _panel_table(defaults, methods),
        "ablations": ablations([row for row in rows if row["settings"]], defaults),
        "merging": merging(read("merging")),
    } | {name: _paragraphs(*parts) for name, parts in sections.items()}


def pages(folder: Path = RESULTS) -> dict[Path, str]:
    """Each page as the results in that folder would have it."""
    written, texts = blocks(folder), {ROOT / page: (ROOT / page).read_text("utf-8") for page in PAGES}
    if homeless := written.keys() - {found[2] for text in texts.values() for found in BLOCK.finditer(text)}:
        raise ValueError(f"no page has a block for {', '.join(sorted(homeless))}")
    return {
        page: BLOCK.sub(lambda found: f"{found[1]}\n{written.get(found[2], NOT_MEASURED)}\n{found[3]}", text)
        for page, text in texts.items()
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8")
