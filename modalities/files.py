"""A file's bytes and text, unpacked, within limits that keep a small file from filling the memory."""

import re
from pathlib import Path
from zipfile import ZipFile

from fsspec.compression import compr
from fsspec.utils import infer_compression

from parsp_mm.data.text import decoded, task_encoding
from parsp_mm.errors import ParspError, first_line, require

MAX_BYTES = 2**32
ALWAYS_UNPACKED = 2**28
MAX_GROWTH = 100
CHUNK = 2**22


def check_growth(path: Path, unpacked: int) -> None:
    require(unpacked <= MAX_BYTES, f"{path} holds over {MAX_BYTES // 2**30} GiB; split it")
    require(
        unpacked <= max(ALWAYS_UNPACKED, MAX_GROWTH * path.stat().st_size),
        f"{path} unpacks to over {ALWAYS_UNPACKED // 2**20} MiB and over {MAX_GROWTH} times its size, which is the "
        "limit. If it really holds so much, save it as plain JSONL or CSV.",
    )


def check_archive(path: Path, content: ZipFile) -> None:
    """Python reads no more of a member than its header declares."""
    check_growth(path, sum(member.file_size for member in content.infolist()))


def read_bytes(path: Path) -> bytes:
    require(path.exists(), f"{path}: no such file")
    require(not path.is_dir(), f"{path} is a folder; name a file in it, or give its layout as `format`")
    try:
        if not is_compressed(path):
            check_growth(path, path.stat().st_size)
            return path.read_bytes()
        if path.suffix.lower() == ".zip":
            return _only_member(path)
        chunks: list[bytes] = []
        with path.open("rb") as file:
            unpacked = compr[infer_compression(path.name.lower())](file, mode="rb")
            while chunk := unpacked.read(CHUNK):
                check_growth(path, len(chunks) * CHUNK + len(chunk))
                chunks.append(chunk)
        return b"".join(chunks)
    except ParspError:
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        raise ParspError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or first_line(error)}") from error


def _only_member(path: Path) -> bytes:
    with ZipFile(path) as archive:
        check_archive(path, archive)
        names = [name for name in archive.namelist() if not name.endswith("/") and is_visible(Path(name))]
        require(len(names) == 1, f"{path} holds {len(names)} files, and must hold one; unpack it")
        return archive.read(names[0])


def is_visible(path: Path) -> bool:
    """Not what file managers, archivers and Office leave behind."""
    return not any(part.startswith((".", "__MACOSX", "~$")) for part in path.parts)


def is_compressed(path: Path) -> bool:
    return infer_compression(path.name.lower()) is not None


def ending_of(path: Path) -> str:
    return Path(path.stem if is_compressed(path) else path).suffix.lower().lstrip(".")


def read_text(path: Path) -> str:
    text = decoded(read_bytes(path), path, task_encoding.get())
    require("\0" not in text, f"{path}: not a text file; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text)
