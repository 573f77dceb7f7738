"""DATA (Liao et al. 2025): a low-rank and a high-rank branch on every matrix, weighed by the input itself.

It departs from the authors' code in two ways. Each token has its own scale, since theirs sums over the whole pass and
so sees the answer. And every row is scored with all components, since theirs are chosen by the row's task.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from parsp_mm.errors import require, require_positive
from parsp_mm.methods.baselines.lora import low_rank_weights
from parsp_mm.methods.baselines.stored_data import attach_first_form, first_form
from parsp_mm.methods.method import Lesson, Method, require_units
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Matrix
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.updates import Update, summed
from parsp_mm.registry import register_method

LAYERS_PER_GROUP = 4
MODULE_NAME = "data_branches"


@register_method("data")
@dataclass(frozen=True, kw_only=True)
class Data(Method):
    """DATA (Liao et al. 2025): two branches on every matrix, weighed by components that each task adds."""

    low_rank: int = 4
    """Of the first branch."""
    high_rank: int = 16
    """Of the second."""
    components: int = 8
    """Added by each task."""
    orthogonality: float = 1.0
    """The weight of the penalty on their overlap."""

    reference_lr = 1e-3
    lr_exponent = 0.4
    fixed_keys = ("low_rank", "high_rank")
    unmergeable = "how much its branches add depends on each input"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "low_rank", "high_rank", "components")
        require(self.orthogonality >= 0, f"orthogonality must not be negative, not {self.orthogonality}")

    def check(self, backbone: Backbone) -> None:
        require_units(backbone)

    def trained_weights(self, backbone: Backbone) -> int:
        return low_rank_weights(backbone, self.low_rank + self.high_rank)

    def begin(self, lesson: Lesson) -> Update:
        return self._update(lesson.adapter, lesson.kept_apart, self.components)

    @contextmanager
    def answering(self, backbone: Backbone, kept_apart: Mapping[str, Tensor]) -> Iterator[None]:
        with ExitStack() as undo:
            if kept_apart:
                self._update(backbone, kept_apart, 0).attach(undo)
            yield

    def _update(self, backbone: Backbone, stored: Mapping[str, Tensor], added: int) -> Update:
        return _DataUpdate((self.low_rank, self.high_rank), self.orthogonality, backbone, stored, added)


class _Scales(nn.Module):
    """A group of layers' components, [branch, (a, k, w), component, width], and the scales of the present pass."""

    old: Tensor

    def __init__(self, width: int, stored: Tensor | None, added: int) -> None:
        super().__init__()
        old = torch.zeros(2, 3, 0, width) if stored is None else stored
        count = old.shape[2] + added
        require(count <= width, f"{count} components cannot be orthogonal in a width of {width}; lower `components`")
        directions = torch.linalg.qr(torch.cat([old, torch.randn(2, 3, added, width)], dim=2).mT).Q.mT
        self.new = nn.Parameter(directions[:, :, old.shape[2] :].contiguous())
        self.register_buffer("old", old)
        self.now = torch.zeros(0)

    @property
    def components(self) -> Tensor:
        return torch.cat([self.old, self.new], dim=2)

    def read(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        attention, keys, weights = self.components.unbind(1)
        queries = normalize(torch.einsum("...d,bjd->...bj", args[0].float(), attention), dim=-1)
        constants = normalize(keys, dim=-1).sum(dim=-1) / keys.shape[-1] ** 0.5
        self.now = (queries * constants * weights.sum(dim=-1)).sum(dim=-1).sigmoid()

    def overlap(self) -> Tensor:
        attention, keys, weights = self.components.unbind(1)
        rows = torch.stack([attention, normalize(keys, dim=-1), weights])
        return (rows @ rows.mT - torch.eye(rows.shape[2], device=rows.device)).square().mean()


class _Branches(nn.Module):
    def __init__(self, ranks: tuple[int, int], matrix: Matrix, stored: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.ranks = ranks
        drawn = torch.cat([torch.randn(rank, matrix.columns) / rank**2 for rank in ranks])
        self.down = nn.Parameter(stored.get(f"{matrix.key}/down", drawn).clone())
        self.up = nn.Parameter(stored.get(f"{matrix.key}/up", torch.zeros(matrix.rows, sum(ranks))).clone())

    def add(self, scales: _Scales, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        inner = (args[0].float() @ self.down.T).split(self.ranks, dim=-1)
        both = scales.now.to(output.device).reshape(*output.shape[:-1], 2).split(1, dim=-1)
        added = torch.cat([part * scale for part, scale in zip(inner, both, strict=True)], dim=-1) @ self.up.T
        return output + added.to(output.dtype)


class _DataUpdate(Update):
    def __init__(
        self, ranks: tuple[int, int], weight: float, backbone: Backbone, stored: Mapping[str, Tensor], added: int
    ) -> None:
        self._ranks, self._weight, self._backbone, self._added = ranks, weight, backbone, added
        self._first, self._stored = first_form(stored)
        self._scales: list[_Scales] = []
        self._branches: dict[str, _Branches] = {}

    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        def hold(place: nn.Module, module: nn.Module) -> None:
            place.add_module(MODULE_NAME, module.to(next(place.parameters()).device))
            undo.callback(delattr, place, MODULE_NAME)

        attach_first_form(undo, self._backbone, self._first, self._ranks[0])
        for layout in self._backbone.layouts if self._stored or self._added else ():
            if layout.index % LAYERS_PER_GROUP == 0:
                stored = self._stored.get(f"group {len(self._scales)}")
                self._scales.append(_Scales(self._backbone.head_module.in_features, stored, self._added))
                hold(layout.layer, self._scales[-1])
                undo.enter_context(layout.layer.register_forward_pre_hook(self._scales[-1].read))
            for matrix in (matrix for block in layout.blocks for matrix in block.matrices):
                hold(matrix.module, branches := _Branches(self._ranks, matrix, self._stored))
                self._branches[matrix.key] = branches
                undo.enter_context(matrix.module.register_forward_hook(partial(branches.add, self._scales[-1])))
        return [one for module in (*self._scales, *self._branches.values()) for one in module.parameters()]

    def penalty(self) -> Tensor:
        return self._weight * summed(scales.overlap() for scales in self._scales) / len(self._scales)

    def deltas(self) -> dict[str, Delta]:
        return {}

    def kept_apart(self) -> dict[str, Tensor]:
        found = {f"group {at}": scales.components for at, scales in enumerate(self._scales)}
        found |= {f"{key}/{name}": one for key, own in self._branches.items() for name, one in own.named_parameters()}
        return self._first | {name: tensor.detach().to("cpu", copy=True) for name, tensor in found.items()}
