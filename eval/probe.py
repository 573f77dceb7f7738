"""`parsp probe`: do two tasks use the same neurons?"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from parsp_mm import Section, ranks
from parsp_mm.console import notice, progress
from parsp_mm.errors import naming, require, require_positive
from parsp_mm.files import write_json, write_tensors
from parsp_mm.hashing import derive_seed, fingerprint, sample
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.blocks import Block
from parsp_mm.model.loading import bind, load_skeleton, load_weights
from parsp_mm.protection.attribution import Attribution
from parsp_mm.scratch import Scratch
from parsp_mm.store.folder import WORK, holds_run, locked, runs_in_grid
from parsp_mm.store.record import versions
from parsp_mm.studies.config import Config, parse_config, typed
from parsp_mm.studies.config_file import find_config, read_config
from parsp_mm.studies.joining import with_joined_model
from parsp_mm.training.checks.check import check_before_training
from parsp_mm.training.workspace import Workspace

from .overlap import ceiling, chance, ious, overlap, top_units
from .probe_report import write_probe_report
from .silencing import causal_test, sets_to_silence

TaskScores = Mapping[str, Mapping[Block, Tensor]]
"""By task and block, [rows, units]."""


@dataclass(frozen=True, kw_only=True)
class Probe:
    top: float = 0.05
    """The share of each layer's units that count as a task's."""
    layers: tuple[int, int] | None = None
    """The first and the last, from 0. None: all."""
    attention: Literal["channel", "head"] = "channel"
    attribution: Literal["screened", "exact"] = "screened"
    rows: int = 256
    answer_positions: int = 1
    resamples: int = 200
    sweep: list[float] = field(default_factory=lambda: [0.01, 0.02, 0.05, 0.1, 0.2, 0.5])
    causal_rows: int = 32

    def __post_init__(self) -> None:
        require_positive(self, "answer_positions", "resamples")
        require(self.rows >= 2, "rows must be at least 2, to have two halves")
        require(self.causal_rows >= 0, "causal_rows must not be negative")
        for share in (self.top, *self.sweep):
            require(0 < share <= 1, f"a top share is above 0 and at most 1 (5% is 0.05), not {share}")

    def blocks(self, backbone: Backbone) -> list[Block]:
        count = len(backbone.layouts)
        first, last = self.layers or (0, count - 1)
        require(0 <= first <= last < count, f"probe.layers: [{first}, {last}] is not a range within 0 to {count - 1}")
        chosen = [block for block in backbone.blocks if first <= block.layer <= last]
        by_channel = self.attention == "channel"
        return [replace(block, units=block.output.columns, feeds=()) if by_channel else block for block in chosen]


def plan_probe(name: str, assignments: Sequence[str]) -> tuple[Config, Probe]:
    with naming(path := find_config(name)):
        raw = read_config(path, assignments)
        probe = typed(Probe, raw.pop("probe", None) or {}, "probe")
        require(not raw.pop("grid", None), "a probe takes no grid")
        config = parse_config(raw, path.resolve().parent)
        require(len(config.tasks) > 1, "a probe compares two tasks or more")
    return config, probe


def run_probe(name: str, assignments: Sequence[str], out: Path) -> tuple[list[Section], str | None]:
    require(ranks.count() == 1, "the probe runs in one process; start it without a launcher")
    config, probe = plan_probe(name, assignments)
    for task in config.tasks:
        task.digests()
        require(len(task.rows("train")) > 1, f"task '{task.name}' needs at least 2 train rows")
    require(not (holds_run(out) or runs_in_grid(out)), f"{out} holds a run; choose another folder")
    probe.blocks(load_skeleton(config.model, config.adapter, config.processor))
    with locked(out):
        model_name, config = config.model, with_joined_model(config, out)
        prompting = config.prompting
        skeleton, workspace = load_skeleton(config.model, config.adapter, config.processor, **prompting), Workspace()
        rows = {
            task.name: sample(workspace.encode(skeleton, task, "train"), probe.rows, config.seed)
            for task in config.tasks
        }
        held_out = {task.name: workspace.encode(skeleton, task, "test") or rows[task.name] for task in config.tasks}
        weights = load_weights(config.model, skeleton, config.dtype, config.device)
        backbone = bind(config.adapter, weights, skeleton.processor, **prompting)
        check_before_training(backbone)
        blocks, scratch = probe.blocks(backbone), Scratch(out / WORK).within(fingerprint(weights), probe)
        scores = {
            task: _scores(backbone, blocks, probe, task, some, scratch.within(some)) for task, some in rows.items()
        }
        generator = torch.Generator().manual_seed(derive_seed(config.seed, "probe"))
        found = {"model": model_name, **measure(scores, probe, generator), "environment": versions()}
        neurons = [block for block in blocks if block.kind == "ffn"]
        tops = {
            task: {block: top_units(own[block].mean(dim=0), probe.top) for block in neurons}
            for task, own in scores.items()
        }
        tested = {task: sample(some, probe.causal_rows, config.seed) for task, some in held_out.items()}
        found["causal"] = (
            causal_test(backbone, sets_to_silence(tops, generator), tested) if probe.causal_rows and neurons else []
        )
        found["causal_on"] = {task.name: "test" if task.test else "train" for task in config.tasks}
        write_tensors(
            out / "scores.safetensors", {f"{task}/{b.key}": own[b] for task, own in scores.items() for b in own}
        )
        write_json(out / "probe.json", found)
        scratch.clear()
        return write_probe_report(out, found, tops), config.notes


def _scores(
    backbone: Backbone, blocks: Sequence[Block], probe: Probe, task: str, rows: Sequence[Encoded], scratch: Scratch
) -> dict[Block, Tensor]:
    def compute() -> dict[str, Tensor]:
        backbone.prepare(rows)
        attribution = Attribution.measure(backbone, rows, probe.answer_positions, blocks)
        exact = probe.attribution == "exact"
        return {block.key: attribution.by_row(block, exact=exact) for block in progress(blocks, "scoring layers")}

    notice(f"Scoring units on {len(rows)} rows of {task}")
    found = scratch.cached_tensors("scores", compute)
    require(all(bool(one.isfinite().all()) for one in found.values()), f"{task}: the model's activations overflow")
    return {block: found[block.key] for block in blocks}


def measure(scores: TaskScores, probe: Probe, generator: torch.Generator) -> dict[str, Any]:
    """What `probe.json` holds of the scores. Lists by layer begin with the figure over all layers."""
    blocks = list(next(iter(scores.values())))
    kinds: dict[str, Any] = {}
    for kind in ("ffn", "attention"):
        if not (own := [block for block in blocks if block.kind == kind]):
            continue
        layers = {task: [by_block[block] for block in own] for task, by_block in scores.items()}
        widths = [block.units for block in own]
        kinds[kind] = {
            "layers": [block.layer for block in own],
            "chance": [chance(some, probe.top) for some in (widths, *([width] for width in widths))],
            "chance_sweep": [chance(widths, share) for share in probe.sweep],
            "ceilings": {
                task: asdict(ceiling(some, probe.top, probe.resamples, generator)) for task, some in layers.items()
            },
            "pairs": [
                {
                    "tasks": [first, second],
                    **asdict(overlap(layers[first], layers[second], probe.top, probe.resamples, generator)),
                    "sweep": [float(ious(layers[first], layers[second], share)[0, 0]) for share in probe.sweep],
                }
                for first, second in combinations(layers, 2)
            ],
        }
    return {
        "tasks": list(scores),
        "rows": {task: len(by_block[blocks[0]]) for task, by_block in scores.items()},
        "settings": asdict(probe),
        "iou": {kind: kinds[kind]["pairs"][0]["value"][0] if kind in kinds else None for kind in ("ffn", "attention")},
        "chance": next(iter(kinds.values()))["chance"][0],
        "kinds": kinds,
    }
