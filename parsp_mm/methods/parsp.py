"""PaRSP: train only the units that matter to a task, in directions that earlier tasks do not use."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from statistics import fmean
from typing import Any, Literal, Self

from parsp_mm import ranks
from parsp_mm.console import notice
from parsp_mm.errors import require, require_positive, unknown
from parsp_mm.hashing import sample
from parsp_mm.methods.method import DISTURBANCE, NULL_SPACE, REGION, Lesson, Method, require_units
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import across_answers
from parsp_mm.model.blocks import Block, Slice
from parsp_mm.model.scaling import located
from parsp_mm.protection.attribution import Attribution
from parsp_mm.protection.damped import DampedLayer, DampedUpdate
from parsp_mm.protection.encoders import encoder_region
from parsp_mm.protection.labels import gives_old_labels
from parsp_mm.protection.layers import ConstrainedLayer, NullSpaceLayer, ReleasedLayer
from parsp_mm.protection.memory import Memory
from parsp_mm.protection.moments import Directions, Moments, columns_of, observe, units_of, upper_blocks
from parsp_mm.protection.neighbours import look_alikes
from parsp_mm.protection.region import Region, attributed_region, random_region, region_size, region_slices
from parsp_mm.protection.subspaces import Basis, Source, Subspaces
from parsp_mm.protection.taught_heads import looking_heads, matching_gains, taught_region, writes_maps
from parsp_mm.protection.updates import ConstrainedUpdate, RectifiedUpdate, Update
from parsp_mm.registry import register_method

PROJECTIONS = ("auto", "damped", "hard")
BREADTHS = ("auto", "narrow", "wide")
MEDIA_LAYERS = ("auto", "attributed", "lowest")
HARD_KEYS = (
    *("sparsity", "mask", "neurons", "attribution", "depth_cost", "answer_positions", "null_space"),
    *("media_layers", "memory", "source"),
    *("gradient_rows", "rank", "kept_rank", "max_protected_share", "coverage_target", "memory_budget_gb", "optimiser"),
)
DAMPED_KEYS = (
    *("breadth", "layer_share", "directions", "stiffness", "margin"),
    *("hold_labels", "hold_outputs", "max_disturbance", "allowance"),
)
UNUSED_WHEN_DAMPED = {"weight_decay": 0.0, "max_grad_norm": 1.0}
SPARSITY = 0.05
# At the default rate, in lengths of the residual stream.
STEP = 0.05
LEAST_STEPS = 24
SMALL_ROWS, SMALL_TARGETS = 64, 1024
# Fewer rows can only be learned by heart, which the narrow region does well.
FEWEST_WIDE_ROWS = 16
LONG_ANSWER, RICHEST = 64, 4.0
# The share of the stiffness that holds a correction back.
CORRECTING = 0.3
# The answer that a correction overrules was itself taught with a margin.
CORRECTING_MARGIN = 2


@register_method("parsp")
@dataclass(frozen=True, kw_only=True)
class Parsp(Method):
    """It has two projections, and each refuses the other's keys. Those from `breadth` to `allowance` are the damped
    one's. Those from `sparsity` on are the hard one's, except for counts of rows and positions, and `protect_anchors`.
    """

    projection: Literal["auto", "damped", "hard"] = "auto"
    """`damped` or `hard`. `auto` is damped for a text model, and hard for one that sees or hears."""
    breadth: Literal["auto", "narrow", "wide"] = "auto"
    """`narrow` trains the upper layers' FFNs. `wide` trains attention too, in at least half of the layers, which learns
    more and takes longer. `auto` is wide, except for documents, long answers, under 16 rows, and corrections of
    anything but a taught label.
    """
    layer_share: float = 0.33
    """The share of the layers, from the top, in the narrow region."""
    directions: int = 128
    """How many directions of each matrix's inputs a task may learn in."""
    stiffness: float = 100.0
    """The price of a change on what is remembered. Raise it to keep more, and lower it to learn more."""
    margin: float = 8.0
    """The lead, in nats, that each token of a short answer is trained to have."""
    hold_labels: bool = True
    """Whether old labels that begin as a new one does are protected more, where the two part."""
    hold_outputs: bool = True
    """Whether a wide task pays more for writing in the directions that earlier answers feel most."""
    max_disturbance: float = 0.1
    """The bound that the audit checks."""
    allowance: float | None = 0.015
    """The disturbance of general answers to which a small task's update is restrained, short of losing a training
    row. `null` turns that off.
    """
    experts: bool = True
    """Whether routed experts learn, in layers that have no other FFN."""
    sparsity: float | None = None
    """The share of the layers' matrix entries that one task may change. By default 0.05."""
    mask: Literal["attribution", "random"] = "attribution"
    """Or `random`, the paper's ablation."""
    neurons: dict[str, list[int]] | None = None
    """Lists of neurons by layer. They are the region, in place of one that is found."""
    attribution: Literal["screened", "exact"] = "screened"
    """Or `exact`, which is far slower."""
    depth_cost: float = 0.0
    """Above 0, the region prefers upper layers, which train faster."""
    media_layers: Literal["auto", "attributed", "lowest"] = "auto"
    """Which layers a task with media trains: `attributed` or `lowest`. With `auto`, the adapter decides."""
    calibration_rows: int = 256
    """How many rows decide what a task trains."""
    answer_positions: int = 1
    """How many of each answer's tokens attribution scores."""
    null_space: bool = True
    """False leaves the mask alone, the paper's ablation."""
    protect_anchors: bool = True
    """False protects no anchor, not even the default one."""
    memory: Literal["bounded", "dense"] = "bounded"
    """Or `dense`, the whole covariance."""
    source: Source = "activations"
    """What the protected directions are built from; or `gradients`, or `both`."""
    gradient_rows: int | None = 64
    """How many rows those gradients are taken on."""
    memory_rows: int = 256
    """How many rows of a task are remembered."""
    memory_positions: int | None = 1024
    """How many of their positions. `null` is all of them."""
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
    fixed_keys = (
        "projection",
        "breadth",
        "hold_outputs",
        "layer_share",
        "experts",
        "null_space",
        "protect_anchors",
        "memory",
        "source",
    )
    takes_quantised = takes_sharded = takes_encoders = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.neurons:
            # As a run stores them.
            object.__setattr__(self, "neurons", {str(at): list(map(int, own)) for at, own in self.neurons.items()})
        require_positive(self, "calibration_rows", "answer_positions", "memory_rows", "memory_positions", "rank")
        require(self.projection in PROJECTIONS, unknown("projection", self.projection, PROJECTIONS))
        require(self.breadth in BREADTHS, unknown("breadth", self.breadth, BREADTHS))
        require(self.media_layers in MEDIA_LAYERS, unknown("media_layers", self.media_layers, MEDIA_LAYERS))
        require(not (self.depth_cost and self.media_layers == "lowest"), "depth_cost needs media_layers: attributed")
        other, keys = {"damped": ("hard", HARD_KEYS), "hard": ("damped", DAMPED_KEYS)}.get(self.projection, ("", ()))
        for item in (item for item in fields(self) if item.name in keys):
            require(
                getattr(self, item.name) == item.default,
                f"method.{item.name} is a key of projection: {other}, and this run's is {self.projection}. "
                "Remove it, or in a new run set method.projection.",
            )
        require_positive(self, "directions", "max_disturbance", "allowance")
        require(min(self.stiffness, self.margin) >= 0, "stiffness and margin must not be negative")
        for name in ("sparsity", "max_protected_share", "layer_share"):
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

    @property
    def least_steps(self) -> int:
        return LEAST_STEPS * self._is_damped

    def label_margin(self, *, corrects: bool) -> float:
        return self.margin * self._is_damped * (CORRECTING_MARGIN if corrects else 1)

    @property
    def writes_own_anchor(self) -> bool:
        return self._is_damped

    def settled(self, backbone: Backbone) -> Self:
        settled = super().settled(backbone)
        require(not (self._is_damped and backbone.encoder_blocks), "training.encoders needs projection: hard")
        is_for_text = backbone.is_for_text and not backbone.encoder_blocks
        if self._is_damped or (self.projection == "auto" and is_for_text):
            return replace(settled, projection="damped")
        if self.media_layers == "auto":
            is_untaught = not getattr(backbone, "decoder_knows_media", True) and not self.depth_cost
            settled = replace(settled, media_layers="lowest" if is_untaught else "attributed")
        return replace(settled, projection="hard", sparsity=self.sparsity or SPARSITY)

    def require_use_of(self, training: Mapping[str, Any]) -> None:
        for key, usual in UNUSED_WHEN_DAMPED.items() if self._is_damped else ():
            require(training[key] == usual, f"training.{key} has no effect under projection: damped; remove it")

    def frozen_layers(self, backbone: Backbone) -> int:
        return self._widest(backbone)[0].layer * self._is_damped

    def judging_layer(self, backbone: Backbone) -> int:
        return upper_blocks(backbone, self.layer_share)[0].layer * self._is_damped

    def _widest(self, backbone: Backbone) -> list[Block]:
        return upper_blocks(backbone, self.layer_share, wide=self.breadth != "narrow")

    def _trains_wide(self, lesson: Lesson, memory: Moments) -> bool:
        """Corrections and prose are not restrained, so they keep to where a change reaches least far.

        But a label that a task has taught is undone only in part from there.
        """
        if self.breadth != "auto":
            return self.breadth == "wide"
        if len(set(lesson.rows)) < FEWEST_WIDE_ROWS or lesson.is_prose:
            return False
        return not lesson.corrects or ranks.once(
            partial(gives_old_labels, lesson.adapter, lesson.rows, memory.label_steps)
        )

    @property
    def protects_anchors(self) -> bool:
        return self.null_space and self.protect_anchors

    def check(self, backbone: Backbone) -> None:
        require_units(backbone)

    def trained_weights(self, backbone: Backbone) -> int:
        if self._is_damped:
            return self.directions * sum(block.output.rows for block in self._widest(backbone))
        return round((self.sparsity or SPARSITY) * backbone.size)

    def new_memory(self) -> Memory | None:
        if self._is_damped:
            return Moments(
                rows=self.memory_rows,
                positions=self.memory_positions,
                layer_share=self.layer_share,
                is_wide=self.breadth != "narrow",
                holds_outputs=self.hold_outputs and self.breadth != "narrow",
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
        if isinstance(lesson.memory, Moments):
            return self._damped(lesson, lesson.memory)
        backbone = lesson.adapter
        region: Region = lesson.scratch.cached_json("region", lambda: self._find_region(lesson))
        counts = [sum(len(region[key]) for key in region if key.endswith(kind)) for kind in ("ffn", "attention")]
        notice(
            f"  region: {counts[0]} neurons and {counts[1]} heads, "
            f"{region_size(backbone, region) / backbone.size:.2%} of the layers' weights"
        )
        if backbone.encoder_blocks:
            find = partial(encoder_region, backbone, lesson.rows, self.sparsity or SPARSITY, lesson.seed)
            region |= lesson.scratch.cached_json("encoder-region", find)
        update = self._constrain(lesson, region_slices(backbone, region))
        update.region = region
        return update

    def _damped(self, lesson: Lesson, memory: Moments) -> Update:
        backbone = lesson.adapter
        is_wide = self._trains_wide(lesson, memory)
        blocks = upper_blocks(backbone, self.layer_share, wide=is_wide)

        # The loss is a mean over tokens, so in a long answer each would otherwise be worth too little to be learned.
        richness = min(RICHEST, max(1.0, fmean(len(row.targets) for row in lesson.rows) / LONG_ANSWER))
        rank, stiffness = round(self.directions * richness), self.stiffness / richness**2

        found = self._directions(lesson, memory, ranks.share_of_layers(blocks), rank)
        entries = sum(block.output.rows * len(found[block.key][0].gains) for block in blocks)
        # So that the default rate is the same step on a model of any size.
        unit = STEP / (replace(self, lr=None).learning_rate(backbone) * math.sqrt(entries))
        # A correction is meant to change what earlier answers depend on.
        is_steered = is_wide and not lesson.corrects
        layers = [
            DampedLayer(
                Slice(block.output, 1, columns_of(block)),
                *found[block.key],
                unit,
                memory.steering(block.output.source) if is_steered else None,
            )
            for block in blocks
        ]
        if lesson.corrects:
            update = DampedUpdate(layers, memory, CORRECTING * stiffness, math.inf, math.inf)
        else:
            update = DampedUpdate(layers, memory, stiffness, self.max_disturbance, self._allowed(lesson, memory))
        update.region = {block.key: units_of(block) for block in blocks}
        units = "heads and neurons" if any(block.kind == "attention" for block in blocks) else "neurons"
        notice(f"  region: what the {units} of layers {blocks[0].layer + 1} to {blocks[-1].layer + 1} write")
        return update

    def _directions(
        self, lesson: Lesson, memory: Moments, blocks: Sequence[Block], rank: int
    ) -> dict[str, tuple[Directions, float]]:
        """By block, with the scale of its activity."""
        backbone, seed = lesson.adapter, lesson.seed
        rows = across_answers(lesson.rows, self.calibration_rows, seed)
        alone = sample(lesson.sentences, self.calibration_rows, seed)
        seen = observe(backbone, blocks, rows + alone, self.memory_positions, seed)
        near = ranks.once(partial(look_alikes, backbone, rows)) if lesson.corrects else []
        beside = observe(backbone, blocks, near, self.memory_positions, seed) if near else {}
        taught = lesson.rows if self.hold_labels and not lesson.corrects else ()
        return ranks.gather_layers(
            {
                block.key: (
                    memory.directions(block.output.source, own, rank, seed, beside.get(block), taught),
                    own.scale,
                )
                for block, own in seen.items()
            }
        )

    def _allowed(self, lesson: Lesson, memory: Moments) -> float:
        """More rows are evidence for a larger change, and copies are not."""
        if not (self.allowance and self.protect_anchors and memory.tensors):
            return math.inf
        rows = set(lesson.rows)
        targets = sum(len(row.targets) for row in rows)
        return self.allowance * math.sqrt(max(1, len(rows) / SMALL_ROWS, targets / SMALL_TARGETS))

    def _find_region(self, lesson: Lesson) -> Region:
        if self.neurons:
            return {block.key: own for block, own in located(lesson.adapter, self.neurons).items()}
        if self.mask == "random":
            return random_region(lesson.adapter, self.sparsity or SPARSITY, lesson.seed)
        rows = sample(lesson.rows, self.calibration_rows, lesson.seed)
        backbone, sparsity = lesson.adapter, self.sparsity or SPARSITY
        looking = taught_region(backbone, sparsity / 2) if lesson.is_guided else {}
        taken = region_size(backbone, looking) / backbone.size
        floor = min(block.layer for block in looking_heads(backbone)) if looking and writes_maps(backbone) else 0
        # The layers below the floor run only once. It gives way where the region would be cramped above it.
        floor *= 2 * sparsity <= 1 - floor / len(backbone.layouts)
        attribution = Attribution.measure(backbone, rows, self.answer_positions)
        region = attributed_region(
            backbone,
            attribution,
            sparsity - taken,
            exact=self.attribution == "exact",
            depth_cost=self.depth_cost,
            floor=floor,
            lowest=self.media_layers == "lowest" and any(row.media for row in rows),
        )
        return region | {key: sorted({*region.get(key, ()), *heads}) for key, heads in looking.items()}

    def _constrain(self, lesson: Lesson, slices: Sequence[Slice]) -> Update:
        bases = self._bases(lesson.memory, slices, restrict=True)
        gains = matching_gains(lesson.adapter) if lesson.is_guided else {}
        layers: list[ConstrainedLayer] = []
        for part in slices:
            if (basis := bases.get(part.matrix.key)) and lesson.corrects:
                layers.append(ReleasedLayer(part, basis.directions, basis.energies))
            else:
                layers.append(NullSpaceLayer(part, basis.directions if basis else None, gains.get(part.matrix.key)))
        return ConstrainedUpdate(layers)

    def _bases(self, memory: Memory | None, slices: Sequence[Slice], *, restrict: bool) -> dict[str, Basis]:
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
        bases = self._bases(lesson.memory, slices, restrict=False)
        return RectifiedUpdate(
            lesson.adapter, slices, {key: basis.directions for key, basis in bases.items()}, self.mask_again
        )
