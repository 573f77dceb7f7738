"""A probe's folder, as data frames."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors.torch import load_file
from torch import Tensor

from parsp_mm import Example, ParspError
from parsp_mm.errors import first_line, require, unknown
from parsp_mm.files import write_json, write_tensors
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Block

SUMMARY, SCORES, ACTIVATIONS, NEURONS = "probe.json", "scores.safetensors", "activations.safetensors", "neurons.json"
PROMOTED = 5
NEURONS_PER_PROJECTION = 256


def write_neurons(
    folder: Path,
    backbone: Backbone,
    activations: Mapping[str, Mapping[Block, Tensor]],
    rows: Mapping[str, Sequence[Example]],
) -> None:
    """What lets any neuron be looked at without the model."""
    lens, promoted = backbone.lens(), {}
    for block in next(iter(activations.values())):
        directions = block.output.weight.values.T.to(lens.head).split(NEURONS_PER_PROJECTION)
        ends = [
            torch.stack([logits.topk(PROMOTED).indices, (-logits).topk(PROMOTED).indices], dim=1)
            for logits in map(lens.project, directions)
        ]
        promoted[f"promoted/{block.layer}"] = torch.cat(ends).int().cpu()
    used = {token for tokens in promoted.values() for token in tokens.unique().tolist()}
    seen = {f"{task}/{block.key}": own[block].bfloat16() for task, own in activations.items() for block in own}
    write_tensors(folder / ACTIVATIONS, seen | promoted)
    listed = {
        task: [row.to_dict() | {"files": [[kind, str(path)] for kind, path in row.files]} for row in some]
        for task, some in rows.items()
    }
    write_json(folder / NEURONS, {"rows": listed, "tokens": {one: backbone.prompter.decode([one]) for one in used}})


class ProbeResult:
    """Layers and neurons count from 0."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.summary: dict[str, Any] = self._read(SUMMARY)
        """What `probe.json` holds."""

    @property
    def overlaps(self) -> pd.DataFrame:
        """Every pair of tasks in every layer."""
        rows = [
            [kind, *pair["tasks"], layer, *(pair[key][at] for key in ("value", "low", "high")), own["chance"][at]]
            for kind, own in self.summary["kinds"].items()
            for pair in own["pairs"]
            for at, layer in enumerate(own["layers"], start=1)
        ]
        return pd.DataFrame(rows, columns=["kind", "first", "second", "layer", "iou", "low", "high", "chance"])

    @property
    def units(self) -> pd.DataFrame:
        """Each task's top FFN neurons, best first."""
        rows = [
            [task, layer, neuron, float(means[neuron])]
            for task in self.summary["tasks"]
            for layer, own in self.neurons(task).items()
            for means in [self.scores[f"{task}/{layer}.ffn"].mean(dim=0)]
            for neuron in own
        ]
        frame = pd.DataFrame(rows, columns=["task", "layer", "neuron", "score"])
        return frame.sort_values("score", ascending=False, ignore_index=True)

    def neurons(self, task: str) -> dict[int, list[int]]:
        """For `Learner.scaled`, or for the method's key `neurons`."""
        require("units" in self.summary, f"{self.folder} lists no neurons; run the probe again")
        require(task in self.summary["units"], unknown("task", task, self.summary["units"]))
        return {int(layer): own for layer, own in self.summary["units"][task].items()}

    def top_rows(self, layer: int, neuron: int, count: int = 5) -> pd.DataFrame:
        """Of all tasks' rows, those on which the neuron fires most strongly, with either sign."""
        self._require_probed(layer, neuron)
        found = [
            {"task": task, "activation": value, **row}
            for task, rows in self._neurons["rows"].items()
            for row, value in zip(rows, self._activations[f"{task}/{layer}.ffn"][:, neuron].tolist(), strict=True)
        ]
        return pd.DataFrame(sorted(found, key=lambda row: -abs(row["activation"]))[:count])

    def promoted(self, layer: int, neuron: int) -> list[str]:
        """The tokens whose logits it raises most, with the sign of its strongest firing."""
        is_negative = self.top_rows(layer, neuron, 1)["activation"][0] < 0
        tokens = self._activations[f"promoted/{layer}"][neuron, int(is_negative)].tolist()
        return [self._neurons["tokens"][str(token)] for token in tokens]

    @cached_property
    def scores(self) -> dict[str, Tensor]:
        """`<task>/<layer>.<kind>`, as [rows, units]."""
        scores: dict[str, Tensor] = self._read(SCORES)
        return scores

    @cached_property
    def _activations(self) -> Any:
        return self._read(ACTIVATIONS)

    @cached_property
    def _neurons(self) -> Any:
        return self._read(NEURONS)

    def _require_probed(self, layer: int, neuron: int) -> None:
        count = len(self._activations.get(f"promoted/{layer}", ()))
        require(0 <= neuron < count, f"{self.folder} has no neuron {neuron} in layer {layer}")

    def _read(self, name: str) -> Any:
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.suffix == ".json" else load_file(path)
        except Exception as error:  # safetensors has errors of its own.
            raise ParspError(f"{path} cannot be read; run the probe again: {first_line(error)}") from error
