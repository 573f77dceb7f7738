"""Read a pickle that holds plain data. Nothing that it names is imported or run."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from parsp_mm import ParspError
from parsp_mm.errors import first_line

from .files import read_bytes

ARRAY_PARTS = {("numpy.core.multiarray", "_reconstruct"), ("numpy", "ndarray"), ("numpy", "dtype")}


class _ByteArray:
    """Stands in for each of NumPy's parts, and only holds what it is given."""

    def __init__(self, *_: Any) -> None:
        self._state: Any = None

    def __setstate__(self, state: Any) -> None:
        self._state = state

    def __array__(self, *_: Any, **__: Any) -> Any:
        _, shape, _, is_by_column, content = self._state
        content = content.encode("latin1") if isinstance(content, str) else content
        return np.frombuffer(content, np.uint8).reshape(shape, order="F" if is_by_column else "C")


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module.replace("._core.", ".core."), name) in ARRAY_PARTS:
            return _ByteArray
        raise pickle.UnpicklingError(f"it names {module}.{name}, and only lists, dicts, text and numbers are admitted")


def read_plain_pickle(path: Path) -> Any:
    content = read_bytes(path)
    try:
        # Python 2 wrote its strings without an encoding.
        return _PlainUnpickler(io.BytesIO(content), encoding="latin1").load()
    except Exception as error:  # The module documents no closed list.
        raise ParspError(f"{path}: not read: {first_line(error)}") from None
