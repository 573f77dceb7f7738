"""`--dry-run`: how much memory a config needs, from the model's shape and the rows' lengths alone."""

import random
from collections.abc import Sequence

from parsp_mm.methods.method import make_method
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.loading import choose_device, choose_dtype
from parsp_mm.model.losses import LOGITS_AT_ONCE
from parsp_mm.model.packing import TokenTree
from parsp_mm.protection.moments import ENERGY, Moments, units_of, upper_blocks
from parsp_mm.protection.sources import POSITIONS_PER_FOLD
from parsp_mm.section import Cell
from parsp_mm.studies.config import Config
from parsp_mm.training.frozen_layers import MOST_BYTES
from parsp_mm.training.workspace import Workspace

COLUMNS = ("run", "weights", "training", "passes", "subspaces", "on the device", "on the host", "in all (GiB)")
LIBRARIES = 0.6 * 2**30
FLOAT = 4
# Four bits, and a scale for every 64 entries.
NF4_BYTES = 0.5 + FLOAT / 64
# A trained weight, its gradient, Adam's two moments, and a projected or an earlier copy.
COPIES = 5
# What a layer keeps for its backward pass, in multiples of the width of the residual stream and of a block's units.
SAVED = {"ffn": (3, 4), "attention": (3, 5)}
SAMPLED_BATCHES = 20


def estimate_memory(config: Config, skeleton: Backbone, workspace: Workspace) -> list[Cell]:
    """The figures of `COLUMNS`, for one process. Training and the passes without gradients never overlap."""
    method, training = make_method(config.method).settled(skeleton), config.training
    size = choose_dtype(config.dtype, choose_device(config.device)).itemsize
    tasks = [workspace.encode(skeleton, task, "train") for task in config.tasks]
    others = [
        workspace.encode(skeleton, task, split)
        for task in (*config.anchors, *config.tasks)
        for split in ("train", "test")
    ]
    hidden, classes = skeleton.head_module.in_features, skeleton.head_module.out_features
    layers = len(skeleton.layouts) or 1
    saved = sum(SAVED[b.kind][0] * hidden + SAVED[b.kind][1] * b.output.columns for b in skeleton.blocks)
    trained_layers = layers - method.frozen_layers(skeleton)
    kept = trained_layers * (hidden if training["gradient_checkpointing"] else saved / layers) + saved / layers
    cached = 0 if skeleton.task_heads else 2 * layers * hidden * skeleton.kv_heads / skeleton.heads

    def needs(rows: Sequence[Encoded], per_position: float) -> float:
        logits = 3 * FLOAT * min(LOGITS_AT_ONCE, classes * sum(len(row.targets) for row in rows))
        return float(_positions(skeleton, rows) * per_position * size + logits)

    generator = random.Random(0)
    batches = [generator.sample(rows, min(len(rows), training["batch_size"])) for rows in tasks * SAMPLED_BATCHES]
    trained = method.trained_weights(skeleton) * COPIES * FLOAT + max(needs(rows, kept) for rows in batches)
    longest = [[rows[at] for at in group] for rows in others for group in skeleton.passes(rows)]
    passes = max(needs(rows, saved / layers + cached) for rows in longest)
    subspaces = 0.0
    if isinstance(memory := method.new_memory(), Moments):
        channels = [len(block.columns_of(units_of(block))) for block in upper_blocks(skeleton, memory.layer_share)]
        most = max(sum(row.length for row in rows) for rows in tasks)
        traced = min(most, len(ENERGY) * (memory.positions or most)) * (sum(channels) + len(channels) * hidden) * FLOAT
        subspaces = 2 * memory.stored_bytes(channels) + traced + min(MOST_BYTES, most * hidden * size)
    elif memory:
        widths = {matrix.source: matrix.columns for matrix in skeleton.matrices}.values()
        traced = min(memory.positions or POSITIONS_PER_FOLD, POSITIONS_PER_FOLD) * sum(widths) * FLOAT
        subspaces = 2 * memory.stored_bytes(widths) + traced
    # Building a model without weights unties them.
    skeleton.model.tie_weights()
    weights: float = sum(weight.numel() for weight in skeleton.model.parameters()) * size
    if config.quantization:
        packed = sum(matrix.rows * matrix.columns for matrix in skeleton.matrices)
        weights -= packed * (size - NF4_BYTES)
    device, host = weights + max(trained, passes), LIBRARIES + subspaces
    return [round(amount / 2**30, 2) for amount in (weights, trained, passes, subspaces, device, host, device + host)]


def _positions(backbone: Backbone, rows: Sequence[Encoded]) -> int:
    if not backbone.shares_prefixes:
        return len(rows) * max(row.length for row in rows)
    return int(TokenTree(choose_device("cpu")).grow([row.inputs for row in rows])[0]["input_ids"].numel())
