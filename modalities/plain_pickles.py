"""Read a pickle that holds plain data. One that names any class or function is refused, so nothing in it can run."""

import io
import pickle
from pathlib import Path
from typing import Any

from parsp_mm import ParspError
from parsp_mm.errors import first_line

from .records import read_bytes


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and only lists, dicts, text and numbers are admitted")


def read_plain_pickle(path: Path) -> Any:
    content = read_bytes(path)
    try:
        # Python 2 wrote its strings without an encoding.
        return _PlainUnpickler(io.BytesIO(content), encoding="latin1").load()
    except Exception as error:  # The module documents no closed list.
        raise ParspError(f"{path}: not read: {first_line(error)}") from None
