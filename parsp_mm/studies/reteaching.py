"""A stored run's stream as a config, to teach it again."""

from types import SimpleNamespace
from typing import Any

from parsp_mm.errors import require
from parsp_mm.methods.method import make_method
from parsp_mm.registry import split_file_reference
from parsp_mm.store.folder import RunFolder
from parsp_mm.studies.config import Config


def config_of(run: RunFolder) -> dict[str, Any]:
    """Without what followed from the old base: its template, revision, type and default rate."""
    record, setup = run.record, run.record.setup
    for name in (setup.adapter, setup.method["name"]):
        require(not split_file_reference(name), f"this run names Python code ({name}); write a config that names it")
    anchors = [anchor for anchor in record.anchors if not anchor.is_default]
    for entry in (*anchors, *record.tasks):
        require(
            all(entry.settings[split] for split in entry.digests), f"the rows of '{entry.name}' were given in memory"
        )
    old_base: Any = SimpleNamespace(size=record.base.size)
    is_default = setup.method["lr"] == make_method(setup.method | {"lr": None}).learning_rate(old_base)
    return {
        **{key: getattr(setup, key) for key in ("seed", "system", "max_tokens", "training", "template_options")},
        **{key: value for key, value in (record.config or {}).items() if key in ("zero_shot", "scoring", "dtype")},
        "model": record.base.adapter or setup.model,
        "quantization": setup.quantization,
        "method": setup.method | ({"lr": None} if is_default else {}),
        "anchors": [anchor.settings for anchor in anchors],
        "tasks": [task.settings for task in record.tasks],
    }


def require_same_rows(config: Config, run: RunFolder) -> None:
    """A file that `--set` names in place of the recorded one is the user's choice."""
    entries = {entry.name: entry for entry in run.record.entries}
    for task in (task for task in (*config.anchors, *config.tasks) if task.name in entries):
        entry = entries[task.name]
        recorded = entry.task()
        for split, rows in entry.digests.items():
            require(
                task.settings()[split] != entry.settings[split] or recorded.digest(split) == rows,
                f"{entry.settings[split]} has changed since '{task.name}' was read from it. "
                "Restore it, or write a config that names the rows to teach.",
            )
