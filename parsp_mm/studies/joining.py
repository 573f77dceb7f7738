"""Make a model that listens: join an encoder to a language model, and train only the projector between them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from parsp_mm.console import notice, without_library_bars
from parsp_mm.data.task import SPLITS, Task
from parsp_mm.errors import require
from parsp_mm.hashing import derive_seed, digest
from parsp_mm.methods.baselines.full import Full
from parsp_mm.model.evaluation import mean_score, score_rows
from parsp_mm.model.loading import bind, load_config, load_skeleton, load_weights, loading
from parsp_mm.model.media_backbone import MediaBackbone
from parsp_mm.protection.objectives import Objective
from parsp_mm.protection.updates import DirectUpdate, seeded
from parsp_mm.registry import joiners
from parsp_mm.scratch import Scratch
from parsp_mm.store.exporting import export, require_free
from parsp_mm.store.record import JOINED_MODEL
from parsp_mm.studies.config import Config
from parsp_mm.training.checks.check import check_before_training
from parsp_mm.training.loop import TaskTrainer, Training
from parsp_mm.training.workspace import Workspace

STAMP = "joined-from.txt"


def takes_media(config: Config) -> bool:
    return isinstance(load_skeleton(config.model, config.adapter, config.processor), MediaBackbone)


def with_joined_model(config: Config, out: Path, others: Sequence[Task] = ()) -> Config:
    """The config on the model that its `join` describes, which is made inside `out` unless it is there already."""
    if config.join is None or takes_media(config):
        return config
    folder = out.resolve() / JOINED_MODEL
    join_model(config, folder, others)
    return replace(config, model=str(folder), adapter="auto", processor={})


def join_model(config: Config, folder: Path, others: Sequence[Task] = ()) -> None:
    """The rows of the config's tasks and of `others` are checked against the model before its projector trains."""
    join = config.join
    require(join is not None, "the config has no `join`")
    assert join is not None
    config.identity()
    stamp = digest(join.identity())
    if (folder / STAMP).is_file():
        require(
            (folder / STAMP).read_text() == stamp, f"{folder} was joined under other settings; choose another folder"
        )
        return notice(f"Using the joined model in {folder}")
    require_free(folder)
    joiner = joiners.get(load_config(join.encoder).model_type)
    skeleton = load_skeleton(config.model, config.adapter, config.processor)
    require(not skeleton.frozen_encoders, f"'{config.model}' has an encoder already; join a plain language model")
    weights = load_weights(config.model, skeleton, "float32", config.device)
    language = bind(config.adapter, weights, skeleton.processor)
    check_before_training(language)
    with (
        loading(join.encoder, "encoder"),
        without_library_bars(),
        seeded(derive_seed(join.seed, "projector"), language.device),
    ):
        joined, start_projector = joiner(join.encoder, language, join.frames_per_token, join.pooling)
    backbone = MediaBackbone(joined, **config.prompting)
    backbone.shares_prefixes = language.shares_prefixes
    workspace = Workspace()
    for task in (*join.tasks, *config.anchors, *config.tasks, *others):
        for split in SPLITS:
            workspace.encode(backbone, task, split)

    notice(f"Joining {join.encoder} to {config.model}")
    rows, validation = (
        [row for task in join.tasks for row in workspace.encode(backbone, task, split)] for split in SPLITS[:2]
    )
    require(all(row.media for row in rows), "join: every train row needs a clip, or it teaches the projector nothing")
    backbone.prepare([*rows, *validation])
    backbone.model.requires_grad_(False)
    with seeded(derive_seed(join.seed, "start"), backbone.device):
        projector = start_projector(backbone.features(row.media[0].medium) for row in rows)
    trainer = TaskTrainer(
        name="the projector",
        backbone=backbone,
        method=Full(),
        update=DirectUpdate(backbone, []),
        settings=Training(epochs=join.epochs, batch_size=join.batch_size),
        lr=join.lr,
        seed=join.seed,
        scratch=Scratch(),
        logs=folder,
        objective=Objective(backbone),
    )
    trainer.train(list(projector.requires_grad_().parameters()), rows, validation)
    for task in (task for task in join.tasks if task.test):
        scored = score_rows(backbone, task, workspace.encode(backbone, task, "test"), Scratch())
        notice(f"  {task.name}: {mean_score(scored):.4g} ({task.metric})")
    export(backbone.save, folder, {STAMP: stamp})
