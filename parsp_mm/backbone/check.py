"""Prove an adapter by running it."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from parsp_mm.backbone import behaviour_checks, classifier_checks, layout_checks
from parsp_mm.backbone.adapter import Adapter
from parsp_mm.backbone.batches import Encoded
from parsp_mm.backbone.classifier_adapter import ClassifierAdapter
from parsp_mm.backbone.layout import AdapterError
from parsp_mm.backbone.loading import bind, load_skeleton, load_weights, unregistered
from parsp_mm.console import notice

Check = Callable[[Adapter, Sequence[Encoded]], None]

QUICK: dict[str, Check] = {
    "the lens reproduces the logits": layout_checks.lens_gives_logits,
    "units add up to their block's output": layout_checks.units_add_up,
    "blocks reach the residual stream": layout_checks.blocks_reach_residual,
    "a unit's slices are its own": layout_checks.slices_are_own,
}
THOROUGH: dict[str, Check] = {
    "batched equals single": behaviour_checks.batched_equals_single,
    "a constrained step keeps both promises": behaviour_checks.step_keeps_promises,
    "merged equals unmerged": behaviour_checks.merged_equals_unmerged,
    "the saved model reloads": behaviour_checks.saved_model_reloads,
}
QUICK_FOR_CLASSIFIERS: dict[str, Check] = {
    "each layer is a matrix over its patches": classifier_checks.matrices_act_on_patches,
    "batched equals single": classifier_checks.pictures_are_independent,
}
THOROUGH_FOR_CLASSIFIERS: dict[str, Check] = {"the saved model reloads": classifier_checks.saved_classifier_reloads}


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
        model, processor = load_weights(str(model), skeleton.auto_class, "auto", device), skeleton.processor
    fitted = bind(adapter, model, processor)
    with fitted.evaluating(), classifier_checks.with_trial_head(fitted):
        rows = _rows_with_media(fitted)
        yield from _prove(fitted, _quick_checks(fitted), rows)
        _settle(fitted)
        yield from _prove(fitted, THOROUGH_FOR_CLASSIFIERS if fitted.task_heads else THOROUGH, rows)


def check_before_training(adapter: Adapter) -> None:
    # The layout shows as well on short rows of text.
    with classifier_checks.with_trial_head(adapter):
        list(_prove(adapter, _quick_checks(adapter), adapter.probe_rows()))
    _settle(adapter)


def _quick_checks(adapter: Adapter) -> dict[str, Check]:
    if adapter.task_heads:
        return QUICK_FOR_CLASSIFIERS | (QUICK if adapter.blocks else {})
    claim = f"cached {adapter.medium} features give the model's own logits"
    return QUICK | ({claim: behaviour_checks.cached_equals_own} if adapter.media_probes() else {})


def _rows_with_media(adapter: Adapter) -> list[Encoded]:
    media = [adapter.encode(example) for example in adapter.media_probes()]
    return [*media, adapter.probe_rows()[0]] if media else adapter.probe_rows()


def _prove(adapter: Adapter, checks: dict[str, Check], rows: Sequence[Encoded]) -> Iterator[str]:
    for claim, check in checks.items():
        try:
            check(adapter, rows)
        except AdapterError as error:
            if type(adapter) is Adapter:
                raise unregistered(adapter.model.config, error) from error
            raise
        yield claim


def _settle(adapter: Adapter) -> None:
    """Turn off the shortcuts that this model cannot take, and say what a user would not assume."""
    if type(adapter) is Adapter:
        notice(f"No adapter is registered for '{adapter.model.config.model_type}'; the standard layout fits it.")
    if count := sum(layout.routed_experts is not None for layout in adapter.layouts):
        notice(f"The routed experts of {count} layers have no module to hook: they stay frozen, except under `full`.")
    if isinstance(adapter, ClassifierAdapter) and (paths := adapter.unprotectable):
        notice(
            f"{len(paths)} convolutions are grouped or not plain, so no null space fits them: they stay frozen, "
            f"except where every weight trains ({', '.join(paths[:3])})."
        )
    if adapter.shares_prefixes and not behaviour_checks.can_share_prefixes(adapter, _rows_with_media(adapter)):
        adapter.shares_prefixes = False
        notice("This model cannot share prefixes between rows; it runs on padded batches, which is slower.")
