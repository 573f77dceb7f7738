"""PaRSP: train only the units that matter to a task, in directions that earlier tasks do not use."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Literal, Self

from parsp_mm.console import notice
from parsp_mm.errors import require, require_positive, unknown
from parsp_mm.hashing import sample
from parsp_mm.methods.damping import Damping
from parsp_mm.methods.method import DISTURBANCE, NULL_SPACE, REGION, Lesson, Method, Schedule, require_units
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.blocks import Slice
from parsp_mm.model.scaling import located
from parsp_mm.protection.attribution import Attribution
from parsp_mm.protection.encoders import encoder_region
from parsp_mm.protection.layers import ConstrainedLayer, NullSpaceLayer, ReleasedLayer
from parsp_mm.protection.memory import Memory
from parsp_mm.protection.moments import Moments, upper_blocks
from parsp_mm.protection.objectives import Objective
from parsp_mm.protection.region import (
    Region,
    attributed_region,
    counted,
    random_region,
    region_size,
    region_slices,
    united,
)
from parsp_mm.protection.subspaces import Basis, Source, Subspaces
from parsp_mm.protection.updates import ConstrainedUpdate, RectifiedUpdate, Update
from parsp_mm.registry import register_method

PROJECTIONS = ("auto", "damped", "hard")
MEDIA_LAYERS = ("auto", "attributed", "lowest")
HARD_KEYS = (
    *("sparsity", "neurons", "attribution", "depth_cost", "answer_positions", "null_space"),
    *("media_layers", "memory", "source"),
    *("gradient_rows", "rank", "kept_rank", "max_protected_share", "coverage_target", "memory_budget_gb", "optimiser"),
)
DAMPED_KEYS = ("layer_share", "region_share", "directions", "stiffness", "margin", "rehearsed_rows", "max_disturbance")
UNUSED_WHEN_DAMPED = {"weight_decay": 0.0, "max_grad_norm": 1.0}
SPARSITY = 0.05
LEAST_STEPS, MOST_STEPS, TARGETS_PER_STEP = 24, 90, 72


@register_method("parsp")
@dataclass(frozen=True, kw_only=True)
class Parsp(Method):
    """It has two projections, and each refuses the other's keys. Those from `layer_share` to `max_disturbance` are the
    damped one's, and those from `sparsity` on the hard one's.
    """

    projection: Literal["auto", "damped", "hard"] = "auto"
    """`damped` or `hard`. `auto` is damped, unless the model is a classifier or `training.encoders` is set."""
    layer_share: float = 0.5
    """The share of the layers, from the top, that are remembered and that a task may train."""
    region_share: float = 0.75
    """The share of each of those layers' neurons, and of its heads, that a skill trains. Other tasks train all."""
    directions: int = 256
    """The most directions of each matrix's inputs that a task may learn in."""
    stiffness: float = 100.0
    """The price of a change on what is remembered. Raise it to keep more, and lower it to learn more."""
    margin: float = 3.0
    """The lead, in nats, that each token of a short answer is trained to have."""
    rehearsed_rows: int = 128
    """The most rows that a task makes up from what old labels' rows had in common. With 0, none of that is kept."""
    max_disturbance: float = 1.0
    """The bound that the audit checks, in nats."""
    experts: bool = True
    """Whether routed experts learn, in layers that have no other FFN."""
    mask: Literal["attribution", "random"] = "attribution"
    """Or `random`, the paper's ablation."""
    calibration_rows: int = 256
    """How many rows decide what a task trains."""
    protect_anchors: bool = True
    """False protects no anchor, not even the default one."""
    memory_rows: int = 256
    """How many rows of a task are remembered."""
    memory_positions: int | None = 1024
    """How many of their positions. `null` is all of them."""
    sparsity: float | None = None
    """The share of the layers' matrix entries that one task may change. By default 0.05."""
    neurons: dict[str, list[int]] | None = None
    """Lists of neurons by layer. They are the region, in place of one that is found."""
    attribution: Literal["screened", "exact"] = "screened"
    """Or `exact`, which is far slower."""
    depth_cost: float = 0.0
    """Above 0, the region prefers upper layers, which train faster."""
    media_layers: Literal["auto", "attributed", "lowest"] = "auto"
    """Which layers a task with media trains: `attributed` or `lowest`. With `auto`, the adapter decides."""
    answer_positions: int = 1
    """How many of each answer's tokens attribution scores."""
    null_space: bool = True
    """False leaves the mask alone, the paper's ablation."""
    memory: Literal["bounded", "dense"] = "bounded"
    """Or `dense`, the whole covariance."""
    source: Source = "activations"
    """What the protected directions are built from; or `gradients`, or `both`."""
    gradient_rows: int | None = 64
    """How many rows those gradients are taken on."""
    rank: int = 128
    """How many directions of each input are protected."""
    kept_rank: int | None = None
    """How many are remembered. By default twice `rank`, so that a few columns still have a basis."""
    max_protected_share: float = 0.5
    """Caps the rank at this share of the width that a slice sees. The rest is left to learn with."""
    coverage_target: float | None = None
    """Lets each input's rank grow until it covers this share of the old energy."""
    memory_budget_gb: float = 4.0
    """How large the bounded memory may grow for that."""

    # 3e-5 at 7-8B, the top of the paper's range.
    reference_lr = 1e-3
    lr_exponent = 0.85
    fixed_keys = ("projection", "layer_share", "experts", "null_space", "protect_anchors", "memory", "source")
    takes_quantised = takes_sharded = takes_encoders = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.neurons:
            # As a run stores them.
            object.__setattr__(self, "neurons", {str(at): list(map(int, own)) for at, own in self.neurons.items()})
        require_positive(self, "calibration_rows", "answer_positions", "memory_rows", "memory_positions", "rank")
        require(self.projection in PROJECTIONS, unknown("projection", self.projection, PROJECTIONS))
        require(self.media_layers in MEDIA_LAYERS, unknown("media_layers", self.media_layers, MEDIA_LAYERS))
        require(not (self.depth_cost and self.media_layers == "lowest"), "depth_cost needs media_layers: attributed")
        other, keys = {"damped": ("hard", HARD_KEYS), "hard": ("damped", DAMPED_KEYS)}.get(self.projection, ("", ()))
        for item in (item for item in fields(self) if item.name in keys):
            require(
                getattr(self, item.name) == item.default,
                f"method.{item.name} is a key of projection: {other}, and this run's is {self.projection}. "
                "Remove it, or in a new run set method.projection.",
            )
        require_positive(self, "directions", "max_disturbance")
        require(
            min(self.stiffness, self.margin, self.rehearsed_rows) >= 0,
            "stiffness, margin and rehearsed_rows must not be negative",
        )
        for name in ("sparsity", "max_protected_share", "layer_share", "region_share"):
            share = getattr(self, name)
            require(
                share is None or 0 < share <= 1,
                f"{name} must be a share above 0 and at most 1 (5% is 0.05), not {share}",
            )
        require_positive(self, "memory_budget_gb", "gradient_rows")
        require(0 <= self.depth_cost < math.inf, f"depth_cost must not be negative, not {self.depth_cost}")
        target = self.coverage_target
        require(target is None or 0 < target <= 1, f"coverage_target must be a share (95% is 0.95), not {target}")
        require(self.kept_rank is None or self.kept_rank >= self.rank, "kept_rank must be at least rank")

    @property
    def promises(self) -> tuple[str, ...]:
        return (REGION, DISTURBANCE if self._is_damped else NULL_SPACE) if self.null_space else (REGION,)

    @property
    def _is_damped(self) -> bool:
        return self.projection == "damped"

    def takes(self, objective: Objective, memory: Memory | None) -> bool:
        remembered = set(memory.matrices(objective.backbone)) if isinstance(memory, Moments) else set()
        has_room = bool(remembered) and all(block.output in remembered for block in objective.blocks())
        return has_room or not objective.memorises

    def schedule(self, objective: Objective) -> Schedule:
        damped = Schedule(
            least_steps=LEAST_STEPS, most_steps=MOST_STEPS, targets_per_step=TARGETS_PER_STEP, margin=self.margin
        )
        return damped if self._is_damped and not objective.reaches_prompts else Schedule()

    @property
    def writes_own_anchor(self) -> bool:
        return self._is_damped

    def settled(self, backbone: Backbone) -> Self:
        settled = super().settled(backbone)
        require(not (self._is_damped and backbone.encoder_blocks), "training.encoders needs projection: hard")
        needs_hard = backbone.task_heads or backbone.encoder_blocks
        if self._is_damped or (self.projection == "auto" and not needs_hard):
            return replace(settled, projection="damped")
        settled = replace(settled, media_layers=self._media_layers(backbone))
        return replace(settled, projection="hard", sparsity=self.sparsity or SPARSITY)

    def _media_layers(self, backbone: Backbone) -> Literal["attributed", "lowest"]:
        if self.media_layers != "auto":
            return self.media_layers
        return "attributed" if getattr(backbone, "decoder_knows_media", True) or self.depth_cost else "lowest"

    def require_use_of(self, training: Mapping[str, Any]) -> None:
        for key, usual in UNUSED_WHEN_DAMPED.items() if self._is_damped else ():
            require(training[key] == usual, f"training.{key} has no effect under projection: damped; remove it")

    @property
    def protects_anchors(self) -> bool:
        return self.null_space and self.protect_anchors

    def check(self, backbone: Backbone) -> None:
        require_units(backbone)

    def trained_weights(self, backbone: Backbone) -> int:
        if self._is_damped:
            widths = sum(block.output.rows for block in upper_blocks(backbone, self.layer_share))
            return self.directions * widths
        return round((self.sparsity or SPARSITY) * backbone.size)

    def changed_weights(self, backbone: Backbone) -> int:
        if not isinstance(memory := self.new_memory(), Moments):
            return backbone.size
        return sum(matrix.rows * matrix.columns for matrix in memory.matrices(backbone))

    def new_memory(self) -> Memory | None:
        if self._is_damped:
            return Moments(
                rows=self.memory_rows,
                positions=self.memory_positions,
                layer_share=self.layer_share,
                keeps_labels=self.rehearsed_rows > 0,
            )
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
        return memory.capacity(self.rank, self.max_protected_share) if isinstance(memory, Subspaces) else {}

    def coverage(self, memory: Memory) -> list[float]:
        return memory.task_coverage(self.rank, self.max_protected_share) if isinstance(memory, Subspaces) else []

    def begin(self, lesson: Lesson) -> Update:
        backbone, memory = lesson.adapter, lesson.memory
        if not isinstance(memory, Moments):
            return self._begin_hard(lesson)
        damping = self._damping(backbone)
        if not lesson.objective.reaches_prompts:
            return damping.begin(lesson, memory)
        update = self._begin_hard(lesson)
        update.variants = damping.variants(lesson, memory)
        update.made_up = damping.made_up(lesson, memory, update.variants)
        return update

    def _begin_hard(self, lesson: Lesson) -> Update:
        backbone = lesson.adapter
        region: Region = lesson.scratch.cached_json("region", lambda: self._find_region(lesson))
        share = region_size(backbone, region) / backbone.size
        notice(f"  region: {counted(region)}, {share:.2%} of the layers' weights")
        if backbone.encoder_blocks:
            find = partial(encoder_region, backbone, lesson.rows, self.sparsity or SPARSITY, lesson.seed)
            region = {**region, **lesson.scratch.cached_json("encoder-region", find)}
        update = self._constrain(lesson, region_slices(backbone, region))
        update.region = region
        return update

    def _damping(self, backbone: Backbone) -> Damping:
        return Damping(
            region_share=self.region_share,
            is_random=self.mask == "random",
            directions=self.directions,
            stiffness=self.stiffness,
            max_disturbance=self.max_disturbance,
            rehearsed_rows=self.rehearsed_rows,
            calibration_rows=self.calibration_rows,
            default_rate=replace(self, lr=None).learning_rate(backbone),
        )

    def _find_region(self, lesson: Lesson) -> Region:
        if self.neurons:
            return {block.key: own for block, own in located(lesson.adapter, self.neurons).items()}
        if self.mask == "random":
            return random_region(lesson.adapter, self.sparsity or SPARSITY, lesson.seed)
        rows = sample(lesson.rows, self.calibration_rows, lesson.seed)
        backbone, sparsity = lesson.adapter, self.sparsity or SPARSITY
        looking = lesson.objective.units(sparsity / 2)
        taken = region_size(backbone, looking) / backbone.size
        floor = lesson.objective.lowest_layer() if looking else 0
        # The floor gives way where the region would be cramped above it.
        floor *= 2 * sparsity <= 1 - floor / len(backbone.layouts)
        attribution = Attribution.measure(backbone, rows, self.answer_positions)
        region = attributed_region(
            backbone,
            attribution,
            sparsity - taken,
            exact=self.attribution == "exact",
            depth_cost=self.depth_cost,
            floor=floor,
            within=lesson.objective.blocks() if self._is_damped else (),
            lowest=self._media_layers(backbone) == "lowest" and any(row.media for row in rows),
        )
        return united([region, looking])

    def _constrain(self, lesson: Lesson, slices: Sequence[Slice]) -> Update:
        bases = self._bases(lesson, slices, restrict=True)
        gains = lesson.objective.gains()
        layers: list[ConstrainedLayer] = []
        for part in slices:
            if (basis := bases.get(part.matrix.key)) and lesson.corrects:
                layers.append(ReleasedLayer(part, basis.directions, basis.energies))
            else:
                layers.append(NullSpaceLayer(part, basis.directions if basis else None, gains.get(part.matrix.key)))
        return ConstrainedUpdate(layers)

    def _bases(self, lesson: Lesson, slices: Sequence[Slice], *, restrict: bool) -> dict[str, Basis]:
        if not isinstance(memory := lesson.memory, Subspaces | Moments) or not memory.tensors:
            return {}
        basis_of = memory.basis if isinstance(memory, Subspaces) else partial(memory.basis, lesson.adapter)
        # Matrices that share an input all take rows, so they share a basis too.
        views = {part.matrix.source: part.index if restrict and part.axis == 1 else None for part in slices}
        bases = {source: basis_of(source, seen, self.rank, self.max_protected_share) for source, seen in views.items()}
        if clamped := [basis.directions.shape[1] for basis in bases.values() if basis.clamped]:
            notice(
                f"  {len(clamped)} of {len(bases)} inputs are too narrow for their rank: it is clamped to "
                f"{self.max_protected_share:.0%} of their width (lowest rank: {min(clamped)})"
            )
        return {part.matrix.key: bases[part.matrix.source] for part in slices}


@register_method("parsp-paper")
@dataclass(frozen=True, kw_only=True)
class ParspAsPrinted(Parsp):
    """The paper's Eq. 5 to the letter. It claims both promises and keeps neither, which the audit shows."""

    projection: Literal["hard"] = "hard"
    experts: Literal[False] = False
    mask_again: bool = False
    """Masks after the projection too, which leaves a little in frozen columns that Adam makes full steps of."""

    takes_quantised = takes_sharded = takes_encoders = False

    def trained_weights(self, backbone: Backbone) -> int:
        # Whole matrices of the selected layers.
        return round(math.sqrt(self.sparsity or SPARSITY) * backbone.size)

    def _constrain(self, lesson: Lesson, slices: Sequence[Slice]) -> Update:
        bases = self._bases(lesson, slices, restrict=False)
        return RectifiedUpdate(
            lesson.adapter, slices, {key: basis.directions for key, basis in bases.items()}, self.mask_again
        )
