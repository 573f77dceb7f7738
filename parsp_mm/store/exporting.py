"""Write an export's folder, whole or not at all."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from parsp_mm import ranks
from parsp_mm.errors import ParspError, first_line, require


def require_free(folder: Path) -> None:
    is_free = not folder.exists() or (folder.is_dir() and all(one.name == "lost+found" for one in folder.iterdir()))
    require(is_free, f"{folder} exists and is not empty; export to a new folder")


def export(save: Callable[[Path], None], folder: Path, notes: Mapping[str, str]) -> None:
    """`notes` are further files' texts."""
    ranks.on_first(lambda: _write(save, folder.resolve(), notes))


def _write(save: Callable[[Path], None], folder: Path, notes: Mapping[str, str]) -> None:
    require_free(folder)
    # A folder that exists may be a mount point, which cannot be replaced, and whose parent is another disk.
    existed = folder.exists()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder if existed else folder.parent, prefix=f".{folder.name}-") as beside:
            (written := Path(beside) / "model").mkdir()
            save(written)
            for name, text in notes.items():
                (written / name).write_text(text, "utf-8")
            # safetensors makes its files private, and a server often runs as another user.
            (usual := Path(beside) / "usual").touch()
            for file in written.glob("*.safetensors"):
                shutil.copymode(usual, file)
            # Without its config, which comes last, nothing loads half of an export.
            for part in sorted(written.iterdir(), key=lambda file: "config" in file.name) if existed else ():
                part.rename(folder / part.name)
            if not existed:
                written.rename(folder)
    except ParspError:
        raise
    except Exception as error:  # The tokenizers library reports a full disk as a bare Exception.
        raise ParspError(f"cannot write {folder}: {first_line(error)}") from error
