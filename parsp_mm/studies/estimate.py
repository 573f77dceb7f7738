"""`--dry-run`: how much memory a config needs, from the model's shape and the rows' lengths alone."""

import random
from collections.abc import Sequence

from parsp_mm.methods.method import make_method
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import ROWS_PER_PASS, Encoded
from parsp_mm.model.loading import choose_device, choose_dtype
from parsp_mm.model.losses import LOGITS_AT_ONCE
from parsp_mm.model.own_text import ANSWER_TOKENS, REQUEST_TOKENS
from parsp_mm.model.packing import TokenTree
from parsp_mm.model.prompt_passes import kept_bytes, most_bytes
from parsp_mm.protection import drift
from parsp_mm.protection.objectives import Objective
from parsp_mm.protection.observing import POSITIONS_PER_PASS
from parsp_mm.section import Cell
from parsp_mm.studies.config import Config
from parsp_mm.training.loop import BATCH_SIZE
from parsp_mm.training.workspace import Workspace

COLUMNS = ("run", "weights", "training", "passes", "subspaces", "on the device", "on the host", "in all (GiB)")
LIBRARIES = 0.85 * 2**30
# Tensors that are freed among others that live on leave holes in the host's heap. Measured with glibc.
HEAP_SLACK = 1.45
FLOAT = 4
# Four bits, and a scale for every 64 entries.
NF4_BYTES = 0.5 + FLOAT / 64
# A trained weight, its gradient, Adam's two moments, and a projected or an earlier copy.
COPIES = 5
# What a frozen block keeps for its backward pass beside its input, in multiples of its units' width.
SAVED = {"ffn": 3, "attention": 4}
SAMPLED_BATCHES = 20
ANCHOR_TOKENS = REQUEST_TOKENS + ANSWER_TOKENS


def estimate_memory(config: Config, skeleton: Backbone, workspace: Workspace) -> list[Cell]:
    """The figures of `COLUMNS`, for one process in the first run on a base model, when nothing is cached."""
    method, device = make_method(config.method).settled(skeleton), choose_device(config.device)
    size, memory = choose_dtype(config.dtype, device).itemsize, method.new_memory()
    tasks = [workspace.encode(skeleton, task, "train") for task in config.tasks]
    others = [
        workspace.encode(skeleton, task, split)
        for task in (*config.anchors, *config.tasks)
        for split in ("train", "test")
    ]
    hidden, layers = skeleton.head_module.in_features, len(skeleton.layouts) or 1
    # A matrix that trains keeps its input too.
    saved = sum(2 * hidden + (SAVED[b.kind] + 1) * b.output.columns for b in skeleton.blocks) / layers
    kept = layers * hidden + saved if config.training["gradient_checkpointing"] else layers * saved
    cached = 0 if skeleton.task_heads else 2 * layers * hidden * skeleton.kv_heads / skeleton.heads

    def needs(positions: int, targets: int, per_position: float) -> float:
        logits = 3 * FLOAT * min(LOGITS_AT_ONCE, skeleton.head_module.out_features * targets)
        return float(positions * per_position * size + logits)

    generator, batch_size = random.Random(0), config.training["batch_size"] or BATCH_SIZE
    batches = [generator.sample(rows, min(len(rows), batch_size)) for rows in tasks * SAMPLED_BATCHES]
    copies = method.trained_weights(skeleton) * COPIES * FLOAT
    activations = max(needs(*_sizes(skeleton, rows), kept) for rows in batches)
    prompts = 0
    if method.schedule(Objective(skeleton)).targets_per_step:
        # Its own backward passes are never checkpointed, and it trains on answers beside their prompts' keys.
        prompts = max(size for rows in tasks for size in (0, kept_bytes(skeleton, rows)) if size <= most_bytes(device))
        probes = 2 * sum(block.output.rows for block in skeleton.blocks)
        activations = max(activations, needs(POSITIONS_PER_PASS, POSITIONS_PER_PASS, layers * saved + probes))
    sizes = [_sizes(skeleton, [rows[at] for at in group]) for rows in others for group in skeleton.passes(rows)]
    if not skeleton.task_heads:
        sizes.append((drift.ROWS_PER_PASS * drift.ANSWER_TOKENS,) * 2)
    writes_anchor = method.writes_own_anchor and method.protects_anchors
    if writes_anchor:
        sizes.append((ROWS_PER_PASS * ANCHOR_TOKENS, 1))
    stored, traced = (memory.stored_bytes(skeleton), memory.traced_bytes(skeleton)) if memory else (0, 0)
    # The new memory is built beside the old one.
    passes, subspaces = max(needs(*one, saved + cached) for one in sizes), 2 * stored + traced
    weights = _weights(skeleton, size, is_quantised=bool(config.quantization))
    # What rounding would lose is kept in fp32, with a copy to compute with.
    changed = method.changed_weights(skeleton) if size < FLOAT or config.quantization else 0
    weights += changed * size
    # The checks at the start read through the head in fp32.
    head = FLOAT * skeleton.head_module.weight.numel() * (size < FLOAT)
    on_device = weights + max(copies + prompts + activations, passes, head)
    on_host = LIBRARIES + HEAP_SLACK * subspaces + changed * FLOAT
    total = on_device + on_host
    if device.type == "cpu":
        # Training never overlaps with remembering.
        training = copies + stored + prompts + HEAP_SLACK * activations
        total = LIBRARIES + weights + changed * FLOAT + max(training, HEAP_SLACK * (passes + subspaces), head)
    amounts = (weights, copies + prompts + activations, passes, subspaces, on_device, on_host, total)
    return [round(amount / 2**30, 2) for amount in amounts]


def _weights(skeleton: Backbone, size: int, *, is_quantised: bool) -> float:
    # Building a model without weights unties them.
    skeleton.model.tie_weights()
    packed = sum(matrix.rows * matrix.columns for matrix in skeleton.matrices) * is_quantised
    return float(sum(weight.numel() for weight in skeleton.model.parameters()) * size - packed * (size - NF4_BYTES))


def _sizes(backbone: Backbone, rows: Sequence[Encoded]) -> tuple[int, int]:
    """The positions that a batch of these rows computes, and its targets."""
    targets = sum(len(row.targets) for row in rows)
    if not backbone.shares_prefixes:
        return len(rows) * max(row.length for row in rows), targets
    inputs, _ = TokenTree(choose_device("cpu")).grow([row.inputs for row in rows])
    return int(inputs["input_ids"].numel()), targets
