"""Prove an adapter by running it."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from parsp_mm.console import notice
from parsp_mm.model.adapter import Adapter
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Encoded
from parsp_mm.model.classifier_backbone import ClassifierBackbone
from parsp_mm.model.layout import AdapterError
from parsp_mm.model.loading import bind, load_skeleton, load_weights, unregistered
from parsp_mm.model.packing import exact_length
from parsp_mm.training.checks import behaviour, classifier, layout

Check = Callable[[Backbone, Sequence[Encoded]], None]

QUICK: dict[str, Check] = {
    "the lens reproduces the logits": layout.lens_gives_logits,
    "units add up to their block's output": layout.units_add_up,
    "blocks reach the residual stream": layout.blocks_reach_residual,
    "a unit's slices are its own": layout.slices_are_own,
}
THOROUGH: dict[str, Check] = {
    "batched equals single": behaviour.batched_equals_single,
    "a constrained step keeps both promises": behaviour.step_keeps_promises,
    "merged equals unmerged": behaviour.merged_equals_unmerged,
    "the saved model reloads": behaviour.saved_model_reloads,
}
QUICK_FOR_CLASSIFIERS: dict[str, Check] = {
    "each layer is a matrix over its patches": classifier.matrices_act_on_patches,
    "batched equals single": classifier.pictures_are_independent,
}
THOROUGH_FOR_CLASSIFIERS: dict[str, Check] = {"the saved model reloads": classifier.saved_classifier_reloads}


def check_adapter(
    model: Any, processor: Any = None, *, adapter: str | type[Adapter] = "auto", device: str = "auto"
) -> list[str]:
    """Run every check on a hub name, a folder, or a model with its processor. Returns what was proved.

    The first failure raises `ParspError`, naming the field to fix. The model is left as it was.
    """
    return list(run_checks(model, processor, adapter, device))


def run_checks(model: Any, processor: Any, adapter: str | type[Adapter], device: str) -> Iterator[str]:
    if isinstance(model, str | Path):
        skeleton = load_skeleton(str(model), adapter, {})
        model, processor = load_weights(str(model), skeleton, "auto", device), skeleton.processor
    fitted = bind(adapter, model, processor)
    fitted.open_experts()
    with fitted.evaluating(), classifier.with_trial_head(fitted):
        rows = _rows_with_media(fitted)
        yield from _prove(fitted, _quick_checks(fitted), rows)
        _settle(fitted)
        yield from _prove(fitted, THOROUGH_FOR_CLASSIFIERS if fitted.task_heads else THOROUGH, rows)


def check_before_training(backbone: Backbone) -> None:
    # The layout shows as well on short rows of text.
    with classifier.with_trial_head(backbone):
        list(_prove(backbone, _quick_checks(backbone), backbone.probe_rows()))
    _settle(backbone)


def _quick_checks(backbone: Backbone) -> dict[str, Check]:
    if backbone.task_heads:
        return QUICK_FOR_CLASSIFIERS | (QUICK if backbone.blocks else {})
    kinds = " and ".join(dict.fromkeys(example.files[0][0] for example in backbone.media_probes()))
    return QUICK | (
        {f"cached {kinds} features give the model's own logits": behaviour.cached_equals_own} if kinds else {}
    )


def _rows_with_media(backbone: Backbone) -> list[Encoded]:
    media = [backbone.encode(example) for example in backbone.media_probes()]
    return [*media, backbone.probe_rows()[0]] if media else backbone.probe_rows()


def _prove(backbone: Backbone, checks: dict[str, Check], rows: Sequence[Encoded]) -> Iterator[str]:
    for claim, check in checks.items():
        try:
            check(backbone, rows)
        except AdapterError as error:
            if type(backbone.adapter) is Adapter:
                raise unregistered(backbone.model.config, error) from error
            raise
        yield claim


def _settle(backbone: Backbone) -> None:
    """Turn off the shortcuts that this model cannot take, and say what a user would not assume."""
    if type(backbone.adapter) is Adapter:
        notice(f"No adapter is registered for '{backbone.model.config.model_type}'; the standard layout fits it.")
    if count := sum(layout.routed_experts is not None for layout in backbone.layouts):
        notice(f"The routed experts of {count} layers stay frozen, unless every weight trains.")
    if isinstance(backbone, ClassifierBackbone) and (paths := backbone.unprotectable):
        notice(
            f"{len(paths)} convolutions are grouped or not plain, so no null space fits them: they stay frozen, "
            f"except where every weight trains ({', '.join(paths[:3])})."
        )
    if backbone.shares_prefixes and not exact_length(backbone.config):
        notice('Prefixes are shared only under attn_implementation="sdpa"; this model runs on slower padded batches.')
    elif backbone.shares_prefixes and not behaviour.can_share_prefixes(backbone, _rows_with_media(backbone)):
        backbone.shares_prefixes = False
        notice("This model cannot share prefixes between rows; it runs on padded batches, which is slower.")
