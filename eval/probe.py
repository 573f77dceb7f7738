"""`parsp probe`: do two tasks use the same neurons?"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from parsp_mm import Example, Section, Task, ranks
from parsp_mm.console import notice
from parsp_mm.errors import naming, require, require_positive
from parsp_mm.files import write_json, write_tensors
from parsp_mm.hashing import derive_seed, digest, sample
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.blocks import Block
from parsp_mm.model.experts import SideBySide
from parsp_mm.model.loading import at_revision, bind, load_skeleton, load_weights
from parsp_mm.scratch import Scratch
from parsp_mm.store.folder import WORK, RunFolder, holds_run, locked, runs_in_grid
from parsp_mm.store.record import versions
from parsp_mm.studies.config import Config, parse_config, parse_task, typed
from parsp_mm.studies.config_file import find_config, read_config, with_assignments
from parsp_mm.studies.joining import with_joined_model
from parsp_mm.training.checks.check import check_before_training
from parsp_mm.training.course import Course
from parsp_mm.training.workspace import Workspace

from .overlap import ceiling, chance, ious, overlap, top_units
from .probe_report import write_probe_report
from .probe_result import SCORES, SUMMARY, ProbeResult, write_neurons
from .silencing import causal_test, sets_to_silence
from .unit_scores import Positions, at_answers, at_inputs

TaskScores = Mapping[str, Mapping[Block, Tensor]]
"""By task and block, [rows, units]."""


@dataclass(frozen=True, kw_only=True)
class Probe:
    top: float = 0.05
    """The share of each layer's units that count as a task's."""
    layers: tuple[int, int] | None = None
    """The first and the last, from 0. By default, all."""
    attention: Literal["channel", "head"] = "channel"
    """The unit: a `channel` of the output projection's input, as in the authors' code, or a `head`."""
    attribution: Literal["screened", "exact"] = "screened"
    """`screened` is first order. `exact` is far slower."""
    rows: int = 256
    """How many of each task are scored."""
    answer_positions: int = 1
    """How many tokens of each answer are scored."""
    positions: Positions | list[Positions] = "answer"
    """`answer`, `media` or `prompt`. With a list, each task is measured at each, and these count as tasks."""
    resamples: int = 200
    """For the intervals and the ceilings."""
    sweep: list[float] = field(default_factory=lambda: [0.01, 0.02, 0.05, 0.1, 0.2, 0.5])
    """Other top shares to report."""
    causal_rows: int = 32
    """Of each task's test rows, or else its train rows. 0 skips the causal test."""

    def __post_init__(self) -> None:
        require_positive(self, "answer_positions", "resamples")
        require(bool(self.positions), "positions is empty")
        require(self.rows >= 2, "rows must be at least 2, to have two halves")
        require(self.causal_rows >= 0, "causal_rows must not be negative")
        for share in (self.top, *self.sweep):
            require(0 < share <= 1, f"a top share is above 0 and at most 1 (5% is 0.05), not {share}")

    @property
    def kinds_of_positions(self) -> list[Positions]:
        return [self.positions] if isinstance(self.positions, str) else list(dict.fromkeys(self.positions))

    def blocks(self, backbone: Backbone) -> list[Block]:
        count = len(backbone.layouts)
        first, last = self.layers or (0, count - 1)
        require(0 <= first <= last < count, f"probe.layers: [{first}, {last}] is not a range within 0 to {count - 1}")
        # Nothing that the last layer does at another position reaches the answer.
        last = last if self.kinds_of_positions == ["answer"] else min(last, count - 2)
        chosen = [
            block
            for block in backbone.blocks
            if first <= block.layer <= last and not isinstance(block.output.weight, SideBySide)
        ]
        require(bool(chosen), "probe.layers: these layers have no units to score at these positions")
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


def run_probe(
    name: str, assignments: Sequence[str], out: Path, stored: Mapping[str, Any] = {}
) -> tuple[list[Section], str | None]:
    """`name` is a config or a run folder, which is opened with the arguments `stored`."""
    require(ranks.processes() == 1, "the probe runs in one process; start it without a launcher")
    require(not (holds_run(out) or runs_in_grid(out)), f"{out} holds a run; choose another folder")
    if holds_run(Path(name)):
        return _of_run(Path(name), assignments, out, stored), None
    require(not (stored.get("after") or stored.get("model")), "--after and --model are for a run folder")
    config, probe = plan_probe(name, assignments)
    _check(config.tasks)
    probe.blocks(load_skeleton(at_revision(config.model, config.revision), config.adapter, config.processor))
    with locked(out):
        model_name, config = config.model, with_joined_model(config, out)
        place, prompting = at_revision(config.model, config.revision), config.prompting
        skeleton, workspace = load_skeleton(place, config.adapter, config.processor, **prompting), Workspace()
        for task in config.tasks:
            workspace.encode(skeleton, task, "train")
        weights = load_weights(place, skeleton, config.dtype, config.device, quantization=config.quantization)
        backbone = bind(config.adapter, weights, skeleton.processor, **prompting)
        check_before_training(backbone)
        return _probe(backbone, model_name, config.tasks, probe, config.seed, out), config.notes


def _of_run(folder: Path, assignments: Sequence[str], out: Path, stored: Mapping[str, Any]) -> list[Section]:
    """On all of the run's tasks and anchors whatever the stage, so that stages can be compared."""
    record, raw = RunFolder.open(folder).record, with_assignments({}, assignments)
    probe = typed(Probe, raw.pop("probe", None) or {}, "probe")
    tasks = [parse_task(task, f"tasks.{at}", Path.cwd()) for at, task in enumerate(raw.pop("tasks", []))]
    require(not raw, f"a run's probe takes the keys probe and tasks, not {next(iter(raw), '')}")
    own = [entry for entry in (*record.tasks, *record.anchors) if entry.settings["train"]]
    tasks = tasks or [Task(**entry.settings) for entry in own]
    require(len(tasks) > 1, f"{folder} has fewer than two tasks or anchors with train files; give --set tasks=[...]")
    _check(tasks)
    with locked(out):
        course = Course.open(folder, **stored)
        with course.answering():
            return _probe(course.backbone, record.setup.model, tasks, probe, record.setup.seed, out)


def _check(tasks: Sequence[Task]) -> None:
    for task in tasks:
        task.digests()
        require(len(task.rows("train")) > 1, f"task '{task.name}' needs at least 2 train rows")


def _probe(backbone: Backbone, model: str, tasks: Sequence[Task], probe: Probe, seed: int, out: Path) -> list[Section]:
    require(not backbone.task_heads, "the probe takes a model that writes text")
    blocks, scratch = probe.blocks(backbone), Scratch(out / WORK).within(backbone.fingerprint(), probe)
    views = {
        task.name if len(probe.kinds_of_positions) == 1 else f"{task.name} ({positions})": (task, positions)
        for positions in probe.kinds_of_positions
        for task in tasks
    }
    examples = {name: sample(task.rows("train"), probe.rows, seed) for name, (task, _) in views.items()}
    neurons = [block for block in blocks if block.kind == "ffn"]
    scores, activations, tested = {}, {}, {}
    for name, (task, positions) in views.items():
        rows = _encoded(backbone, task, examples[name])
        with naming(name):
            found = _measured(backbone, blocks, probe, name, rows, positions, scratch.within(rows, positions))
        scores[name] = {block: found[f"score/{block.key}"] for block in blocks}
        activations[name] = {block: found[f"activation/{block.key}"] for block in neurons}
        held_out = sample(task.rows("test") or examples[name], probe.causal_rows, seed)
        tested[task.name] = _encoded(backbone, task, held_out)
    generator = torch.Generator().manual_seed(derive_seed(seed, "probe"))
    summary = {"model": model, **measure(scores, probe, generator), "environment": versions()}
    tops = {
        task: {block: top_units(own[block].mean(dim=0), probe.top) for block in neurons} for task, own in scores.items()
    }
    summary["units"] = {
        task: {block.layer: top.nonzero().flatten().tolist() for block, top in own.items()}
        for task, own in tops.items()
    }
    is_tested = probe.causal_rows and neurons
    summary["causal"] = causal_test(backbone, sets_to_silence(tops, generator), tested) if is_tested else []
    summary["causal_on"] = {task.name: "test" if task.test else "train" for task in tasks}
    summary["digests"] = {name: digest(seed, task.digest("train")) for name, (task, _) in views.items()}
    write_tensors(out / SCORES, {f"{task}/{block.key}": own[block] for task, own in scores.items() for block in own})
    write_neurons(out, backbone, activations, examples)
    write_json(out / SUMMARY, summary)
    scratch.clear()
    return write_probe_report(ProbeResult(out), tops)


def _encoded(backbone: Backbone, task: Task, examples: Sequence[Example]) -> list[Encoded]:
    return [backbone.windows(example, task.max_text_tokens, task.cut)[0] for example in examples]


def _measured(
    backbone: Backbone,
    blocks: Sequence[Block],
    probe: Probe,
    name: str,
    rows: Sequence[Encoded],
    positions: Positions,
    scratch: Scratch,
) -> dict[str, Tensor]:
    def compute() -> dict[str, Tensor]:
        backbone.prepare(rows)
        if positions == "answer":
            return at_answers(backbone, blocks, rows, probe.answer_positions, exact=probe.attribution == "exact")
        return at_inputs(backbone, blocks, rows, probe.answer_positions, positions)

    notice(f"Scoring units on {len(rows)} rows of {name}")
    found = scratch.cached_tensors("units", compute)
    require(all(bool(one.isfinite().all()) for one in found.values()), "the model's activations overflow")
    return found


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
