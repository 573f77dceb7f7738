"""Write an export's folder, whole or not at all."""

import json
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from parsp_mm import ranks
from parsp_mm.errors import ParspError, first_line, require

STAGING = ".parsp-export"
"""Inside the folder, which may be a mount point."""
MOVING = "moving.json"
# Nothing loads a folder without one of these, so they come last.
DECISIVE = ("config.json", "adapter_config.json")


def require_free(folder: Path) -> None:
    """What a killed export left behind does not count."""
    ours = {"lost+found", STAGING, *_half_moved(folder)}
    is_free = not folder.exists() or (folder.is_dir() and all(one.name in ours for one in folder.iterdir()))
    require(is_free, f"{folder} exists and is not empty; export to a new folder")


def export(save: Callable[[Path], None], folder: Path, notes: Mapping[str, str]) -> None:
    """`notes` are further files' texts. `save` may keep work in progress beside the folder that it is given."""
    ranks.on_first(lambda: _write(save, folder.resolve(), notes))


def _write(save: Callable[[Path], None], folder: Path, notes: Mapping[str, str]) -> None:
    require_free(folder)
    existed, staging = folder.exists(), folder / STAGING
    try:
        staging.mkdir(parents=True, exist_ok=True)
        with FileLock(staging / "lock", timeout=0):
            try:
                _clear(folder)
                _stage(save, written := staging / "work" / "model", notes)
                _move(written, folder)
            finally:
                _clear(folder)
    except Timeout:
        raise ParspError(f"another process is exporting to {folder}") from None
    except ParspError:
        _leave(folder, existed=existed)
        raise
    except Exception as error:  # The tokenizers library reports a full disk as a bare Exception.
        _leave(folder, existed=existed)
        raise ParspError(f"cannot write {folder}: {first_line(error)}") from error
    _leave(folder, existed=True)


def _stage(save: Callable[[Path], None], written: Path, notes: Mapping[str, str]) -> None:
    written.mkdir(parents=True)
    save(written)
    for name, text in notes.items():
        (written / name).write_text(text, "utf-8")
    # safetensors makes its files private, and a server often runs as another user.
    (usual := written.with_name("usual")).touch()
    for file in written.glob("*.safetensors"):
        shutil.copymode(usual, file)


def _move(written: Path, folder: Path) -> None:
    parts = sorted(written.iterdir(), key=lambda file: file.name in DECISIVE)
    (listing := folder / STAGING / MOVING).write_text(json.dumps([part.name for part in parts]))
    for part in parts:
        part.rename(folder / part.name)
    listing.unlink()


def _half_moved(folder: Path) -> list[str]:
    with suppress(OSError, ValueError, TypeError):
        listed = json.loads((folder / STAGING / MOVING).read_text())
        return [one.name for one in folder.iterdir() if one.name in listed]
    return []


def _clear(folder: Path) -> None:
    for part in (folder / name for name in _half_moved(folder)):
        shutil.rmtree(part) if part.is_dir() else part.unlink()
    (folder / STAGING / MOVING).unlink(missing_ok=True)
    shutil.rmtree(folder / STAGING / "work", ignore_errors=True)


def _leave(folder: Path, *, existed: bool) -> None:
    shutil.rmtree(folder / STAGING, ignore_errors=True)
    if not existed:
        with suppress(OSError):
            folder.rmdir()
