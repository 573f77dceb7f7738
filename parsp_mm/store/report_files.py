"""Which figures and tables in a folder a report wrote. They quote test rows, so they go when those do."""

import json
from collections.abc import Collection
from pathlib import Path

from parsp_mm.files import write_json
from parsp_mm.store.staging import MANIFEST, remove

PAGE = "report.html"
LIST = ".report.json"
FORMS = {"figures": ("png", "pdf", "svg"), "tables": ("csv", "md", "tex")}


def report_files(folder: Path) -> set[str]:
    if (folder / LIST).is_file():
        return {name + ending for name in json.loads((folder / LIST).read_bytes()) for ending in ("", ".partial")}
    # A run of format 4 or earlier has no list. Its report wrote each thing in all three forms.
    found = set()
    for place, forms in FORMS.items() if (folder / MANIFEST).is_file() else ():
        for first in (folder / place).glob(f"*.{forms[0]}"):
            names = {f"{place}/{first.stem}.{form}" for form in forms}
            found |= names if all((folder / name).is_file() for name in names) else set()
    return found


def make_room(folder: Path, names: Collection[str]) -> None:
    """For a report with these files. They are listed before they are written, so a kill leaves none unknown."""
    remove(folder, report_files(folder).difference(names))
    write_json(folder / LIST, sorted(names))
