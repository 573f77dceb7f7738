"""Complete a record of an earlier format with what its release took for granted. The values here never change."""

from collections.abc import Collection
from typing import Any

from parsp_mm.registry import adapters

TRAINING: dict[str, Any] = {
    "dropout": True,
    "rows_per_medium": 1,
    "undo_depth": 2,
    "round_each_task": True,
    "drift_budget": None,
    "looking_weight": 0.0,
    "encoders": [],
    "sentences": False,
    "skip_mislabelled": False,
}
PARSP = {
    "projection": "hard",
    "experts": False,
    "depth_cost": 0.0,
    "media_layers": "attributed",
    "source": "activations",
    "gradient_rows": 64,
    "coverage_target": None,
    "memory_budget_gb": 4.0,
}
METHODS: dict[str, dict[str, Any]] = {
    "parsp": PARSP,
    "parsp-paper": PARSP,
    "o-lora": {"form": "simple"},
    "data": {"form": "simple"},
}
TASK: dict[str, Any] = {
    **dict.fromkeys(["train", "validation", "test", "format", "dataset", "lr", "epochs", "max_seconds"]),
    **dict.fromkeys(
        f"max_{what}" for what in ("train_rows", "validation_rows", "test_rows", "text_tokens", "new_tokens")
    ),
    "metric": "accuracy",
    "columns": {},
    "options": {},
    "instruction": "",
    "choices": [],
    "classes": [],
    "ignore_columns": [],
    "encoding": None,
    "corrects": False,
    "find_boundaries": False,
    "stretch": None,
    "mirror": False,
    "cut": "middle",
}
RATES_FOR_SIZE = 106e6
RATES = {
    **dict.fromkeys(["parsp", "parsp-paper"], (1e-3, 0.85)),
    **dict.fromkeys(["lora", "o-lora", "data"], (1e-3, 0.4)),
    **dict.fromkeys(["full", "osf", "multitask", "er-res", "a-gem"], (3e-5, 0.25)),
    **dict.fromkeys(["gpm", "sgp", "trgp", "owm", "gpcns", "gpm+gpcns", "sgp+gpcns", "trgp+gpcns"], (0.05, 0.5)),
    "adam-nscl": (1e-4, 0.5),
}
"""At that size or below, and the power by which each fell with size."""
DEFAULT_ANCHORS = ("built-in general prompts", "the model's own conversations")
SIMPLE_DATA = {"low_rank": 2, "high_rank": 8, "components": 2, "orthogonality": 0.1}
IGNORED_WHEN_DAMPED = {"weight_decay": 0.0, "max_grad_norm": 1.0}
REMOVED_FROM_PARSP = ("breadth", "hold_labels", "hold_outputs", "allowance")
REMOVED_FROM_TRAINING = ("round_each_task", "drift_target")
OF_DAMPED = ("layer_share", "directions", "stiffness", "margin", "max_disturbance")
SAME_MEANING = {"directions": 128, "margin": 8.0}
"""The damped keys whose values carry over, unless they were these defaults."""
BATCH_SIZE = 8
WIDE_SHARE = 0.5


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format"] < 4:
        _make_explicit(stored)
    if stored["format"] < 5:
        _leave_format_4(stored)
    return stored


def _leave_format_4(stored: dict[str, Any]) -> None:
    setup, config = stored["setup"], stored.get("config") or {}
    _give_each_step_its_settings(stored)
    for at, task in enumerate(stored["tasks"]):
        if task["region"] == "as before":
            task["region"] = stored["tasks"][at - 1]["region"]
        if task["method"]["name"] == "parsp" and task["method"]["projection"] == "damped":
            task["residual_bound"] = task["method"]["max_disturbance"]
        task["was_rounded"] = setup["training"]["round_each_task"]
        task["doubted_rows"] = task.get("skipped_rows", [])
        # It held answers in clear. The rows that it set apart are marked in the predictions.
        task.pop("overrules", None)
        task.pop("drift_is_incidental", None)
    for anchor in stored["anchors"]:
        anchor["is_default"] = anchor["settings"]["name"] in DEFAULT_ANCHORS
    stored["has_begun"] = bool(stored["tasks"]) or "base-answers.safetensors" in stored["files"]
    for place in (setup, stored["first_settings"], *stored["anchors"], *stored["tasks"]):
        place["method"] = _method_of_format_5(place["method"])
    for place in filter(None, (setup, config, stored["first_settings"], *stored["anchors"], *stored["tasks"])):
        # Skipping was the default, so nobody is known to have asked for it.
        training = place["training"] | {"skip_mislabelled": False}
        if setup["method"].get("projection") == "damped":
            is_default = place is not config and training["batch_size"] == BATCH_SIZE
            training |= IGNORED_WHEN_DAMPED | ({"batch_size": None} if is_default else {})
        place["training"] = _without(training, REMOVED_FROM_TRAINING)
    setup["prompt_rule"] = 1
    # Two adapters differed from the plain ones only in their wording, which a run records.
    if setup["adapter"].endswith("-halves") and setup["adapter"] not in adapters.entries():
        setup["adapter"] = setup["adapter"].removesuffix("-halves")
        config |= {"adapter": "auto"} if config else {}
    planned = [*config.get("anchors", ()), *config.get("tasks", ())]
    for settings in (*planned, *(entry["settings"] for entry in (*stored["anchors"], *stored["tasks"]))):
        settings.pop("reading", None)
    for entry in (*stored["anchors"], *stored["tasks"]):
        entry["settings"]["objective"] = "auto"


def _give_each_step_its_settings(stored: dict[str, Any]) -> None:
    """Anchors recorded none, and nor did the start. They get those of the nearest task."""
    setup, tasks = stored["setup"], stored["tasks"]
    for task in tasks:
        task["training"] = task["training"] or setup["training"]
        task.setdefault("max_tokens", setup["max_tokens"])

    def settings_at(stage: int) -> dict[str, Any]:
        nearest = tasks[max(stage - 1, 0)] if tasks else setup
        return {key: nearest[key] for key in ("method", "training", "max_tokens")}

    stored["first_settings"] = settings_at(0)
    for anchor in stored["anchors"]:
        anchor |= settings_at(anchor["stage"])


def _method_of_format_5(method: dict[str, Any]) -> dict[str, Any]:
    if method["name"] in ("o-lora", "data"):
        sizes = SIMPLE_DATA if method["name"] == "data" and method["form"] == "simple" else {}
        return sizes | {key: value for key, value in method.items() if key != "form" and value is not None}
    if method["name"] not in ("parsp", "parsp-paper"):
        return dict(method)
    kept = _without(method, (*REMOVED_FROM_PARSP, *OF_DAMPED))
    if method["projection"] != "damped":
        return kept
    # Imported late, since it needs torch.
    from parsp_mm.methods.parsp import DAMPED_KEYS, Parsp

    # Prices and bounds were in other units, so they become today's defaults.
    kept |= {key: getattr(Parsp, key) for key in DAMPED_KEYS}
    kept |= {key: method[key] for key, usual in SAME_MEANING.items() if method[key] != usual}
    is_wide = method.get("breadth", "narrow") != "narrow"
    return kept | {"layer_share": max(method["layer_share"], WIDE_SHARE * is_wide)}


def _without(settings: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def _make_explicit(stored: dict[str, Any]) -> None:
    setup = stored["setup"]
    for place in filter(None, (setup, stored.get("config"))):
        place["training"] = TRAINING | place["training"]
        place["method"] = {"optimiser": "adamw", **METHODS.get(setup["method"]["name"], {}), **place["method"]}
    if setup["method"]["lr"] is None and setup["method"]["name"] in RATES:
        rate, power = RATES[setup["method"]["name"]]
        setup["method"]["lr"] = float(f"{rate * min(1.0, RATES_FOR_SIZE / stored['base']['size']) ** power:.2g}")
    for entry in (*stored["anchors"], *stored["tasks"]):
        entry["settings"] = TASK | entry["settings"]
    for anchor in stored["anchors"]:
        scored = (stage for stage, scores in enumerate(stored["scores"]) if anchor["settings"]["name"] in scores)
        anchor["stage"] = next(scored, 0)
    for stage, task in enumerate(stored["tasks"], start=1):
        task["stage"] = stage
        task["method"], task["training"] = dict(setup["method"]), dict(setup["training"]) if task["lr"] else None
