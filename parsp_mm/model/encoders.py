"""Towers and projectors as places to learn in. Each linear layer is a block, whose units are its inputs."""

from collections.abc import Sequence

from torch import nn

from parsp_mm import ranks
from parsp_mm.errors import require
from parsp_mm.model.blocks import Block, Matrix
from parsp_mm.model.layout import list_modules
from parsp_mm.model.weights import Weight

ALL = "all"
ENCODER = "encoder"


def is_in_encoder(source: str) -> bool:
    return source.partition(".")[2] == ENCODER


def encoder_blocks(model: nn.Module, declared: Sequence[str], paths: Sequence[str]) -> list[Block]:
    require(bool(declared), "training.encoders is set, but this model has no tower or projector")
    require(ranks.processes() == 1, "towers and projectors learn in one process only; start without a launcher")
    # A subclass, as in torch's own attention, may be read without ever being run.
    linears = {
        path: module for path, module in model.named_modules() if type(module) is nn.Linear and _within(path, declared)
    }
    paths = declared if ALL in paths else paths
    for path in paths:
        offered = "; ".join(f"{own} ({list_modules(model.get_submodule(own))})" for own in declared)
        is_found = any(_within(own, [path]) for own in linears)
        require(is_found, f"training.encoders: '{path}' holds no linear layer of an encoder. There are: {offered}")
    return [_block(at, module) for at, (path, module) in enumerate(linears.items()) if _within(path, paths)]


def _within(path: str, places: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{place}.") for place in places)


def _block(number: int, module: nn.Linear) -> Block:
    assert isinstance(module.weight, nn.Parameter)
    matrix = Matrix(f"{number}.{ENCODER}.0", f"{number}.{ENCODER}", module, Weight(module.weight))
    return Block(layer=number, kind="encoder", units=matrix.columns, feeds=(), output=matrix, residual=module)
