"""Phrases with boxes: RefCOCO, RefCOCO+ and RefCOCOg."""

import json
from pathlib import Path
from typing import Any

from parsp_mm import Example, Source, register_format
from parsp_mm.errors import naming, require, unknown

from .layouts import expecting, find_folder, is_table, json_value, media_path, table_records
from .plain_pickles import read_plain_pickle

IMAGE_FOLDERS = [
    f"{above}{below}train2014" for above in ("", "../") for below in ("", "images/", "images/mscoco/images/")
]


@register_format("refcoco")
def read_refcoco(source: Source) -> list[Example]:
    """`<folder>#<split>`, a row for each expression. The option `splits` chooses among `refs(<splits>).p`."""
    if is_table(source):
        source.check(options=["images", "subset"])
        return [example for where, row in table_records(source) for example in _from_hub(source, where, row)]
    folder = Path(source.location)
    instances = folder / "instances.json"
    with expecting(instances, "COCO's instances"):
        content = json_value(instances)
        boxes = {int(row["id"]): row["bbox"] for row in content["annotations"]}
        # A ref's own file name has an extra suffix.
        names = {int(row["id"]): row["file_name"] for row in content["images"]}
    path = _refs_file(folder, source.options.get("splits"))
    with expecting(path, "a list of refs"):
        refs = read_plain_pickle(path) if path.suffix == ".p" else json_value(path)
        splits = sorted({ref["split"] for ref in refs})
    source.check(options=["images", "splits"], parts=splits)
    require(bool(source.part), f"{folder}: name a split, as in {folder.name}#val. It has {', '.join(splits)}.")
    images = find_folder(source, folder, IMAGE_FOLDERS)
    examples = []
    for number, ref in enumerate(refs, start=1):
        if ref["split"] == source.part:
            with expecting(where := f"{path}, ref {number}", "a ref whose object and image are in instances.json"):
                box, image = _corners(boxes[int(ref["ann_id"])]), images / names[int(ref["image_id"])]
                examples += [_example(where, sentence["sent"], image, box) for sentence in ref["sentences"]]
    return examples


def _refs_file(folder: Path, wanted: str | None) -> Path:
    files = {path.stem[5:-1]: path for ending in ("json", "p") for path in folder.glob(f"refs(*).{ending}")}
    require(bool(files), f"{folder}: no refs(unc).p or refs(umd).p here")
    wanted = wanted or next((name for name in ("unc", "umd") if name in files), min(files))
    require(wanted in files, f"{folder}: {unknown('splits', wanted, files)}")
    return files[wanted]


def _from_hub(source: Source, where: str, row: Any) -> list[Example]:
    """Copies with pixels hold x, y, width and height; those with `captions` hold corners and name a COCO file."""
    with expecting(where, "`image`, `answer` and `bbox`, or `captions`, `raw_image_info` and `bbox`"):
        if "captions" not in row:
            image = media_path(where, row["image"], Path(source.location).parent)
            phrases = [row["answer"]] if isinstance(row["answer"], str) else row["answer"]
            return [_example(where, phrase, image, _corners(row["bbox"])) for phrase in phrases]
        require("images" in source.options, f"{where}: this copy has no pixels; set options.images to COCO's train2014")
        record = row["raw_image_info"]
        name = (json.loads(record) if isinstance(record, str) else record)["file_name"]
        image = Path(source.options["images"]).expanduser().absolute() / name
        return [_example(where, phrase, image, row["bbox"]) for phrase in row["captions"]]


def _corners(box: Any) -> tuple[float, ...]:
    x, y, width, height = map(float, box)
    return x, y, round(x + width, 6), round(y + height, 6)


def _example(where: str, phrase: str, image: Path, box: Any) -> Example:
    with naming(where):
        return Example(phrase.strip(), image=image, box=box, origin=where)
