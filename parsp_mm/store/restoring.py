"""Rebuild a stored run's model."""

from pathlib import Path

from parsp_mm.errors import require, unknown
from parsp_mm.hashing import fingerprint
from parsp_mm.methods.method import make_method
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.loading import bind, load_skeleton, load_weights
from parsp_mm.model.wording import keep_wording
from parsp_mm.protection.deltas import from_tensors, merge
from parsp_mm.registry import split_file_reference
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import JOINED_MODEL, apart_file, heads_file, update_file


def require_consent(name: str, trust_code: bool) -> None:
    require(
        trust_code or split_file_reference(name) is None,
        f"this run names Python code ({name}). If you trust it, pass --trust-code (in Python: trust_code=True).",
    )


def load_base(run: RunFolder, model: str | Path | None, device: str, trust_code: bool) -> Backbone:
    """The model before any task; `model` says where it is if it has moved."""
    setup = run.record.setup
    require_consent(setup.adapter, trust_code)
    name = str(model or _joined_model(run) or setup.model)
    require(bool(name), f"{run.path} was made from a model in memory; say where it is saved, with --model or model=")
    prompting = {"system": setup.system, "max_tokens": setup.max_tokens}
    skeleton = load_skeleton(name, setup.adapter, setup.processor, **prompting)
    weights = load_weights(name, skeleton.auto_class, setup.dtype, device, setup.seed)
    require(
        fingerprint(weights) == run.record.base.fingerprint,
        f"the base model has changed: '{name}' is not the one on which {run.path} was trained",
    )
    backbone = bind(type(skeleton.adapter), weights, skeleton.processor, **prompting)
    keep_wording(backbone, setup.wording)
    return backbone


def _joined_model(run: RunFolder) -> Path | None:
    """It moves with the run."""
    if run.path is None or Path(run.record.setup.model).name != JOINED_MODEL:
        return None
    return next(
        (place / JOINED_MODEL for place in (run.path, run.path.parent) if (place / JOINED_MODEL).is_dir()), None
    )


def stage_after(run: RunFolder, task: str | None) -> int:
    names = [entry.name for entry in run.record.tasks]
    if task is None:
        return len(names)
    require(task in names, unknown("task", task, names))
    return names.index(task) + 1


def load_after(folder: Path, task: str | None, model: str | None, device: str, trust_code: bool) -> Backbone:
    """The plain model as it was after a task, by default the last."""
    run = RunFolder.open(folder)
    stage = stage_after(run, task)
    if run.has(apart_file(stage)):
        require_consent(run.record.setup.method["name"], trust_code)
        make_method(run.record.setup.method).require_mergeable()
    backbone = load_base(run, model, device, trust_code)
    apply_updates(run, backbone, stage)
    return backbone


def put_heads(run: RunFolder, backbone: Backbone, stage: int, *, verify: bool = True) -> None:
    if backbone.task_heads and stage:
        stored = run.tensors(heads_file(stage), verify=verify)
        require("values" in stored, f"{run.path}: {heads_file(stage)} holds no heads")
        backbone.task_heads.put(run.record.heads(stage), stored["values"])


def apply_updates(run: RunFolder, backbone: Backbone, stage: int) -> None:
    for earlier in range(1, stage + 1):
        merge(backbone.weights, from_tensors(run.tensors(update_file(earlier))))
    put_heads(run, backbone, stage)
    require(
        stage == 0 or fingerprint(backbone.model) == run.record.tasks[stage - 1].fingerprint,
        f"{run.path}: the stored updates do not give the weights that the run recorded; see `parsp audit`",
    )
