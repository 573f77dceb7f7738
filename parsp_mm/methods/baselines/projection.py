"""Methods that project whole matrices' steps off what earlier tasks fed them: GPM, SGP, OWM and Adam-NSCL."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from parsp_mm.errors import require, require_positive
from parsp_mm.methods.method import NULL_SPACE, Lesson, Method, Optimiser
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.protection.memory import Memory
from parsp_mm.protection.projected import ProjectedSteps, ProjectedUpdate, Projector
from parsp_mm.protection.spans import Seen, Spans, State, extension, folded, split, strengths
from parsp_mm.protection.updates import Update
from parsp_mm.registry import register_method


@dataclass(frozen=True, kw_only=True)
class Projection(Method):
    """A subclass says how a task is absorbed into one input's projector. Biases and norms stay frozen."""

    optimiser: Optimiser = "sgd"
    memory_rows: int = 125
    """How many rows of a task are remembered."""
    memory_positions: int | None = 4096
    """How many of their positions or patches."""

    reference_lr = 0.05
    uses_inputs: ClassVar[bool] = True
    uses_gradients: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "memory_rows", "memory_positions")

    @abstractmethod
    def absorb(self, state: Mapping[str, Tensor], seen: Seen) -> State: ...

    def grouped(self, backbone: Backbone, rows: Sequence[Encoded], seed: int) -> list[Sequence[Encoded]]:
        return [rows]

    @property
    def protects_anchors(self) -> bool:
        return True

    def trained_weights(self, backbone: Backbone) -> int:
        return sum(matrix.rows * matrix.columns for matrix in backbone.matrices)

    def new_memory(self) -> Spans:
        return Spans(rule=self, rows=self.memory_rows, positions=self.memory_positions)

    def capacity(self, memory: Memory) -> dict[str, dict[str, float]]:
        assert isinstance(memory, Spans)
        return memory.capacity()

    def begin(self, lesson: Lesson) -> Update:
        return ProjectedUpdate(lesson.adapter.matrices, projectors(lesson))


def projectors(lesson: Lesson) -> dict[str, Projector]:
    memory = lesson.memory
    assert isinstance(memory, Spans)
    return {source: found for source in memory.sources if (found := memory.projector(source))}


@dataclass(frozen=True, kw_only=True)
class Thresholded(Projection):
    threshold: float = 0.97
    """The share of a spectrum that is kept after the first task."""
    threshold_step: float = 0.003
    """Added with each further task."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.threshold <= 1, f"threshold must be a share (97% is 0.97), not {self.threshold}")
        require(self.threshold_step >= 0, f"threshold_step must not be negative, not {self.threshold_step}")

    def share(self, seen: Seen) -> float:
        return min(1.0, self.threshold + self.threshold_step * seen.earlier_tasks)

    def extended(self, basis: Tensor | None, seen: Seen) -> Tensor:
        """GPM's basis."""
        basis = seen.inputs[:, :0] if basis is None else basis
        return torch.cat([basis, split(extension(basis, seen.inputs, self.share(seen)))[0]], dim=1)


@register_method("gpm")
@dataclass(frozen=True, kw_only=True)
class Gpm(Thresholded):
    """Gradient projection memory (Saha et al. 2021)."""

    @property
    def promises(self) -> tuple[str, ...]:
        return (NULL_SPACE,)

    def absorb(self, state: Mapping[str, Tensor], seen: Seen) -> State:
        return {"basis": self.extended(state.get("basis"), seen)}


@register_method("sgp")
@dataclass(frozen=True, kw_only=True)
class Sgp(Thresholded):
    """Scaled gradient projection (Saha and Roy 2023): GPM's directions, each as strong as tasks have used it."""

    alpha: float = 5.0
    """The higher, the nearer every strength is to 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "alpha")

    def absorb(self, state: Mapping[str, Tensor], seen: Seen) -> State:
        basis = self.extended(state.get("basis"), seen)
        strength = strengths((basis.T @ seen.inputs).norm(dim=1), self.alpha)
        if "strength" in state:
            strength[: len(state["strength"])] += state["strength"]
        return {"basis": basis, "strength": strength.clamp(max=1)}


@register_method("owm")
@dataclass(frozen=True, kw_only=True)
class Owm(Projection):
    """Orthogonal weight modification (Zeng et al. 2019) in closed form: `P = alpha (X X^T + alpha I)^-1`."""

    alpha: float = 1e-4
    """Each task's inputs have energy 1 in all."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "alpha")

    def absorb(self, state: Mapping[str, Tensor], seen: Seen) -> State:
        old = state["basis"] * state["values"] if state else seen.inputs[:, :0]
        basis, values = split(folded(old, seen.inputs / seen.inputs.norm()))
        return {"basis": basis, "values": values, "strength": values**2 / (values**2 + self.alpha)}


@register_method("adam-nscl")
@dataclass(frozen=True, kw_only=True)
class AdamNscl(Projection):
    """Wang et al. 2021: Adam's step keeps to the weakest directions of the summed input covariance."""

    optimiser: Optimiser = "adamw"
    null_factor: float = 10.0
    """Eigenvalues up to this many times the smallest count as null."""

    reference_lr = 1e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.null_factor >= 1, f"null_factor must be at least 1, not {self.null_factor}")

    @property
    def promises(self) -> tuple[str, ...]:
        return (NULL_SPACE,)

    def absorb(self, state: Mapping[str, Tensor], seen: Seen) -> State:
        moment = folded(state.get("moment", seen.inputs[:, :0]), seen.inputs)
        directions, values = split(moment)
        smallest = values.min() if len(values) == len(moment) else 0.0
        return {"moment": moment, "basis": directions[:, values**2 > self.null_factor * smallest**2]}

    def begin(self, lesson: Lesson) -> Update:
        return ProjectedSteps(lesson.adapter.matrices, projectors(lesson))
