"""Checks of an image classifier. They run under a random head, since a model may have none yet."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from parsp_mm.backbone.adapter import Adapter
from parsp_mm.backbone.batches import Encoded
from parsp_mm.backbone.blocks import Matrix
from parsp_mm.backbone.layout import AdapterError
from parsp_mm.backbone.layout_checks import agree, answer_logits
from parsp_mm.backbone.loading import load_weights


@contextmanager
def with_trial_head(adapter: Adapter) -> Iterator[None]:
    with ExitStack() as undo:
        if (heads := adapter.task_heads) and not heads.layer.out_features:
            values = torch.randn(3, heads.layer.in_features + 1, generator=torch.Generator().manual_seed(0))
            undo.enter_context(heads.replaced([("a", "b", "c")], values, keep=False))
        yield


def matrices_act_on_patches(adapter: Adapter, rows: Sequence[Encoded]) -> None:
    fits: dict[str, bool] = {}

    def compare(matrix: Matrix, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        expected = nn.functional.linear(matrix.read(args[0]), matrix.weight.values, getattr(module, "bias", None))
        fits[matrix.key] = matrix.key not in fits and agree(adapter, matrix.written(output).float(), expected.float())

    with ExitStack() as hooks:
        for matrix in adapter.matrices:
            hooks.enter_context(matrix.module.register_forward_hook(partial(compare, matrix)))
        answer_logits(adapter, rows[:1])
    if wrong := [matrix.key for matrix in adapter.matrices if not fits.get(matrix.key)]:
        problem = f"{wrong[0].partition('.')[2]} does not run exactly once as a matrix on its input"
        raise AdapterError("`matrices`", problem, adapter.decoder_module)


def pictures_are_independent(adapter: Adapter, rows: Sequence[Encoded]) -> None:
    if not agree(adapter, answer_logits(adapter, rows)[:1], answer_logits(adapter, rows[:1])):
        raise AdapterError("`set_training`", "a picture's result depends on its batch", adapter.decoder_module)


def saved_classifier_reloads(adapter: Adapter, rows: Sequence[Encoded]) -> None:
    with TemporaryDirectory() as folder:
        adapter.save(Path(folder))
        model = load_weights(folder, adapter.auto_class, adapter.dtype_name, str(adapter.device))
        reloaded = type(adapter)(model, adapter.load_processor(folder, {}))
        if not agree(adapter, answer_logits(reloaded, rows), answer_logits(adapter, rows)):
            raise AdapterError("`auto_class`", "the saved model gives other logits when it is loaded", adapter.model)
