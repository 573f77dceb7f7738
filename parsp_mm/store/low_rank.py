"""A run's whole change as one pair of factors for each matrix, which is a standard PEFT adapter."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from parsp_mm.errors import require
from parsp_mm.files import write_tensors
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.experts import SideBySide
from parsp_mm.model.weights import Weight, shape_of
from parsp_mm.protection.deltas import Delta, from_tensors
from parsp_mm.protection.moments import offered_columns
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import update_file

SERVED_RANKS = (8, 16, 32, 64, 128, 256)
# At 0.995, a third of a grounding run's answers changed.
WANTED_EFFECT = 0.999
LARGEST_SHARE_OF_BASE = 0.1


@dataclass(frozen=True)
class LowRank:
    deltas: dict[str, Delta]
    """Each is `left @ values` over its whole matrix, and all have one rank."""
    kept: float
    """The share of the change's squared effect on what is remembered."""

    @property
    def rank(self) -> int:
        return len(next(iter(self.deltas.values())).values)


def summed_changes(run: RunFolder, backbone: Backbone) -> dict[str, Tensor]:
    linear = {matrix.key: matrix for matrix in backbone.matrices}
    changes: dict[str, Tensor] = {}
    for stage in range(1, len(run.record.tasks) + 1):
        for key, delta in from_tensors(run.tensors(update_file(stage))).items():
            require(key in linear, f"this run changed {key}, which our LoRA adapter cannot hold; export a checkpoint")
            changes.setdefault(key, torch.zeros(linear[key].shape))[delta.where] += delta.dense()
    require(bool(changes), "this run has changed no weight")
    return changes


def cut_to_rank(run: RunFolder, backbone: Backbone, rank: int | None) -> LowRank:
    """The cut that changes the outputs least on the inputs that the run remembers.

    By default the lowest rank that servers take and that keeps nearly all, while the adapter stays small.
    """
    require(not backbone.task_heads, "a classifier's heads are no part of a LoRA adapter; export a checkpoint")
    require(rank is None or 0 < rank <= 1024, f"the rank must be from 1 to 1024, not {rank}")
    changes = summed_changes(run, backbone)
    memory = run.tensors(run.record.memory) if run.record.memory and run.can_read(run.record.memory) else {}
    columns = offered_columns(backbone.blocks)
    spectra = {}
    for key, change in changes.items():
        left, values, _ = torch.linalg.svd(_effect(change, key, memory, columns.get(key)), full_matrices=False)
        spectra[key] = left[:, : rank or SERVED_RANKS[-1]].clone(), values.square()

    def kept(count: int) -> float:
        total = sum(float(effects.sum()) for _, effects in spectra.values())
        return sum(float(effects[:count].sum()) for _, effects in spectra.values()) / total if total else 1.0

    if rank is None:
        # Its entries take four bytes, and those of most published models two.
        room = LARGEST_SHARE_OF_BASE * sum(shape_of(one).numel() for one in backbone.model.parameters()) / 2
        entries = sum(len(one) * _copies(backbone.weights[key]) + one.shape[1] for key, one in changes.items())
        small = [one for one in SERVED_RANKS if one * entries <= room]
        rank = next((one for one in small if kept(one) >= WANTED_EFFECT), max(small, default=SERVED_RANKS[0]))
    deltas = {}
    for key, (left, _) in spectra.items():
        padded = torch.nn.functional.pad(left[:, :rank], (0, max(0, rank - left.shape[1]))).contiguous()
        deltas[key] = Delta(left=padded, values=padded.T @ changes[key])
    return LowRank(deltas, kept(rank))


def _copies(weight: Weight) -> int:
    """peft has a pair of factors for each expert."""
    return len(weight.parameter) if isinstance(weight, SideBySide) else 1


def _effect(change: Tensor, key: str, memory: Mapping[str, Tensor], columns: Tensor | None) -> Tensor:
    """Its product with a square root of the inputs' second moment."""
    source = key.rpartition(".")[0]
    moment = memory.get(f"{source}.moment")
    if moment is None:
        return change
    if f"{source}.scale" in memory:
        change = change[:, columns] / memory[f"{source}.scale"]
    elif moment.dtype != torch.float64:
        # A bounded factor, and the energy that it leaves out.
        rest = (memory[f"{source}.energy"] - moment.square().sum(dim=1)).clamp(min=1e-8)
        return torch.cat([change @ moment, change * rest.sqrt()], dim=1)
    floor = 1e-4 * moment.diagonal().mean() * torch.eye(len(moment))
    root: Tensor = torch.linalg.cholesky((moment + floor).double()).float()
    return change @ root


def save_adapter(change: LowRank, backbone: Backbone, run: RunFolder, folder: Path) -> None:
    """One rank, alpha equal to it, and no patterns: the form that every server reads alike."""
    names = {module: name for name, module in backbone.model.named_modules()}
    names |= {wide: names[own] for wide, own in filter(None, (layout.opened_experts for layout in backbone.layouts))}
    matrices = {names[matrix.module]: matrix for matrix in backbone.matrices if matrix.key in change.deltas}
    tensors = {}
    for name, matrix in matrices.items():
        delta = change.deltas[matrix.key]
        assert delta.left is not None
        count = _copies(matrix.weight)
        # The first goes by expert and then by rank, and the second the other way round.
        tensors[f"base_model.model.{name}.lora_A.weight"] = torch.cat(delta.values.chunk(count, dim=1))
        tensors[f"base_model.model.{name}.lora_B.weight"] = delta.left.repeat_interleave(count, dim=1)
    experts = [name for name, matrix in matrices.items() if isinstance(matrix.weight, SideBySide)]
    write_tensors(folder / "adapter_model.safetensors", tensors, {"format": "pt"})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": run.record.setup.model,
        "revision": run.record.setup.revision,
        "r": change.rank,
        "lora_alpha": change.rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": any(matrix.weight.transposed for matrix in matrices.values()),
        "target_modules": [name for name in matrices if name not in experts],
        **({"target_parameters": [f"{name}.down_proj" for name in experts]} if experts else {}),
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=1))
    backbone.greedy_config.save_pretrained(folder)
    backbone.processor.save_pretrained(folder)
