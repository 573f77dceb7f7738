"""The small files of an export, from which a server learns how to prompt the model and where to stop."""

import json
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.utils.hub import cached_file

from parsp_mm.model.backbone import BOOKKEEPING, Backbone
from parsp_mm.model.media_adapter import PROCESSOR_FILES

# transformers does not write it, and some converters need it.
SENTENCEPIECE = "tokenizer.model"
OF_THE_FILES = (*BOOKKEEPING, "torch_dtype", "quantization_config", "auto_map")


def save_processor(backbone: Backbone, folder: Path, revision: str | None) -> None:
    """With the run's settings in its template."""
    processor, tokenizer = backbone.processor, backbone.prompter.tokenizer
    with ExitStack() as undo:
        for holder in (processor, tokenizer):
            undo.callback(setattr, holder, "chat_template", holder.chat_template)
            holder.chat_template = backbone.exported_template(backbone.prompter.served_template)
        processor.save_pretrained(folder)
    backbone.greedy_config.save_pretrained(folder)
    # A model with towers that was taught text alone still needs its processor to be served.
    for name in (SENTENCEPIECE, *(PROCESSOR_FILES if processor is tokenizer else ())):
        if not (folder / name).exists() and (found := _of_base(tokenizer.name_or_path, name, revision)):
            shutil.copyfile(found, folder / name)


def complete_config(backbone: Backbone, folder: Path, revision: str | None) -> None:
    """For the programs that read a checkpoint's config without transformers."""
    if published := _of_base(backbone.model.name_or_path, "config.json", revision):
        _spell_as(Path(published), folder)

    def change(config: dict[str, Any]) -> None:
        for part in (config, config.get("text_config") or {}):
            part.update({key: 0 for key in backbone.unloaded_layers if key in part})
            # Some read only the older keys.
            if "rope_theta" in (rope := part.get("rope_parameters") or {}):
                part["rope_theta"] = rope["rope_theta"]
                if rope.get("rope_type", "default") != "default":
                    part["rope_scaling"] = rope

    edit_json(folder / "config.json", change)


def _spell_as(published: Path, folder: Path) -> None:
    """transformers renames keys and values as it loads them, and other programs know only the publisher's."""

    def overlay(config: dict[str, Any], other: dict[str, Any]) -> None:
        for key, value in other.items():
            if isinstance(value, dict) and isinstance(config.get(key), dict):
                overlay(config[key], value)
            elif key not in OF_THE_FILES:
                config[key] = value

    def meaning() -> dict[str, Any]:
        return dict(AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict())

    path = folder / "config.json"
    saved, meant = path.read_bytes(), meaning()
    edit_json(path, lambda config: overlay(config, json.loads(published.read_bytes())))
    # The run's model may be a part of the published one, or changed in memory.
    with suppress(Exception):
        if meaning() == meant:
            return
    path.write_bytes(saved)


def edit_json(path: Path, change: Callable[[dict[str, Any]], None]) -> None:
    change(content := json.loads(path.read_text("utf-8")))
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _of_base(base: str, name: str, revision: str | None) -> str | None:
    if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
        return None
    quietly = dict.fromkeys(
        (f"_raise_exceptions_for_{what}" for what in ("missing_entries", "connection_errors", "gated_repo")), False
    )
    return cached_file(base, name, revision=revision, **quietly)
