"""A config, checked: YAML's text becomes typed settings here, and every mistake is named by its key."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from inspect import signature
from pathlib import Path
from typing import Any, Literal, TypeVar, get_type_hints

from pydantic import TypeAdapter, ValidationError

from parsp_mm.data.boundaries import divided
from parsp_mm.data.task import SPLITS, Task, as_locations
from parsp_mm.errors import ParspError, naming, require, require_positive, unknown
from parsp_mm.registry import anchor_reference, formats, metrics
from parsp_mm.store.record import Setup, without_secrets
from parsp_mm.store.results import Scoring
from parsp_mm.studies.config_file import with_assignments

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Join:
    encoder: str
    """A speech encoder's checkpoint."""
    tasks: list[Any]
    """Their train rows are mixed to train the projector. Validation rows stop early, and test rows are scored."""
    frames_per_token: int = 4
    """Of the encoder's 50 a second."""
    pooling: Literal["stack", "peak"] = "stack"
    """Or `peak`: each channel's largest value less its mean. It classifies long clips well, and cannot transcribe."""
    epochs: int = 3
    """Of the projector's training."""
    batch_size: int = 8
    """Clips in a step."""
    lr: float = 1e-3
    """The projector's learning rate."""
    seed: int = 0
    """Apart from the run's, so that a grid's runs have one base model."""
    model: str = field(default="", init=False)
    """The config's own, which the joined one then replaces."""

    def __post_init__(self) -> None:
        require(bool(self.tasks), "tasks is empty")
        require_positive(self, "frames_per_token", "epochs", "batch_size", "lr")

    def identity(self) -> dict[str, Any]:
        # Without the default pooling, which earlier stamps lack.
        settings = {key: value for key, value in vars(self).items() if (key, value) != ("pooling", "stack")}
        return settings | {"tasks": [task.to_dict() | task.digests() for task in self.tasks]}


@dataclass(frozen=True, kw_only=True)
class Config:
    model: str
    """A hub name, a folder, or an untrained network such as `untrained:small-alexnet`."""
    tasks: list[Any]
    """What is learned, in order."""
    anchors: list[Any] = field(default_factory=list)
    """Tasks that are protected and scored, and never trained."""
    task_defaults: dict[str, Any] = field(default_factory=dict)
    """Keys for every task that does not set them. Anchors do not take them."""
    revision: str | None = None
    """A hub model's branch, tag or commit. The run records the commit."""
    adapter: str = "auto"
    """Or a registered name, or `my_file.py:MyAdapter`, which runs that file."""
    method: dict[str, Any] = field(default_factory=dict)
    """A method's name, or its keys."""
    training: dict[str, Any] = field(default_factory=dict)
    """The keys of the training loop."""
    seed: int = 0
    """Of everything random in the run."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`float32` or `bfloat16`. `auto` is the first on CPUs, and the second on GPUs that have it."""
    quantization: Literal["nf4"] | None = None
    """`nf4` holds the base in four bits, through bitsandbytes."""
    device: str = "auto"
    """Such as `cpu` or `cuda:1`. `spread` divides the layers among all GPUs."""
    system: str | None = None
    """A system prompt for rows that have none."""
    max_tokens: int | None = None
    """For a whole row: 2048 unless it is set, and at most the model's context."""
    processor: dict[str, Any] = field(default_factory=dict)
    """Options for the `from_pretrained` of the tokenizer or processor."""
    chat_template: str | None = None
    """A file with a template to use in place of the model's."""
    template_options: dict[str, Any] = field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`."""
    join: Any = None
    """Puts a speech encoder before `model`."""
    zero_shot: bool = True
    """Whether every task is scored before any training."""
    scoring: Scoring = "all"
    """`ends` scores a task only when it is learned and after the last one. `minimal` treats anchors so too."""
    notes: str | None = None
    """Printed under the closing table. `{out}` stands for the run folder."""
    given: Any = field(default=(), repr=False)
    """The dotted keys of `method` and `training` that were set, not left to their defaults."""

    def __post_init__(self) -> None:
        require(bool(self.tasks), "tasks is empty")
        require_positive(self, "max_tokens")

    @property
    def prompting(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("system", "max_tokens", "chat_template", "template_options")}

    def identity(self, known: Mapping[str, dict[str, str]] = {}) -> dict[str, Any]:
        """Data count by their content, so they may move. `known` has the digests of tasks that are not to be read."""
        settings = {item.name: getattr(self, item.name) for item in fields(self)}
        for key in ("anchors", "tasks"):
            settings[key] = [task.to_dict() | (known.get(task.name) or task.digests()) for task in settings[key]]
        settings["processor"] = without_secrets(self.processor)
        if self.join:
            settings |= {"model": self.join.model, "join": self.join.identity()}
        return {key: value for key, value in settings.items() if key not in ("task_defaults", "notes", "given")}


def typed(kind: type[T], given: object, where: str, hints: Mapping[str, Any] | None = None) -> T:
    """Build a settings dataclass from YAML, whose scalars are all text until a field's type says otherwise."""
    prefix = f"{where}: " if where else ""
    if not isinstance(given, Mapping):
        raise ParspError(f"{prefix}expected keys and values, found {given!r}")
    parameters = signature(kind).parameters
    types = get_type_hints(kind) | dict(hints or {})
    values = {}
    for key, value in given.items():
        require(key in parameters, prefix + unknown("key", key, parameters))
        # A key left empty keeps its default, unless None means something there.
        if value is None and not _admits_none(types[key]):
            continue
        try:
            values[key] = TypeAdapter(types[key]).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Input ")
            raise ParspError(f"{'.'.join(filter(None, (where, key)))} {problem} (found {value!r})") from None
    for name, parameter in parameters.items():
        require(name in values or parameter.default is not parameter.empty, f"{prefix}the key '{name}' is missing")
    with naming(where):
        return kind(**values)


def _admits_none(hint: Any) -> bool:
    return type(None) in getattr(hint, "__args__", ())


def parse_task(given: object, where: str, folder: Path) -> Task:
    task = typed(Task, given, where, dict.fromkeys(SPLITS, str | list[str] | None))
    with naming(where):
        metrics.get(task.metric)
        formats.get(task.format or "auto")
    if task.dataset:
        return replace(task, dataset=_local_or_hub(task.dataset, folder))
    paths: dict[str, Any] = {
        split: [str(folder / Path(path).expanduser()) for path in as_locations(rows)]
        for split in SPLITS
        if (rows := getattr(task, split))
    }
    return replace(task, **{split: some[0] if len(some) == 1 else some for split, some in paths.items()})


def parse_config(raw: Mapping[str, Any], folder: Path) -> Config:
    """Check the keys; `folder` is what paths are relative to. Only rows to be divided are read yet."""
    # Here, since they bring in torch, which reading a task's rows does not need.
    from parsp_mm.methods.method import method_class
    from parsp_mm.model.templates import read_template
    from parsp_mm.training.loop import Training

    require("given" not in raw, "unknown key 'given'")
    config = typed(Config, raw, "")
    settings = dict(config.method)
    name = anchor_reference(str(settings.pop("name", None) or "parsp"), folder)
    tasks = [
        parse_task(config.task_defaults | task if isinstance(task, dict) else task, f"tasks.{index}", folder)
        for index, task in enumerate(config.tasks)
    ]
    tasks = [part for task in tasks for part in divided(task)]
    anchors = [parse_task(anchor, f"anchors.{index}", folder) for index, anchor in enumerate(config.anchors)]
    names = [task.name for task in (*anchors, *tasks)]
    for task in (*anchors, *tasks):
        require(names.count(task.name) == 1, f"two tasks or anchors are named '{task.name}'")
        require(bool(task.train or task.test), f"'{task.name}' has neither train nor test rows")
    for task in tasks:
        require(bool(task.train), f"task '{task.name}' has no train rows")
    return replace(
        config,
        model=_local_or_hub(config.model, folder),
        join=_parse_join(config, folder) if config.join else None,
        adapter=anchor_reference(config.adapter, folder),
        method={"name": name, **typed(method_class(name), settings, "method").to_dict()},
        training=asdict(typed(Training, config.training, "training")),
        chat_template=read_template(config.chat_template and folder / Path(config.chat_template).expanduser()),
        given=tuple(f"{part}.{key}" for part in ("method", "training") for key in getattr(config, part)),
        tasks=tasks,
        anchors=anchors,
    )


def _parse_join(config: Config, folder: Path) -> Join:
    join = typed(Join, config.join, "join")
    tasks = [parse_task(task, f"join.tasks.{index}", folder) for index, task in enumerate(join.tasks)]
    for task in tasks:
        require(bool(task.train), f"join: task '{task.name}' has no train rows")
    join = replace(join, encoder=_local_or_hub(join.encoder, folder), tasks=tasks)
    object.__setattr__(join, "model", _local_or_hub(config.model, folder))
    return join


def _local_or_hub(name: str, folder: Path) -> str:
    path = folder / Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() or name.startswith((".", "~")) else name


def changed_settings(setup: Setup, assignments: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any], int | None]:
    """A stored run's method, training and max_tokens under `--set`."""
    from parsp_mm.methods.method import method_class
    from parsp_mm.training.loop import Training

    raw = with_assignments({"method": dict(setup.method), "training": setup.training}, assignments)
    require(raw["method"].pop("name") == setup.method["name"], "method.name cannot change within a run")
    method = typed(method_class(setup.method["name"]), raw["method"], "method").to_dict()
    limit = typed(Config, {"model": "", "tasks": [""], "max_tokens": raw.get("max_tokens")}, "").max_tokens
    return method, asdict(typed(Training, raw["training"], "training")), limit
