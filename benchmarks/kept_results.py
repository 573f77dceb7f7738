"""A JSON file of results, a line for each."""

import json
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"


def read_results(file: Path) -> list[dict[str, Any]]:
    return list(json.loads(file.read_text("utf-8"))) if file.exists() else []


def keep_result(file: Path, identity: Mapping[str, Any], figures: Mapping[str, Any]) -> None:
    """In place of an earlier one of that identity."""
    others = [old for old in read_results(file) if not identity.items() <= old.items()]
    file.parent.mkdir(exist_ok=True)
    file.write_text("[\n" + ",\n".join(map(json.dumps, [*others, {**identity, **figures}])) + "\n]\n")


def current_commit() -> str:
    described = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(described, capture_output=True, text=True, cwd=Path(__file__).parent).stdout.strip()
