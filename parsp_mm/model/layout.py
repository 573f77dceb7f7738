"""Turn an adapter's paths into blocks, or say which path is wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from parsp_mm.errors import ModelError, require
from parsp_mm.model.blocks import Block, Feed, Matrix
from parsp_mm.model.experts import SideBySide, WideOutput, can_be_opened
from parsp_mm.model.quantised import Quantised, is_packed
from parsp_mm.model.sharded import Sharded, is_shard
from parsp_mm.model.weights import Remainder, Weight


class AdapterError(ModelError):
    """An adapter does not fit its model."""

    def __init__(self, fields: str, problem: str, place: nn.Module) -> None:
        super().__init__(f"Fix the adapter's {fields}: {problem}. Modules there: {list_modules(place)}")


def list_modules(place: nn.Module) -> str:
    """Paths two levels down, without the members of a list."""
    found = []
    for name, child in place.named_children():
        below = [] if isinstance(child, nn.ModuleList) else [f"{name}.{inner}" for inner, _ in child.named_children()]
        found += below or [name]
    return ", ".join(found) or "none"


def find_module(place: nn.Module, path: str, field: str, where: str) -> nn.Module:
    try:
        return place.get_submodule(path)
    except AttributeError:
        raise AdapterError(f"`{field}`", f"{where} has no module '{path}'", place) from None


def linear_weight(module: nn.Module) -> Weight | None:
    if isinstance(module, nn.Linear) and is_packed(module.weight):
        return Quantised(module.weight, remainder=Remainder())  # type: ignore[arg-type]
    if isinstance(module, nn.Linear | Conv1D) and isinstance(module.weight, nn.Parameter):
        return (Sharded if is_shard(module.weight) else Weight)(module.weight, transposed=isinstance(module, Conv1D))
    return None


class LayerLayout:
    """One layer as its adapter describes it."""

    def __init__(self, declared: Callable[[str], Any], index: int, layer: nn.Module) -> None:
        self.index = index
        self.layer = layer
        self._declared = declared
        self._overrides = declared("layer_fields")(layer)
        self.blocks = [block for block in (self._attention(), self._ffn()) if block]
        self.routed_experts = self.module("routed_experts")
        """Those that stay frozen."""
        self.opened_experts: tuple[WideOutput, nn.Module] | None = None

    def open_experts(self) -> None:
        """Make them the layer's FFN, if it has no other."""
        experts: Any = self.routed_experts
        if experts is None or self.field("mlp_out") is not None or not can_be_opened(experts):
            return
        require(not is_shard(experts.down_proj), "sharded experts cannot learn; set method.experts: false")
        wide, source = WideOutput(), f"{self.index}.experts"
        output = Matrix(f"{source}.0", source, wide, SideBySide(experts.down_proj))
        self.blocks.append(self._ffn_of((), output))
        self.routed_experts, self.opened_experts = None, (wide, experts)

    def field(self, name: str) -> Any:
        return self._overrides.get(name, self._declared(name))

    def module(self, name: str) -> nn.Module | None:
        path = self.field(name)
        return None if path is None else find_module(self.layer, path, name, f"layer {self.index}")

    def error(self, fields: str, problem: str) -> AdapterError:
        return AdapterError(fields, f"in layer {self.index}, {problem}", self.layer)

    def _ffn(self) -> Block | None:
        if self.field("mlp_out") is None:
            return None
        inputs, (output,) = self._matrices("mlp_in"), self._matrices("mlp_out")
        feeds = []
        for matrix in inputs:
            rows = self._split(matrix, output.columns, "`mlp_in` or `mlp_out`", "neurons")
            if not self.field("interleaved_mlp"):
                rows = rows.view(-1, output.columns).T
            feeds += [Feed(matrix, part) for part in rows.split(1, dim=1)]
        return self._ffn_of(tuple(feeds), output)

    def _ffn_of(self, feeds: tuple[Feed, ...], output: Matrix) -> Block:
        return Block(
            layer=self.index,
            kind="ffn",
            units=output.columns,
            feeds=feeds,
            output=output,
            residual=self.module("mlp_norm") or self.layer,
            post_norm=self.module("mlp_post_norm"),
            gate=self.module("mlp_scale_gate"),
            multiplier=self.field("residual_multiplier"),
        )

    def _attention(self) -> Block | None:
        if self.field("attn_out") is None:
            return None
        inputs, (output,) = self._matrices("attn_in"), self._matrices("attn_out")
        heads, shared = self.field("heads"), self.field("kv_heads")
        if output.columns % heads or heads % shared:
            problem = f"{heads} heads in {shared} groups do not divide {output.columns} channels"
            raise self.error("`attn_out`, `heads` or `kv_heads`", problem)
        if len(inputs) == 1:
            feeds = self._fused_feeds(inputs[0], heads, shared)
        elif len(inputs) in (0, 3):
            feeds = [
                Feed(matrix, self._split(matrix, count, "`attn_in`, `heads` or `kv_heads`", "heads"))
                for matrix, count in zip(inputs, (heads, shared, shared), strict=False)
            ]
        else:
            raise self.error("`attn_in`", "it must name the query, key and value matrices, or one fused matrix")
        return Block(
            layer=self.index,
            kind="attention",
            units=heads,
            feeds=tuple(feeds),
            output=output,
            residual=self.layer,
            post_norm=self.module("attn_post_norm"),
            multiplier=self.field("residual_multiplier"),
        )

    def _fused_feeds(self, matrix: Matrix, heads: int, shared: int) -> list[Feed]:
        order = self.field("qkv_order")
        if sorted(order) != sorted("qkv"):
            raise self.error("`qkv_order`", f"'{order}' is not an order of q, k and v")
        counts = {"q": heads, "k": shared, "v": shared}
        repeats = shared if self.field("interleaved_qkv") else 1
        rows = self._split(matrix, heads + 2 * shared, "`attn_in`, `heads` or `kv_heads`", "query, key and value heads")
        parts = rows.view(repeats, -1, rows.shape[1]).split([counts[role] // repeats for role in order], dim=1)
        return [Feed(matrix, parts[order.index(role)].flatten(0, 1)) for role in "qkv"]

    def _split(self, matrix: Matrix, groups: int, fields: str, noun: str) -> Tensor:
        if matrix.rows % groups:
            raise self.error(fields, f"a matrix of {matrix.rows} rows does not divide among {groups} {noun}")
        return torch.arange(matrix.rows).view(groups, -1)

    def _matrices(self, name: str) -> list[Matrix]:
        paths = self.field(name)
        matrices = []
        for number, path in enumerate([paths] if isinstance(paths, str) else paths):
            module = find_module(self.layer, path, name, f"layer {self.index}")
            weight = linear_weight(module)
            if weight is None:
                raise self.error(f"`{name}`", f"'{path}' is a {type(module).__name__}, not a linear layer")
            matrices.append(Matrix(f"{self.index}.{name}.{number}", f"{self.index}.{name}", module, weight))
        return matrices
