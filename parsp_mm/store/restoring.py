"""Rebuild a stored run's model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from parsp_mm.console import notice
from parsp_mm.errors import require, unknown
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.fingerprints import fingerprint
from parsp_mm.model.loading import at_revision, base_place, bind, load_skeleton, load_weights, tokenizer_fingerprint
from parsp_mm.model.wording import keep_wording
from parsp_mm.protection.deltas import Delta, from_tensors, merge
from parsp_mm.registry import split_file_reference
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import JOINED_MODEL, STARTING_ADAPTER, Learned, Setup, heads_file, update_file
from parsp_mm.store.summed import resume_summed

BASE = "base"
"""In place of a task: before any of them."""
# Resizing and resampling differ a little from one release of a library to the next.
PROCESSOR_TOLERANCE = 0.01


def require_consent(name: str, trust_code: bool) -> None:
    require(
        trust_code or split_file_reference(name) is None,
        f"this run names Python code ({name}). If you trust it, pass --trust-code (in Python: trust_code=True).",
    )


def load_base(run: RunFolder, model: str | Path | None, device: str, trust_code: bool) -> Backbone:
    """The model before any task; `model` says where it is if it has moved."""
    setup = run.record.setup
    require_consent(setup.adapter, trust_code)
    name = str((model and base_place(str(model))) or _joined_model(run) or setup.model)
    require(bool(name), f"{run.path} was made from a model in memory; say where it is saved, with --model or model=")
    place = name if model else at_revision(name, setup.revision)
    prompting = setup.prompting
    skeleton = load_skeleton(place, setup.adapter, setup.processor, **prompting)
    weights = load_weights(place, skeleton, setup.dtype, device, setup.seed, setup.quantization)
    require(
        fingerprint(weights) == (run.record.base.without_adapter or run.record.base.fingerprint),
        f"the base model has changed: '{name}' is not the one on which {run.path} was trained",
    )
    if setup.chat_template and getattr(skeleton.processor, "chat_template", None) != setup.chat_template:
        notice("The run goes on with the chat template that it recorded, which is not the base model's.")
    backbone = bind(type(skeleton.adapter), weights, skeleton.processor, **prompting)
    keep_wording(backbone, setup.wording)
    make_ready(backbone, setup)
    if run.record.base.without_adapter:
        merge(backbone.weights, from_tensors(run.tensors(STARTING_ADAPTER)))
    require(
        run.record.base.tokenizer in (None, tokenizer_fingerprint(backbone)),
        f"the tokenizer has changed: that of '{name}' is not the one with which {run.path} was trained",
    )
    found = backbone.processor_fingerprint() if run.record.base.processor else {}
    for kind, recorded in run.record.base.processor.items():
        require(
            np.allclose(found.get(kind, 0), recorded, rtol=PROCESSOR_TOLERANCE, atol=PROCESSOR_TOLERANCE),
            f"the processor has changed: that of '{name}' prepares {kind} files differently than {run.path} saw them",
        )
    if model and name == str(model):
        setup.model = str(Path(name).resolve()) if Path(name).is_dir() else name
    return backbone


def make_ready(backbone: Backbone, setup: Setup) -> None:
    """The settings that decide which weights a run's updates go to."""
    if setup.method.get("experts"):
        backbone.open_experts()
    if paths := setup.training.get("encoders"):
        backbone.open_encoders(paths)


def limit_rows(backbone: Backbone, max_tokens: int | None) -> None:
    if max_tokens != backbone.prompting.max_tokens:
        backbone.prompting = replace(backbone.prompting, max_tokens=max_tokens)
        vars(backbone).pop("prompter", None)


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
    if task == BASE and task not in names:
        return 0
    require(task in names, unknown("task", task, names))
    return names.index(task) + 1


def put_heads(run: RunFolder, backbone: Backbone, stage: int, *, verify: bool = True) -> None:
    if backbone.task_heads and stage:
        stored = run.tensors(heads_file(stage), verify=verify)
        require("values" in stored, f"{run.path}: {heads_file(stage)} holds no heads")
        backbone.task_heads.put(run.record.heads(stage), stored["values"])


def deltas_to_merge(run: RunFolder, backbone: Backbone, task: Learned, *, verify: bool = True) -> dict[str, Delta]:
    """It also readies the weights to add them up as they did. Tasks that were rounded come before all others."""
    if not task.was_rounded:
        backbone.keep_remainders()
    return from_tensors(run.tensors(update_file(task.stage), verify=verify))


def apply_updates(run: RunFolder, backbone: Backbone, stage: int) -> None:
    for task in run.record.tasks[resume_summed(run, backbone, stage) : stage]:
        merge(backbone.weights, deltas_to_merge(run, backbone, task))
    put_heads(run, backbone, stage)
    require(
        stage == 0 or backbone.fingerprint() == run.record.tasks[stage - 1].fingerprint,
        f"{run.path}: the stored updates do not give the weights that the run recorded; see `parsp audit`",
    )
