"""Small pictures stored as one array with their labels, as CIFAR's are: `.npz`, its binary and its Python version."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parsp_mm import Example, ParspError, Source, register_format
from parsp_mm.data.media.images import image_file
from parsp_mm.errors import first_line, require

from .files import read_bytes, read_text
from .layouts import expecting
from .plain_pickles import read_plain_pickle

SIDE = 32
PIXELS = ("images", "data")
LABELS = ("fine_labels", "labels")
NAMES = ("fine_label_names", "label_names")
MOST_BYTES = 2**34


@register_format("image-arrays")
def read_image_arrays(source: Source) -> list[Example]:
    from PIL import Image

    source.check()
    path = Path(source.location)
    arrays = {".npz": _from_npz, ".bin": _from_binary}.get(path.suffix.lower(), _from_pickle)(path)
    with expecting(path, "pictures as uint8 and a label for each"):
        pixels, labels = (np.asarray(_first(arrays, keys)) for keys in (PIXELS, LABELS))
        if pixels.ndim == 2:
            pixels = pixels.reshape(len(pixels), 3, SIDE, SIDE).transpose(0, 2, 3, 1)
        require(pixels.dtype == np.uint8, f"{path}: the pictures are {pixels.dtype}, not uint8")
        require(labels.shape == pixels.shape[:1], f"{path}: {len(pixels)} pictures have {labels.size} labels")
        names = dict(enumerate(next((arrays[key] for key in NAMES if key in arrays), ())))
        examples = []
        for number, (picture, label) in enumerate(zip(pixels, labels.tolist(), strict=True), start=1):
            where = f"{path}, row {number}"
            require(not names or label in names, f"{where}: the label {label} has no name")
            answer = str(names.get(label, label)).replace("_", " ")
            examples.append(Example("", answer, image=image_file(Image.fromarray(picture)), origin=where))
    return examples


def _first(arrays: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return arrays[next((key for key in keys if key in arrays), keys[0])]


def _from_npz(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(content := io.BytesIO(read_bytes(path))) as archive:
            size = sum(member.file_size for member in archive.infolist())
        require(size <= MOST_BYTES, f"{path}: unpacks to more than {MOST_BYTES // 2**30} GiB; use a folder of pictures")
        content.seek(0)
        with np.load(content, allow_pickle=False) as arrays:
            return {key: arrays[key] for key in (*PIXELS, *LABELS, *NAMES) if key in arrays}
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise ParspError(f"{path}: not a readable .npz file: {first_line(error)}") from None


def _from_binary(path: Path) -> dict[str, Any]:
    """A record of CIFAR-100 is its coarse label, its fine label, and the three planes."""
    content, size = np.frombuffer(read_bytes(path), np.uint8), 2 + 3 * SIDE**2
    require(len(content) % size == 0, f"{path}: cut short, or not CIFAR-100's binary version")
    records, names = content.reshape(-1, size), path.with_name("fine_label_names.txt")
    named = {"label_names": read_text(names).split()} if names.is_file() else {}
    return {"data": records[:, 2:], "labels": records[:, 1], **named}


def _from_pickle(path: Path) -> dict[str, Any]:
    meta = path.with_name("meta")
    with expecting(path, "CIFAR's Python version"):
        return {**read_plain_pickle(path), **(read_plain_pickle(meta) if meta.is_file() else {})}
