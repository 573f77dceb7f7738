"""Checks that an adapter's paths mean what it says they mean. Each raises an error that names the field to fix."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.blocks import Block, Feed
from parsp_mm.model.layout import AdapterError
from parsp_mm.model.tracing import Trace, modules_to_trace, unit_writes
from parsp_mm.protection.deltas import Delta, merged

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
CPU = torch.device("cpu")

PATHS = {"ffn": "`mlp_in` or `mlp_out`", "attention": "`attn_in` or `attn_out`"}
ROWS = {
    "ffn": "`mlp_in` or `interleaved_mlp`",
    "attention": "`attn_in`, `qkv_order`, `interleaved_qkv`, `heads` or `kv_heads`",
}
RESIDUAL = {
    "ffn": "`mlp_norm`, `mlp_post_norm`, `mlp_scale_gate`, `routed_experts` or `residual_multiplier`",
    "attention": "`mlp_norm`, `attn_post_norm` or `residual_multiplier`",
}


def agree(backbone: Backbone, found: Tensor, expected: Tensor, rounded: Tensor | None = None) -> bool:
    """`rounded` is a larger sum that the values were taken out of, and whose rounding they carry."""
    if found.shape != expected.shape:
        return False
    allowed = TOLERANCE[backbone.dtype] * expected.norm()
    if rounded is not None:
        allowed += 4 * torch.finfo(backbone.dtype).eps * rounded.norm()
    return bool((found - expected).norm() <= allowed)


def answer_logits(backbone: Backbone, rows: Sequence[Encoded], *, plain: bool = False) -> Tensor:
    with torch.no_grad(), backbone.batch(rows, plain=plain) as batch:
        return backbone.logits(batch.inputs, batch.answer_positions)


def _observe(backbone: Backbone, row: Encoded, inputs: Iterable[nn.Module], outputs: Iterable[nn.Module] = ()) -> Trace:
    # The plain path: whether the shortcuts hold is only known later.
    with backbone.batch([row], plain=True) as batch:
        found = Trace(len(row.targets))
        found.record(backbone, batch, batch.answer_positions, inputs, outputs)
    return found


def lens_gives_logits(backbone: Backbone, rows: Sequence[Encoded]) -> None:
    last = backbone.layouts[-1].layer
    found = _observe(backbone, rows[0], [], [last])
    if last not in found.outputs:
        raise AdapterError("`decoder` or `layers`", "the layers that they name never run", backbone.model)
    residual = found.outputs[last].to(backbone.device)
    expected = answer_logits(backbone, rows[:1], plain=True)
    try:
        fits = agree(backbone, backbone.lens().logits(residual), expected)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        fits = False
    if not fits:
        raise AdapterError(
            "`final_norm`, `head`, `logit_cap` or `logit_scale`",
            "norm and head on the last layer's output do not give the model's logits",
            backbone.decoder_module,
        )


def units_add_up(backbone: Backbone, rows: Sequence[Encoded]) -> None:
    modules = [matrix.module for block in backbone.blocks for matrix in block.matrices]
    found = _observe(backbone, rows[0], modules, [block.output.module for block in backbone.blocks])
    for block in backbone.blocks:
        layout, output = backbone.layouts[block.layer], block.output
        if any(matrix.module not in found.inputs for matrix in block.matrices):
            raise layout.error(PATHS[block.kind], "a module that they name never runs")
        read = [found.inputs[feed.matrix.module] for feed in block.feeds]
        if not all(torch.equal(read[0], other) for other in read[1:]):
            raise layout.error(PATHS[block.kind], "the input matrices do not read the same input")
        weight = output.weight.values.float()
        total = (found.inputs[output.module].to(weight.device) @ weight.T).cpu()
        if not agree(backbone, total + _bias(output.module), found.outputs[output.module]):
            raise layout.error(PATHS[block.kind], "the units do not add up to the projection's output")


def blocks_reach_residual(backbone: Backbone, rows: Sequence[Encoded]) -> None:
    inputs, outputs = modules_to_trace(backbone.blocks)
    for layout in backbone.layouts:
        inputs += filter(None, [layout.layer, layout.module("mlp_norm"), layout.module("after_blocks")])
        outputs += filter(None, [layout.layer, layout.routed_experts])
    outputs += [module for block in backbone.blocks for module in (block.output.module, block.post_norm) if module]
    found = _observe(backbone, rows[0], inputs, outputs)
    for layout in backbone.layouts:
        added = {}
        for block in layout.blocks:
            try:
                added[block.kind] = _block_addition(backbone, block, found)
            except (RuntimeError, KeyError, TypeError):
                raise layout.error(RESIDUAL[block.kind], f"they do not fit the {block.kind} block's output") from None
        start, end = found.inputs[layout.layer], found.outputs[layout.layer]
        if following := layout.module("after_blocks"):
            end = found.inputs[following]
        elif scale := layout.field("layer_scale"):
            end = end / layout.layer.get_buffer(scale).to(end)
        middle = found.inputs.get(layout.module("mlp_norm") or layout.layer)
        if layout.routed_experts is not None:
            routed = found.outputs[layout.routed_experts] * layout.field("residual_multiplier")
            added["ffn"] = added.get("ffn", 0 * end) + routed
        spans = {"attention": (start, middle), "ffn": (middle, end)}
        if layout.field("mlp_norm") is None:
            added = {"ffn": sum(added.values(), 0 * end)}
        for kind, addition in added.items():
            before, after = spans[kind]
            if before is None or after is None or not _adds(backbone, before, addition, after):
                raise layout.error(RESIDUAL[kind], f"the {kind} block does not reach the residual stream as declared")
    last = backbone.layouts[-1]
    is_declared_parallel = last.field("mlp_norm") is None and len(last.blocks) == 2
    if is_declared_parallel and not _runs_in_parallel(backbone, rows[0], *last.blocks):
        raise last.error("`mlp_norm`", "the FFN reads the attention's output, so the residual is not parallel")


def _runs_in_parallel(backbone: Backbone, row: Encoded, attention: Block, ffn: Block) -> bool:
    """The sum is the same either way, but only a parallel FFN is deaf to the attention."""
    reader = ffn.matrices[0].module
    usual = _observe(backbone, row, [reader]).inputs[reader]
    silence = Delta(values=-attention.output.weight.values.to(CPU, torch.float32))
    with merged(backbone.weights, {attention.output.key: silence}, keep=False):
        return agree(backbone, _observe(backbone, row, [reader]).inputs[reader], usual)


def _adds(backbone: Backbone, before: Tensor, addition: Tensor, after: Tensor) -> bool:
    return before.shape == after.shape and agree(backbone, after - before, addition, after)


def _block_addition(backbone: Backbone, block: Block, found: Trace) -> Tensor:
    """Its units' writes, which is what attribution scores, plus what biases add."""
    writes = unit_writes(block, found, block.output.weight.parameter.device)
    output = block.output.module
    units = (writes.activations @ writes.directions).cpu()
    if block.post_norm is None:
        gate = 1 if block.gate is None else found.outputs[block.gate].sigmoid()
        return units + _bias(output) * gate * block.multiplier
    if not agree(backbone, found.inputs[block.post_norm], found.outputs[output]):
        raise RuntimeError("the norm does not read the block's output")
    has_bias = any(getattr(module, "bias", None) is not None for module in (output, block.post_norm))
    return found.outputs[block.post_norm] * block.multiplier if has_bias else units


def slices_are_own(backbone: Backbone, rows: Sequence[Encoded]) -> None:
    # Blocks of one shape share one description, so one of them proves it.
    for block in {(block.kind, block.size): block for block in backbone.blocks}.values():
        module = block.output.module
        usual = _observe(backbone, rows[0], [module], [module])
        activity = usual.inputs[module].unflatten(1, (block.units, -1)).abs().sum(dim=(0, 2))
        # Active units, since a silent one shows nothing; from both halves, since a wrong offset can be right for one.
        for half in torch.arange(block.units).chunk(2):
            unit = int(half[activity[half].argmax()])
            for feed in block.feeds:
                _rows_move_only_their_units(backbone, rows[0], block, feed, unit, usual)
            _zeroing_removes_unit(backbone, rows[0], block, unit, usual)


def _rows_move_only_their_units(
    backbone: Backbone, row: Encoded, block: Block, feed: Feed, unit: int, usual: Trace
) -> None:
    module, group = block.output.module, unit // block.group_size(feed)
    own = feed.rows[group]
    noise = torch.randn(len(own), feed.matrix.columns, generator=torch.Generator().manual_seed(0))
    nudge = Delta(values=noise * float(feed.matrix.weight.values.float().std()), rows=own)
    with merged(backbone.weights, {feed.matrix.key: nudge}, keep=False):
        moved = _observe(backbone, row, [module]).inputs[module] - usual.inputs[module]
    by_group = moved.unflatten(1, (len(feed.rows), -1)).abs().amax(dim=(0, 2))
    own_move = float(by_group[group])
    by_group[group] = 0
    if not float(by_group.max()) < own_move * 1e-3:
        problem = f"the rows declared for {block.kind} unit {unit} belong to other units, or to none"
        raise backbone.layouts[block.layer].error(ROWS[block.kind], problem)


def _zeroing_removes_unit(backbone: Backbone, row: Encoded, block: Block, unit: int, usual: Trace) -> None:
    module, columns = block.output.module, block.columns_of([unit])
    zeroing = {}
    for part in block.slices([unit]):
        values = part.matrix.weight.values.cpu().index_select(part.axis, part.index).float()
        zeroing[part.matrix.key] = Delta.on_slice(part, -values)
    own = usual.inputs[module][:, columns] @ block.output.weight.values[:, columns].T.to(CPU, torch.float32)
    with merged(backbone.weights, zeroing, keep=False):
        without = _observe(backbone, row, [], [module]).outputs[module]
    if not _adds(backbone, without, own, usual.outputs[module]):
        problem = f"zeroing the slices of {block.kind} unit {unit} does not remove just that unit"
        raise backbone.layouts[block.layer].error(ROWS[block.kind], problem)


def _bias(module: nn.Module) -> Tensor | float:
    bias: Tensor | None = getattr(module, "bias", None)
    return 0.0 if bias is None else bias.detach().to(CPU, torch.float32)
