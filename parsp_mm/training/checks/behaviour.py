"""Checks that a model behaves under batching, training, merging and saving as the core needs it to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.nn.functional import cross_entropy

from parsp_mm.console import console
from parsp_mm.errors import first_line
from parsp_mm.methods.method import Lesson, make_method
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.decoding import answer
from parsp_mm.model.kept_prompts import KeptPrompts
from parsp_mm.model.layout import AdapterError
from parsp_mm.model.loading import bind, load_weights
from parsp_mm.model.losses import summed_loss, target_losses
from parsp_mm.model.media_backbone import MediaBackbone
from parsp_mm.model.prompt_passes import keep_prompts
from parsp_mm.protection.deltas import merged, reverting
from parsp_mm.protection.layers import NullSpaceLayer
from parsp_mm.protection.promises import LEAK_LIMIT, merge_and_measure
from parsp_mm.protection.region import region_slices
from parsp_mm.protection.subspaces import Subspaces
from parsp_mm.protection.updates import ConstrainedUpdate, Update, attached
from parsp_mm.training.checks.layout import agree, answer_logits

ANSWER_TOKENS = 4
RANK = 16
STEP_SHARE = 0.1


def can_share_prefixes(backbone: Backbone, rows: Sequence[Encoded]) -> bool:
    """Not if anything but attention mixes positions, or if attention does not go through transformers' interface."""
    expected = answer_logits(backbone, rows, plain=True)
    try:
        with console.capture():
            ways = None, keep_prompts(backbone, rows)
        return all(agree(backbone, _logits_beside(backbone, rows, kept), expected) for kept in ways)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError, KeyError, IndexError, AttributeError):
        return False


def _logits_beside(backbone: Backbone, rows: Sequence[Encoded], kept: KeptPrompts | None) -> torch.Tensor:
    with backbone.keeping(kept):
        return answer_logits(backbone, rows)


def cached_equals_own(backbone: Backbone, _: Sequence[Encoded]) -> None:
    assert isinstance(backbone, MediaBackbone)
    if not backbone.frozen_encoders:
        raise AdapterError("`frozen_encoders`", "it must name what turns a file into features", backbone.model)
    for example in {example.files[0][0]: example for example in reversed(backbone.media_probes())}.values():
        inputs, row = backbone.own_inputs(example), backbone.encode(example)
        with torch.no_grad():
            expected = backbone.model(**inputs, use_cache=False).logits[0, -1].float()
        problem = "the decoder gets more from a file than is cached and put back"
        try:
            if agree(backbone, answer_logits(backbone, [row], plain=True)[0], expected):
                continue
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, KeyError, IndexError, AttributeError) as error:
            problem = f"the decoder refuses what they give: {first_line(error)}"
        raise AdapterError("`features_from` or `decoder_arguments`", problem, backbone.model)


def batched_equals_single(backbone: Backbone, rows: Sequence[Encoded]) -> None:
    same = agree(
        backbone, answer_logits(backbone, rows), torch.cat([answer_logits(backbone, [row], plain=True) for row in rows])
    )
    # In bf16 a near tie can fall either way.
    if same and backbone.dtype == torch.float32:
        same = answer(backbone, rows, ANSWER_TOKENS) == [answer(backbone, [row], ANSWER_TOKENS)[0] for row in rows]
    if not same:
        raise AdapterError("`shares_prefixes`", "a row's result depends on its batch", backbone.model)


@contextmanager
def _after_one_step(backbone: Backbone, rows: Sequence[Encoded]) -> Iterator[Update]:
    shapes = {(block.kind, block.size): block for block in backbone.blocks}
    region = {block.key: list(range((block.units + 1) // 2)) for block in shapes.values()}
    slices = region_slices(backbone, region)
    memory = Subspaces(form="bounded", keep=RANK, rows=1, positions=RANK).remember(backbone, rows[:1], seed=0)
    bases = [memory.basis(part.matrix.source, part.index if part.axis else None, RANK, 0.5) for part in slices]
    update = ConstrainedUpdate(
        [NullSpaceLayer(part, basis.directions) for part, basis in zip(slices, bases, strict=True)]
    )
    update.region = region
    with attached(backbone, update, seed=0) as parameters:
        optimiser = torch.optim.AdamW(parameters, lr=1e-3, weight_decay=0.1)
        with torch.enable_grad(), backbone.batch(rows[1:]) as batch:
            logits = backbone.logits(batch.inputs, batch.answer_positions)
            cross_entropy(logits, batch.targets.to(logits.device)).backward()
        if any(parameter.grad is None for parameter in parameters):
            raise backbone.layouts[-1].error("`mlp_in` or `attn_in`", "a slice gets no gradient")
        optimiser.step()
        yield update


def step_keeps_promises(backbone: Backbone, rows: Sequence[Encoded]) -> None:
    """On a slice of every kind of matrix, and then by the default method."""
    with _after_one_step(backbone, rows) as update:
        deltas = update.deltas()
    with reverting(backbone.weights, deltas, keep=False):
        measured = merge_and_measure(backbone, deltas, update.region)
    if measured.entries_outside or not measured.moved or not measured.worst_leak <= LEAK_LIMIT:
        problem = (
            f"a step changed {measured.entries_outside} weights outside its region and leaked {measured.worst_leak:.2g}"
        )
        raise backbone.layouts[-1].error("`mlp_in`, `mlp_out`, `attn_in` or `attn_out`", problem)
    _default_method_learns(backbone, rows)


def _default_method_learns(backbone: Backbone, rows: Sequence[Encoded]) -> None:
    """One small step, with the first row remembered, as a run at the defaults would take it."""
    method = make_method({}).settled(backbone)
    memory, rate = method.new_memory(), STEP_SHARE * method.learning_rate(backbone)
    with backbone.exactly(), console.capture():
        memory = memory and memory.remember(backbone, rows[:1], 0)
        update = method.begin(Lesson(adapter=backbone, rows=rows[1:], seed=0, memory=memory))
        with attached(backbone, update, seed=0) as parameters:
            optimiser = update.optimiser(parameters, rate) or torch.optim.AdamW(parameters, lr=rate)
            with torch.enable_grad(), backbone.mixing_types(), backbone.batch(rows[1:]) as batch:
                target_losses(backbone, batch).sum().backward()
            optimiser.step()
            deltas = update.deltas()
    before = summed_loss(backbone, rows[1:])
    with reverting(backbone.weights, deltas, keep=False):
        measured = merge_and_measure(backbone, deltas, update.region)
        after = summed_loss(backbone, rows[1:])
    # In bf16, rounding moves the loss as much as one step does.
    if measured.entries_outside or not (after < before if backbone.dtype == torch.float32 else measured.delta):
        problem = (
            f"a step of the default method took the loss from {before:.4g} to {after:.4g}, "
            f"and changed {measured.entries_outside} weights outside its region"
        )
        raise backbone.layouts[-1].error("`mlp_in`, `mlp_out`, `attn_in` or `attn_out`", problem)


def merged_equals_unmerged(backbone: Backbone, rows: Sequence[Encoded]) -> None:
    before = answer_logits(backbone, rows)
    with _after_one_step(backbone, rows) as update:
        deltas, unmerged = update.deltas(), answer_logits(backbone, rows)
    with merged(backbone.weights, deltas, keep=False):
        after = answer_logits(backbone, rows)
    # Against the step's effect in fp32, so that an update that is simply lost cannot pass.
    origin = before if backbone.dtype == torch.float32 else 0
    if not agree(backbone, after - origin, unmerged - origin, 10 * after if backbone.dtype == torch.float32 else None):
        problem = "merging an update changes the logits: a module is not linear, or its weight is used elsewhere too"
        raise backbone.layouts[-1].error("`mlp_in`, `mlp_out`, `attn_in` or `attn_out`", problem)


def saved_model_reloads(backbone: Backbone, rows: Sequence[Encoded]) -> None:
    with _after_one_step(backbone, rows) as update:
        deltas = update.deltas()
    with TemporaryDirectory() as folder, merged(backbone.weights, deltas, keep=False):
        expected = answer_logits(backbone, rows, plain=True)
        backbone.save(Path(folder))
        model = load_weights(folder, backbone, backbone.dtype_name, str(backbone.device))
        if not agree(
            backbone, answer_logits(bind(type(backbone.adapter), model, backbone.processor), rows, plain=True), expected
        ):
            raise AdapterError("`auto_class`", "the saved model gives other logits when it is loaded", backbone.model)
