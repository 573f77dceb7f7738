"""PaRSP: train only the units that matter to a task, in directions that earlier tasks do not use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from parsp_mm.console import notice
from parsp_mm.errors import require, require_positive
from parsp_mm.hashing import sample
from parsp_mm.methods.method import NULL_SPACE, REGION, Lesson, Method, require_units
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Slice
from parsp_mm.protection.attribution import Attribution
from parsp_mm.protection.layers import NullSpaceLayer
from parsp_mm.protection.memory import Memory
from parsp_mm.protection.region import Region, attributed_region, random_region, region_size, region_slices
from parsp_mm.protection.subspaces import Source, Subspaces
from parsp_mm.protection.updates import ConstrainedUpdate, RectifiedUpdate, Update
from parsp_mm.registry import register_method


@register_method("parsp")
@dataclass(frozen=True, kw_only=True)
class Parsp(Method):
    """Keeps both promises by construction."""

    sparsity: float = 0.05
    """The share of the layers' matrix entries that one task may change."""
    mask: Literal["attribution", "random"] = "attribution"
    attribution: Literal["screened", "exact"] = "screened"
    depth_cost: float = 0.0
    """The share of the attribution score that a backward pass through all layers is worth."""
    calibration_rows: int = 256
    answer_positions: int = 1
    """How many of each answer's tokens attribution scores."""
    null_space: bool = True
    protect_anchors: bool = True
    memory: Literal["bounded", "dense"] = "bounded"
    source: Source = "activations"
    """What the protected subspace is built from."""
    gradient_rows: int | None = 64
    memory_rows: int = 256
    memory_positions: int | None = 1024
    """None: every position of those rows."""
    rank: int = 128
    """Directions protected."""
    kept_rank: int | None = None
    """Directions remembered; None: twice `rank`, so that restricting them to columns has something to work with."""
    max_protected_share: float = 0.5
    """Of the width that a slice sees. The rest is left to learn with."""
    coverage_target: float | None = None
    """Lets each input's rank grow until it covers this share of the old energy. None: the rank is fixed."""
    memory_budget_gb: float = 4.0
    """How large the bounded memory may grow for that."""

    # 3e-5 at 7-8B, the top of the paper's range.
    reference_lr = 1e-3
    lr_exponent = 0.85

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "calibration_rows", "answer_positions", "memory_rows", "memory_positions", "rank")
        for name in ("sparsity", "max_protected_share"):
            share = getattr(self, name)
            require(0 < share <= 1, f"{name} must be a share above 0 and at most 1 (5% is 0.05), not {share}")
        require_positive(self, "memory_budget_gb", "gradient_rows")
        require(0 <= self.depth_cost < math.inf, f"depth_cost must not be negative, not {self.depth_cost}")
        target = self.coverage_target
        require(target is None or 0 < target <= 1, f"coverage_target must be a share (95% is 0.95), not {target}")
        require(self.kept_rank is None or self.kept_rank >= self.rank, "kept_rank must be at least rank")

    @property
    def promises(self) -> tuple[str, ...]:
        return (REGION, NULL_SPACE) if self.null_space else (REGION,)

    @property
    def protects_anchors(self) -> bool:
        return self.null_space and self.protect_anchors

    def check(self, backbone: Backbone) -> None:
        require_units(backbone)

    def trained_weights(self, backbone: Backbone) -> int:
        return round(self.sparsity * backbone.size)

    def new_memory(self) -> Subspaces | None:
        if not self.null_space:
            return None
        keep = self.kept_rank or 2 * self.rank
        return Subspaces(
            form=self.memory,
            source=self.source,
            gradient_rows=self.gradient_rows,
            keep=keep,
            rows=self.memory_rows,
            positions=self.memory_positions,
            coverage=self.coverage_target,
            budget=round(self.memory_budget_gb * 1e9),
        )

    def capacity(self, memory: Memory) -> dict[str, dict[str, float]]:
        assert isinstance(memory, Subspaces)
        return memory.capacity(self.rank, self.max_protected_share)

    def coverage(self, memory: Memory) -> list[float]:
        assert isinstance(memory, Subspaces)
        return memory.task_coverage(self.rank, self.max_protected_share)

    def begin(self, lesson: Lesson) -> Update:
        backbone = lesson.adapter
        region: Region = lesson.scratch.cached_json("region", lambda: self._find_region(lesson))
        counts = [sum(len(region[key]) for key in region if key.endswith(kind)) for kind in ("ffn", "attention")]
        notice(
            f"  region: {counts[0]} neurons and {counts[1]} heads, "
            f"{region_size(backbone, region) / backbone.size:.2%} of the layers' weights"
        )
        update = self._constrain(lesson, region_slices(backbone, region))
        update.region = region
        return update

    def _find_region(self, lesson: Lesson) -> Region:
        if self.mask == "random":
            return random_region(lesson.adapter, self.sparsity, lesson.seed)
        rows = sample(lesson.rows, self.calibration_rows, lesson.seed)
        attribution = Attribution.measure(lesson.adapter, rows, self.answer_positions)
        return attributed_region(
            lesson.adapter, attribution, self.sparsity, exact=self.attribution == "exact", depth_cost=self.depth_cost
        )

    def _constrain(self, lesson: Lesson, slices: Sequence[Slice]) -> Update:
        bases = self._bases(lesson.memory, slices, restrict=True)
        return ConstrainedUpdate([NullSpaceLayer(part, bases.get(part.matrix.key)) for part in slices])

    def _bases(self, memory: Memory | None, slices: Sequence[Slice], *, restrict: bool) -> dict[str, Tensor]:
        if not isinstance(memory, Subspaces) or not memory.tensors:
            return {}
        # Matrices that share an input all take rows, so they share a basis too.
        views = {part.matrix.source: part.index if restrict and part.axis == 1 else None for part in slices}
        bases = {
            source: memory.basis(source, columns, self.rank, self.max_protected_share)
            for source, columns in views.items()
        }
        if clamped := [basis.directions.shape[1] for basis in bases.values() if basis.clamped]:
            notice(
                f"  {len(clamped)} of {len(bases)} inputs are too narrow for their rank: it is clamped to "
                f"{self.max_protected_share:.0%} of their width (lowest rank: {min(clamped)})"
            )
        return {part.matrix.key: bases[part.matrix.source].directions for part in slices}


@register_method("parsp-paper")
@dataclass(frozen=True, kw_only=True)
class ParspAsPrinted(Parsp):
    """Eq. 5 to the letter. It claims both promises and keeps neither, which the audit shows."""

    def trained_weights(self, backbone: Backbone) -> int:
        # Whole matrices of the selected layers.
        return round(math.sqrt(self.sparsity) * backbone.size)

    def _constrain(self, lesson: Lesson, slices: Sequence[Slice]) -> Update:
        return RectifiedUpdate(lesson.adapter, slices, self._bases(lesson.memory, slices, restrict=False))
