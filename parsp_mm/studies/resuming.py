"""A run is its history, not its config: the past is fixed, and whatever is not yet learned can change."""

import json
from dataclasses import replace
from typing import Any

from parsp_mm.data.locations import Location
from parsp_mm.data.task import SPLITS, Task, as_locations
from parsp_mm.errors import require
from parsp_mm.methods.method import method_class
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.record import Record
from parsp_mm.studies.config import Config

# They change where or how a run is computed, not what it gives.
FREE_TO_CHANGE = ("device", "training.log_with", "training.gradient_checkpointing", "training.undo_depth")
FOR_TASKS_TO_COME = ("method", "training", "max_tokens", "zero_shot", "scoring")


def going_on(config: Config, run: RunFolder) -> Config:
    """The config with the run's recorded settings wherever it sets none. Refuses one that would change the past."""
    record, stored = run.record, run.record.config
    require(stored is not None, f"{run.path} holds a run that no config made; choose another folder")
    assert stored is not None
    entries = {entry.name: entry for entry in record.entries}
    is_finished = all(task.name in entries for task in (*config.anchors, *config.tasks))
    identity = config.identity({name: entry.digests for name, entry in entries.items()})
    changes = _changes_to_past(config, record)
    for key in identity.keys() - {"anchors", "tasks", "method", "training"}:
        # The weights' fingerprint says whether a model in another place is the same.
        has_moved = key == "model" and (not is_finished or config.model == record.setup.model)
        if not has_moved and (is_finished or key not in FOR_TASKS_TO_COME):
            changes += differences(stored.get(key), identity[key], key)
    recorded = {}
    for part in ("method", "training"):
        own = getattr(record.setup, part)
        given = {
            key: value for key, value in identity[part].items() if f"{part}.{key}" in config.given or key == "name"
        }
        given = {key: value for key, value in given.items() if value != stored[part].get(key, own.get(key))}
        recorded[part] = own | given
        fixed = ("name", *method_class(config.method["name"]).fixed_keys)
        held = {key: value for key, value in given.items() if is_finished or (part == "method" and key in fixed)}
        changes += differences(own, own | held, part)
    require(
        not changes,
        f"{run.path} holds a run of another config: {'; '.join(sorted(changes)[:5])}. "
        "Choose another folder, or add a task with `parsp learn`.",
    )
    return replace(config, **recorded)


def is_at_hand(task: Task, split: str) -> bool:
    paths = as_locations(getattr(task, split))
    return bool(task.dataset) or all(Location.parse(path).exists for path in paths)


def _without_paths(task: Task) -> Any:
    return json.loads(json.dumps(task.settings())) | dict.fromkeys(SPLITS)


def _changes_to_past(config: Config, record: Record) -> list[str]:
    changes = []
    for part in ("anchors", "tasks"):
        tasks, entries = getattr(config, part), {entry.name: entry for entry in getattr(record, part)}
        planned = [one["name"] for one in (record.config or {})[part] if one["name"] in entries]
        if (names := [task.name for task in tasks if task.name in planned]) != planned:
            changes.append(f"the {part} so far were {', '.join(planned)}, and are now {', '.join(names) or 'none'}")
        for at, task in enumerate(tasks):
            if entry := entries.get(task.name):
                changes += differences(_without_paths(entry.task()), _without_paths(task), f"{part}.{at}")
                for split in (split for split in SPLITS if is_at_hand(task, split)):
                    if (task.digest(split) if task.rows(split) else None) != entry.digests.get(split):
                        changes.append(f"the rows of {part}.{at}.{split} have changed")
    return changes


def differences(stored: Any, given: Any, key: str = "") -> list[str]:
    """Where two identities differ, by dotted key."""
    if key in FREE_TO_CHANGE or stored == given or (stored is None and given == {}):
        return []
    if isinstance(stored, list | tuple) and isinstance(given, list | tuple):
        if len(stored) != len(given):
            return [f"{key} had {len(stored)} entries and now has {len(given)}"]
        stored, given = dict(enumerate(stored)), dict(enumerate(given))
    if isinstance(stored, dict) and isinstance(given, dict):
        # Another method or task differs in everything; its name says it all.
        names = ["name"] if stored.get("name") != given.get("name") else stored | given
        keys = {name: f"{key}.{name}".lstrip(".") for name in names}
        return [found for name in names for found in differences(stored.get(name), given.get(name), keys[name])]
    if key.rpartition(".")[2] in SPLITS:
        return [f"the rows of {key} have changed"]
    return [f"{key} was {stored!r} and is now {given!r}"]
