"""Complete a record of an earlier format with what its release took for granted. The values here never change."""

from typing import Any

TRAINING: dict[str, Any] = {
    "dropout": True,
    "rows_per_medium": 1,
    "undo_depth": 2,
    "round_each_task": True,
    "drift_target": None,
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
IN_HALVES = {"smolvlm-halves": "smolvlm", "llava-halves": "llava"}
"""These adapters differed only in their wording, which a run records."""


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format"] < 4:
        _make_explicit(stored)
    if stored["format"] < 5:
        _leave_format_4(stored)
    return stored


def _leave_format_4(stored: dict[str, Any]) -> None:
    setup, config = stored["setup"], stored.get("config") or {}
    for place in (setup, *stored["tasks"]):
        # Its memory lacks what the newer defaults read.
        if place["method"].get("projection") == "damped":
            place["method"] = {"breadth": "narrow", "hold_outputs": False} | place["method"]
    setup["prompt_rule"] = 1
    setup["adapter"] = IN_HALVES.get(setup["adapter"], setup["adapter"])
    if config.get("adapter") in IN_HALVES:
        config["adapter"] = "auto"
    planned = [*config.get("anchors", ()), *config.get("tasks", ())]
    for settings in (*planned, *(entry["settings"] for entry in (*stored["anchors"], *stored["tasks"]))):
        settings.pop("reading", None)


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
