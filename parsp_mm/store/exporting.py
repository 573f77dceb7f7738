"""Write a plain checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError

from parsp_mm import ranks
from parsp_mm.errors import ParspError, first_line, require
from parsp_mm.model.backbone import Backbone


def require_free(folder: Path) -> None:
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    require(is_free, f"{folder} exists and is not empty; export to a new folder")


def export_model(backbone: Backbone, folder: Path, notes: Mapping[str, str] = {}) -> None:
    """`notes` are further files' texts. The folder appears whole or not at all."""
    ranks.on_first(lambda: _write(backbone, folder.resolve(), notes))


def _write(backbone: Backbone, folder: Path, notes: Mapping[str, str]) -> None:
    require_free(folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as beside:
            backbone.save(Path(beside) / "model")
            for name, text in notes.items():
                (Path(beside) / "model" / name).write_text(text)
            if folder.exists():
                folder.rmdir()
            (Path(beside) / "model").rename(folder)
    except (OSError, SafetensorError) as error:
        raise ParspError(f"cannot write {folder}: {first_line(error)}") from error
