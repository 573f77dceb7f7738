"""Find a run's base model and data again after they have moved together with its folder."""

import os
from collections.abc import Sequence
from pathlib import Path

from parsp_mm.data.locations import Location
from parsp_mm.data.task import SPLITS
from parsp_mm.store.record import Record


def found_again(path: str, homes: Sequence[str], home: Path | None) -> str:
    if home is None or not Path(path).is_absolute():
        return path
    places = [path, *(os.path.normpath(home / os.path.relpath(path, old)) for old in reversed(homes))]
    return next((place for place in places if Location.parse(place).exists), path)


def follow_move(record: Record, home: Path) -> None:
    record.setup.model = found_again(record.setup.model, record.homes, home)
    for settings in (entry.settings for entry in record.entries):
        for split in (split for split in SPLITS if settings[split]):
            given = settings[split]
            paths = [found_again(path, record.homes, home) for path in ([given] if isinstance(given, str) else given)]
            settings[split] = paths[0] if isinstance(given, str) else paths
