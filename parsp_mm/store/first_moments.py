"""The damped memory as format 4 stored it, whose inputs had unit length and whose disturbance was not in nats.

An input's parts were `moment` [channels, channels], `sketch` [channels, steps, 8], and `scale`, the length of the
residual stream over that of an input. Some have `felt`, a factor of the gradients' moment, and `means`, the mean
input at each later token of a label, with `steps`: a digest of the tokens before it, and the token.
"""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from parsp_mm import ranks
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Block
from parsp_mm.model.own_text import fitting, packaged_prompts
from parsp_mm.protection.deltas import Delta, spread
from parsp_mm.protection.moments import SKETCHES
from parsp_mm.protection.observing import answer_inputs, observe
from parsp_mm.protection.tiles import Moment, tiling
from parsp_mm.store.folder import RunFolder

FIRST_SKETCHES = "format-4-sketches.safetensors"
"""What the audit of that format's tasks needs, once their memory has been replaced."""
MOST_CHANNELS = 4096
ANSWERS_ENERGY = 5.0
"""What the answers of one task put into a moment."""
LABELS_ENERGY = 20.0
"""Of the means of labels that begin alike. They cannot be rehearsed, so holding them is all that keeps them."""
UNSEEN = 100.0
"""Nothing is known of a channel that was not remembered, so it gets this many times the energy of a typical one."""


def is_first_form(names: Iterable[str]) -> bool:
    """No other memory has both."""
    return {"moment", "scale"} <= {name.rpartition(".")[2] for name in names}


def sketches_of(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    sources = [name.removesuffix(".scale") for name in tensors if name.endswith(".scale")]
    return {source: tensors[f"{source}.sketch"] / tensors[f"{source}.scale"] for source in sources}


def stored_sketches(run: RunFolder) -> dict[str, Tensor]:
    memory = run.record.memory
    if memory and run.is_intact(memory) and is_first_form(run.tensor_names(memory)):
        return sketches_of(run.tensors(memory))
    return run.tensors(FIRST_SKETCHES) if run.can_read(FIRST_SKETCHES) else {}


def residual_disturbance(sketches: Mapping[str, Tensor], deltas: Mapping[str, Delta]) -> list[float]:
    """For each step remembered, how far the deltas move the residual stream at its answers, against its length."""
    moved = [
        delta.times(sketch.flatten(1)).unflatten(1, sketch.shape[1:]).square().sum(dim=0).mean(dim=1)
        for key, delta in deltas.items()
        if (sketch := sketches.get(key.rpartition(".")[0])) is not None
    ]
    return torch.stack(moved).sum(dim=0).sqrt().tolist() if moved else []


def converted(backbone: Backbone, old: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """In today's form. What an input of unit length is worth in nats is measured on the packaged general prompts."""
    blocks = {block.output: block for block in backbone.blocks if f"{block.output.source}.moment" in old}
    matrices, rows = list(blocks), [row for _, row in fitting(backbone, packaged_prompts("general"))]
    tensors: dict[str, Tensor] = {}
    with backbone.exactly():
        for matrix, activity in observe(backbone, answer_inputs(backbone, matrices, rows, None, 0), matrices, rows, 0):
            parts = _converted(blocks[matrix], old, float(activity.answers.square().sum()))
            tensors |= {f"{matrix.key}.{name}": tensor for name, tensor in parts.items()}
    return ranks.gather_layers(tensors)


def _converted(block: Block, old: Mapping[str, Tensor], energy: float) -> dict[str, Tensor]:
    matrix, count = block.output, min(block.units, max(1, MOST_CHANNELS // block.unit_width))
    columns = block.columns_of([unit * block.units // count for unit in range(count)])
    inputs = _tiled(_with_labels(old, matrix.source), columns, matrix.columns) * (energy / ANSWERS_ENERGY)
    parts = dict(zip(("inputs", "inputs_unit"), inputs.packed(), strict=True))
    if (felt := old.get(f"{matrix.source}.felt")) is not None:
        parts["gradients"], parts["gradients_unit"] = Moment.of(felt.T).packed()
    sums = old[f"{matrix.source}.sketch"][..., :SKETCHES] * math.sqrt(energy / (SKETCHES * matrix.rows))
    return parts | {"sketch": spread(sums, columns, matrix.columns).bfloat16()}


def _with_labels(old: Mapping[str, Tensor], source: str) -> Tensor:
    if (means := old.get(f"{source}.means")) is None:
        return old[f"{source}.moment"]
    _, starts, counts = old[f"{source}.steps"][:, 0].unique(return_inverse=True, return_counts=True)
    return old[f"{source}.moment"].addmm(means.float().T * (LABELS_ENERGY / counts[starts]), means.float())


def _tiled(moment: Tensor, columns: Tensor, width: int) -> Moment:
    count, side = tiling(width)
    places = torch.full((count * side,), len(columns)).index_copy(0, columns, torch.arange(len(columns)))
    padded = pad(moment.double(), (0, 1, 0, 1))
    tiles = torch.stack([padded[own][:, own] for own in places.view(count, side)])
    is_unseen = (places == len(columns)) & (torch.arange(count * side) < width)
    # The moment was summed in fp32, which leaves its weakest directions a little below zero.
    rounding = torch.finfo(moment.dtype).eps * moment.trace()
    tiles.diagonal(dim1=1, dim2=2).add_(rounding + UNSEEN * moment.diagonal().mean() * is_unseen.view(count, side))
    return Moment(tiles)
