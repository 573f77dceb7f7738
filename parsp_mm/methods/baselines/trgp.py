"""Trust region gradient projection (Lin et al. 2022): GPM, and a task may rescale the weights of related ones."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from parsp_mm.errors import ModelError, require
from parsp_mm.hashing import sample
from parsp_mm.methods.baselines.projection import Gpm, Thresholded, projectors
from parsp_mm.methods.method import Lesson
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Matrix, override_forward
from parsp_mm.model.task_heads import TaskHeads
from parsp_mm.protection.projected import ProjectedUpdate, run_mixed
from parsp_mm.protection.sources import gradient_rows
from parsp_mm.protection.spans import Seen, Spans, State, count_reaching
from parsp_mm.protection.updates import Update
from parsp_mm.registry import register_method

MODULE_NAME = "trust_region"
OWN = "own"
MOST_TRUSTED = 2
ROWS_FOR_TRUST = 64


@dataclass(frozen=True, kw_only=True)
class Trusting(Thresholded):
    trust: float = 0.5
    """An old task is trusted in a layer if its directions hold this share of the new gradient's norm."""

    unmergeable = "each task has scaling matrices of its own, chosen by the task id"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.trust <= 1, f"trust must be a share from 0 to 1, not {self.trust}")
        require(not self.replay, "replay mixes tasks in a batch, and this method needs one task id for each")

    def check(self, backbone: Backbone) -> None:
        if not backbone.task_heads:
            raise ModelError("this method needs the task id at test time, which only a classifier's heads give")

    def own_directions(self, state: Mapping[str, Tensor], basis: Tensor, seen: Seen) -> State:
        """For each task so far, the directions of GPM's basis that it used most."""
        energies, order = (basis.T @ seen.inputs).square().sum(dim=1).sort(descending=True)
        used = order[: count_reaching(energies, self.share(seen) * seen.inputs.square().sum())]
        earlier = {name: tensor for name, tensor in state.items() if name.startswith(OWN)}
        return earlier | {f"{OWN}{seen.earlier_tasks}": basis[:, used]}

    def begin(self, lesson: Lesson) -> Update:
        backbone, memory = lesson.adapter, lesson.memory
        assert isinstance(memory, Spans) and backbone.task_heads
        rows = sample(lesson.rows, ROWS_FOR_TRUST, lesson.seed)
        gradients = gradient_rows(backbone, backbone.matrices, rows) if memory.tensors else {}
        regions = {}
        for matrix in (one for one in backbone.matrices if gradients):
            gradient, state = gradients[matrix.key], memory.state(matrix.source)
            held = {name: float((gradient @ state[name]).norm()) for name in sorted(state) if name.startswith(OWN)}
            best = sorted(held, key=held.__getitem__, reverse=True)[:MOST_TRUSTED]
            if bases := [state[name] for name in best if held[name] >= self.trust * gradient.norm()]:
                regions[matrix] = _Region(bases, [torch.eye(basis.shape[1]) for basis in bases])
        return _TrustingUpdate(lesson, regions, backbone.task_heads.find(rows[0].classes))

    @contextmanager
    def answering(self, backbone: Backbone, kept_apart: Mapping[str, Tensor]) -> Iterator[None]:
        with ExitStack() as undo:
            for matrix in backbone.matrices if kept_apart else ():
                assert backbone.task_heads
                mixing = partial(_mix_as_asked, backbone.task_heads, matrix, kept_apart)
                override_forward(undo, matrix.module, partial(run_mixed, matrix, mixing))
            yield


@register_method("trgp")
@dataclass(frozen=True, kw_only=True)
class Trgp(Trusting, Gpm):
    """As `gpm`, and a task may rescale what two related tasks use. It needs the task id, and has no export."""

    def absorb(self, state: Mapping[str, Tensor], seen: Seen) -> State:
        absorbed = super().absorb(state, seen)
        return absorbed | self.own_directions(state, absorbed["basis"], seen)


class _Region(nn.Module):
    """`I + sum of S (Q - I) S^T` over the trusted tasks."""

    def __init__(self, bases: list[Tensor], scales: list[Tensor]) -> None:
        super().__init__()
        self.bases, self.scales = bases, nn.ParameterList(scales)

    def forward(self, rows: Tensor, transposed: bool) -> Tensor:
        mixed = rows
        for basis, scale in zip(self.bases, self.scales, strict=True):
            basis, scale = basis.to(rows.device), scale.to(rows.device)
            inside = rows @ basis
            mixed = mixed + (inside @ (scale.T if transposed else scale) - inside) @ basis.T
        return mixed


def _mix_as_asked(heads: TaskHeads, matrix: Matrix, stored: Mapping[str, Tensor], rows: Tensor, flip: bool) -> Tensor:
    require(heads.asked is not None, "this method needs the task id: give the task's classes as the row's choices")
    names = [name for at in range(MOST_TRUSTED) if f"{(name := f'{heads.asked}/{matrix.key}/{at}')}/basis" in stored]
    return _Region(*([stored[f"{name}/{part}"] for name in names] for part in ("basis", "scale"))).forward(rows, flip)


class _TrustingUpdate(ProjectedUpdate):
    def __init__(self, lesson: Lesson, regions: Mapping[Matrix, _Region], head: int | None) -> None:
        super().__init__(lesson.adapter.matrices, projectors(lesson))
        self._regions, self._head = regions, head
        self._earlier = {name: one for name, one in lesson.kept_apart.items() if not name.startswith(f"{head}/")}

    def attach(self, undo: ExitStack) -> list[nn.Parameter]:
        parameters = super().attach(undo)
        for matrix, region in self._regions.items():
            matrix.module.add_module(MODULE_NAME, region.to(matrix.weight.parameter.device))
            undo.callback(delattr, matrix.module, MODULE_NAME)
            self.mixings[matrix.key] = region
            if matrix not in self.matrices:
                override_forward(undo, matrix.module, partial(run_mixed, matrix, region))
        return parameters + [scale for region in self._regions.values() for scale in region.scales]

    def kept_apart(self) -> dict[str, Tensor]:
        return self._earlier | {
            f"{self._head}/{matrix.key}/{at}/{part}": tensor.detach().to("cpu", copy=True)
            for matrix, region in self._regions.items()
            for at, pair in enumerate(zip(region.bases, region.scales, strict=True))
            for part, tensor in zip(("basis", "scale"), pair, strict=True)
        }
