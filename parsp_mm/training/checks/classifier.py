"""Checks of an image classifier. They run under a random head, since a model may have none yet."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.blocks import Matrix
from parsp_mm.model.layout import AdapterError
from parsp_mm.model.loading import bind, load_weights
from parsp_mm.training.checks.layout import agree, answer_logits


@contextmanager
def with_trial_head(backbone: Backbone) -> Iterator[None]:
    with ExitStack() as undo:
        if (heads := backbone.task_heads) and not heads.layer.out_features:
            values = torch.randn(3, heads.layer.in_features + 1, generator=torch.Generator().manual_seed(0))
            undo.enter_context(heads.replaced([("a", "b", "c")], values, keep=False))
        yield


def matrices_act_on_patches(backbone: Backbone, rows: Sequence[Encoded]) -> None:
    fits: dict[str, bool] = {}

    def compare(matrix: Matrix, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        expected = nn.functional.linear(matrix.read(args[0]), matrix.weight.values, getattr(module, "bias", None))
        fits[matrix.key] = matrix.key not in fits and agree(backbone, matrix.written(output).float(), expected.float())

    with ExitStack() as hooks:
        for matrix in backbone.matrices:
            hooks.enter_context(matrix.module.register_forward_hook(partial(compare, matrix)))
        answer_logits(backbone, rows[:1])
    if wrong := [matrix.key for matrix in backbone.matrices if not fits.get(matrix.key)]:
        problem = f"{wrong[0].partition('.')[2]} does not run exactly once as a matrix on its input"
        raise AdapterError("`decoder`", problem, backbone.decoder_module)


def pictures_are_independent(backbone: Backbone, rows: Sequence[Encoded]) -> None:
    if not agree(backbone, answer_logits(backbone, rows)[:1], answer_logits(backbone, rows[:1])):
        raise AdapterError("`decoder`", "a picture's result depends on its batch", backbone.decoder_module)


def saved_classifier_reloads(backbone: Backbone, rows: Sequence[Encoded]) -> None:
    with TemporaryDirectory() as folder:
        backbone.save(Path(folder))
        model = load_weights(folder, backbone, backbone.dtype_name, str(backbone.device))
        reloaded = bind(type(backbone.adapter), model, backbone.load_processor(folder, {}))
        if not agree(backbone, answer_logits(reloaded, rows), answer_logits(backbone, rows)):
            raise AdapterError("`auto_class`", "the saved model gives other logits when it is loaded", backbone.model)
