"""The contract of a continual-learning method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Literal, Self, get_args

from torch import Tensor, nn

from parsp_mm import ranks
from parsp_mm.errors import ModelError, from_settings, require, require_positive, unknown
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.kept_prompts import KeptPrompts
from parsp_mm.protection.deltas import Delta
from parsp_mm.protection.memory import Memory
from parsp_mm.protection.objectives import Objective
from parsp_mm.protection.updates import Backward, Update
from parsp_mm.registry import methods
from parsp_mm.scratch import Scratch

REFERENCE_SIZE = 106e6
"""Entries in the layers' matrices of the model on which the reference rates were chosen."""

REGION = "region"
NULL_SPACE = "null space"
DISTURBANCE = "bounded disturbance"

Optimiser = Literal["adamw", "sgd"]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """What a method asks of our own loop."""

    least_steps: int = 0
    """Unless the epochs are set."""
    most_steps: int = 0
    """Up to which those epochs are run again while the rows are not learned."""
    targets_per_step: int | None = None
    """Unless the batch size is set."""
    margin: float = 0.0
    """The lead, in nats, that each token of a short answer is trained to have."""


@dataclass(frozen=True, kw_only=True)
class Lesson:
    """What a method may look at when a task begins."""

    adapter: Backbone
    """The model, bound to its adapter."""
    rows: Sequence[Encoded]
    seed: int
    memory: Memory | None = None
    scratch: Scratch = field(default_factory=Scratch)
    """For slow results that should outlive an interruption."""
    earlier_deltas: Callable[[], Iterable[Mapping[str, Delta]]] = tuple
    """Reads each earlier task's deltas, by weight key."""
    kept_apart: Mapping[str, Tensor] = field(default_factory=dict)
    """What the last task's update kept apart from the weights."""
    corrects: bool = False
    """Whether the rows overrule what is remembered."""
    sentences: Sequence[Encoded] = ()
    """Of the documents among the rows, which will be trained on their own too."""
    chosen_objective: Objective | None = None
    kept_prompts: KeptPrompts | None = None
    has_starting_adapter: bool = False

    @property
    def objective(self) -> Objective:
        return self.chosen_objective or Objective(self.adapter)


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A method is a frozen dataclass whose fields are its config keys. It holds no state."""

    lr: float | None = None
    """By default it falls with the model's size, by a power law. Only the small end has been tried."""
    replay: float = 0.0
    """The share of each task's training rows to store and mix into later tasks. Media must stay where they are."""
    optimiser: Optimiser = "adamw"
    """Or `sgd`, without momentum."""

    reference_lr: ClassVar[float] = 1e-4
    lr_exponent: ClassVar[float] = 0.5
    fixed_keys: ClassVar[tuple[str, ...]] = ()
    """Those that cannot change within a run, since they shape what it has stored."""
    unmergeable: ClassVar[str] = ""
    """Why there is no plain export, if there is none."""
    takes_quantised: ClassVar[bool] = False
    """Whether it trains beside the weights, never in them."""
    takes_sharded: ClassVar[bool] = False
    takes_encoders: ClassVar[bool] = False
    """Whether it trains the towers and projectors that `training.encoders` names."""

    def __post_init__(self) -> None:
        require_positive(self, "lr")
        require(0 <= self.replay <= 1, f"replay must be a share from 0 to 1, not {self.replay}")
        require(self.optimiser in get_args(Optimiser), unknown("optimiser", self.optimiser, get_args(Optimiser)))

    def check(self, backbone: Backbone) -> None:  # noqa: B027
        """Refuse a model that this method cannot serve. It may have no weights yet."""

    def check_settings(self, skeleton: Backbone, training: Mapping[str, Any]) -> None:
        """`check`, and the keys that mean nothing for this model. Open encoders would change that, and come later."""
        self.check(skeleton)
        if not training["encoders"]:
            self.settled(skeleton).require_use_of(training)

    def require_use_of(self, training: Mapping[str, Any]) -> None:  # noqa: B027
        """Refuse a key of the training loop that this method would ignore."""

    def require_fit_for(self, quantization: str | None = None, encoders: Sequence[str] = ()) -> None:
        require(self.takes_sharded or not ranks.is_sharded(), "only parsp runs on a sharded model; launch without FSDP")
        require(self.takes_encoders or not encoders, "this method takes no training.encoders; parsp, lora and full do")
        require(
            self.takes_quantised or not quantization,
            "this method trains the weights themselves, so it takes no quantization; parsp and lora do",
        )

    def settled(self, backbone: Backbone) -> Self:
        """With every default that depends on the model written out, as a run records it."""
        return replace(self, lr=self.learning_rate(backbone))

    def takes(self, objective: Objective, memory: Memory | None) -> bool:
        """Otherwise the rows are trained plainly."""
        return not objective.memorises

    def schedule(self, objective: Objective) -> Schedule:
        return Schedule()

    @property
    def writes_own_anchor(self) -> bool:
        return False

    @abstractmethod
    def begin(self, lesson: Lesson) -> Update:
        """Decide what this task trains."""

    @property
    def promises(self) -> tuple[str, ...]:
        """What the audit holds the method to."""
        return ()

    @property
    def protects_anchors(self) -> bool:
        return False

    @property
    def reservoir(self) -> int:
        """How many old rows are kept for `rehearse`."""
        return 0

    @property
    def keeps_rows(self) -> bool:
        return bool(self.replay or self.reservoir)

    def rehearse(
        self, backward: Backward, rows: list[Encoded], old: list[Encoded], parameters: Sequence[nn.Parameter]
    ) -> Tensor:
        """One step's gradient, given as many rows from the reservoir as new ones."""
        return backward(rows + old)

    def trained_weights(self, backbone: Backbone) -> int:
        """About how many one task trains, for the estimate of memory."""
        return sum(weight.parameter.numel() for weight in backbone.weights.values())

    def changed_weights(self, backbone: Backbone) -> int:
        """How many a whole run may change, for the same estimate."""
        return backbone.size

    def new_memory(self) -> Memory | None:
        """None: the method remembers nothing of old tasks."""
        return None

    def capacity(self, memory: Memory) -> dict[str, dict[str, float]]:
        return {}

    def coverage(self, memory: Memory) -> list[float]:
        """For each of the tasks last remembered, the share of its energy that is protected now."""
        return []

    def answering(self, backbone: Backbone, kept_apart: Mapping[str, Tensor]) -> AbstractContextManager[object]:
        """Puts what was kept apart on the model, while it is scored or asked."""
        return nullcontext()

    def require_mergeable(self) -> None:
        require(
            not self.unmergeable,
            f"this method cannot be merged into a plain checkpoint: {self.unmergeable}. "
            "Use the run through `parsp ask`, `parsp eval` or `Learner.load`.",
        )

    def learning_rate(self, backbone: Backbone) -> float:
        scaled = self.reference_lr * min(1.0, REFERENCE_SIZE / backbone.size) ** self.lr_exponent
        return self.lr or float(f"{scaled:.2g}")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def require_units(backbone: Backbone) -> None:
    if not backbone.blocks:
        raise ModelError(
            "this method works on the neurons and heads of transformer layers, and the model offers none; "
            "gpm, gpcns and their kin take any classifier"
        )


def method_class(name: str) -> type[Method]:
    found: type[Method] = methods.load(name)
    require(isinstance(found, type) and issubclass(found, Method), f"{name} is not a subclass of Method")
    return found


def make_method(settings: Mapping[str, Any]) -> Method:
    """From `{"name": ..., "setting": ...}`."""
    given = dict(settings)
    chosen = method_class(given.pop("name", "parsp"))
    return from_settings(chosen, given, "method")
