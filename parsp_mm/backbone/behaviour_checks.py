"""Checks that a model behaves under batching, training, merging and saving as the core needs it to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.nn.functional import cross_entropy

from parsp_mm.backbone.adapter import Adapter
from parsp_mm.backbone.batches import Encoded
from parsp_mm.backbone.layout import AdapterError
from parsp_mm.backbone.layout_checks import agree, answer_logits
from parsp_mm.backbone.loading import load_weights
from parsp_mm.backbone.media_adapter import MediaAdapter
from parsp_mm.protection.deltas import merged, reverting
from parsp_mm.protection.promises import LEAK_LIMIT, merge_and_measure
from parsp_mm.protection.region import region_slices
from parsp_mm.protection.subspaces import Subspaces
from parsp_mm.protection.updates import ConstrainedUpdate, Update, attached

ANSWER_TOKENS = 4
RANK = 16


def can_share_prefixes(adapter: Adapter, rows: Sequence[Encoded]) -> bool:
    """Not if anything but attention mixes positions, or if attention does not go through transformers' interface."""
    expected = answer_logits(adapter, rows, plain=True)
    try:
        return agree(adapter, answer_logits(adapter, rows), expected)
    except (RuntimeError, TypeError, ValueError, KeyError, IndexError, AttributeError):
        return False


def cached_equals_own(adapter: Adapter, _: Sequence[Encoded]) -> None:
    assert isinstance(adapter, MediaAdapter)
    if not adapter.frozen_encoders:
        raise AdapterError("`frozen_encoders`", "it must name what turns a file into features", adapter.model)
    example = adapter.media_probes()[0]
    inputs = adapter.own_inputs(example)
    with torch.no_grad():
        expected = adapter.model(**inputs, use_cache=False).logits[0, -1].float()
    if not agree(adapter, answer_logits(adapter, [adapter.encode(example)], plain=True)[0], expected):
        problem = f"the decoder gets more from an {adapter.medium} than is cached and put back"
        raise AdapterError("`features_from` or `decoder_arguments`", problem, adapter.model)


def batched_equals_single(adapter: Adapter, rows: Sequence[Encoded]) -> None:
    same = agree(
        adapter, answer_logits(adapter, rows), torch.cat([answer_logits(adapter, [row], plain=True) for row in rows])
    )
    # In bf16 a near tie can fall either way.
    if same and adapter.dtype == torch.float32:
        same = adapter.answer(rows, ANSWER_TOKENS) == [adapter.answer([row], ANSWER_TOKENS)[0] for row in rows]
    if not same:
        raise AdapterError("`shares_prefixes` or `batch`", "a row's result depends on its batch", adapter.model)


@contextmanager
def _after_one_step(adapter: Adapter, rows: Sequence[Encoded]) -> Iterator[Update]:
    shapes = {(block.kind, block.size): block for block in adapter.blocks}
    region = {block.key: list(range((block.units + 1) // 2)) for block in shapes.values()}
    slices = region_slices(adapter, region)
    memory = Subspaces(form="bounded", keep=RANK, rows=1, positions=RANK).remember(adapter, rows[:1], seed=0)
    bases = {
        part.matrix.key: memory.basis(part.matrix.source, part.index if part.axis else None, RANK, 0.5).directions
        for part in slices
    }
    update = ConstrainedUpdate(slices, bases)
    update.region = region
    with attached(adapter, update, seed=0) as parameters:
        optimiser = torch.optim.AdamW(parameters, lr=1e-3, weight_decay=0.1)
        with torch.enable_grad(), adapter.batch(rows[1:]) as batch:
            logits = adapter.logits(batch.inputs, batch.answer_positions)
            cross_entropy(logits, batch.targets.to(logits.device)).backward()
        if any(parameter.grad is None for parameter in parameters):
            raise adapter.layouts[-1].error("`mlp_in` or `attn_in`", "a slice gets no gradient")
        optimiser.step()
        yield update


def step_keeps_promises(adapter: Adapter, rows: Sequence[Encoded]) -> None:
    with _after_one_step(adapter, rows) as update:
        deltas = update.deltas()
    with reverting(adapter.weights, deltas, keep=False):
        measured = merge_and_measure(adapter, deltas, update.region)
    if measured.entries_outside or not measured.moved or not measured.worst_leak <= LEAK_LIMIT:
        problem = (
            f"a step changed {measured.entries_outside} weights outside its region and leaked {measured.worst_leak:.2g}"
        )
        raise adapter.layouts[-1].error("`mlp_in`, `mlp_out`, `attn_in` or `attn_out`", problem)


def merged_equals_unmerged(adapter: Adapter, rows: Sequence[Encoded]) -> None:
    before = answer_logits(adapter, rows)
    with _after_one_step(adapter, rows) as update:
        deltas, unmerged = update.deltas(), answer_logits(adapter, rows)
    with merged(adapter.weights, deltas, keep=False):
        after = answer_logits(adapter, rows)
    # Against the step's effect in fp32, so that an update that is simply lost cannot pass.
    origin = before if adapter.dtype == torch.float32 else 0
    if not agree(adapter, after - origin, unmerged - origin, 10 * after if adapter.dtype == torch.float32 else None):
        problem = "merging an update changes the logits: a module is not linear, or its weight is used elsewhere too"
        raise adapter.layouts[-1].error("`mlp_in`, `mlp_out`, `attn_in` or `attn_out`", problem)


def saved_model_reloads(adapter: Adapter, rows: Sequence[Encoded]) -> None:
    with _after_one_step(adapter, rows) as update:
        deltas = update.deltas()
    with TemporaryDirectory() as folder, merged(adapter.weights, deltas, keep=False):
        expected = answer_logits(adapter, rows, plain=True)
        adapter.save(Path(folder))
        model = load_weights(folder, adapter.auto_class, adapter.dtype_name, str(adapter.device))
        if not agree(adapter, answer_logits(type(adapter)(model, adapter.processor), rows, plain=True), expected):
            raise AdapterError("`auto_class`", "the saved model gives other logits when it is loaded", adapter.model)
