"""AGD20K's layout: pictures by action and object, with a map of where the action applies."""

import re
from pathlib import Path

from parsp_mm import Example, Source, register_format
from parsp_mm.errors import require

from .layouts import expecting, is_table, media_path, table_records, visible_files


@register_format("agd20k")
def read_agd20k(source: Source) -> list[Example]:
    """A `testset` folder or the one above it. Only test images have maps, so divide them with `#0-70%`."""
    source.check(options=["subset"])
    if is_table(source):
        return [_from_table(where, row, Path(source.location).parent) for where, row in table_records(source)]
    given = Path(source.location).absolute()
    folder = given / "testset" if (given / "testset").is_dir() else given
    require((folder / "GT").is_dir(), f"{given}: expected the folders egocentric and GT here or in testset")
    images = {path.with_suffix(""): path for path in visible_files(folder / "egocentric", "*/*/*")}
    examples = []
    for truth in visible_files(folder / "GT", "*/*/*.png"):
        stem = folder / "egocentric" / truth.relative_to(folder / "GT").with_suffix("")
        require(stem in images, f"{truth}: its picture, {stem}.jpg, does not exist")
        # A stem such as knife_01_00000184 is one frame of one knife.
        group = re.sub(r"(_\d+)_\d+$", r"\1", stem.name)
        phrase = _phrase(stem.parent.parent.name, stem.parent.name)
        examples.append(Example(phrase, image=images[stem], heatmap=truth, group=group, origin=str(truth)))
    return examples


def _from_table(where: str, row: dict[str, str], folder: Path) -> Example:
    with expecting(where, "`image`, `action`, `object`, and a map as `heatmap`, `mask` or `gt`"):
        truth = row.get("heatmap") or row.get("mask") or row["gt"]
        image, heatmap = (media_path(where, cell, folder) for cell in (row["image"], truth))
        return Example(_phrase(row["action"], row["object"]), image=image, heatmap=heatmap, origin=where)


def _phrase(action: str, thing: str) -> str:
    return f"{action} the {thing}".replace("_", " ")
