"""Pictures with named objects, as COCO, Pascal VOC and YOLO keep them."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import yaml

from parsp_mm import Example, ParspError, Source, register_format
from parsp_mm.console import notice
from parsp_mm.errors import first_line, naming, require, unknown

from .files import read_bytes, read_text
from .label_folders import KINDS
from .layouts import expecting, find_folder, is_on, json_value, media_path, visible_files

OPTIONS = ("names", "several")
Found = tuple[Example, bool]
"""An object, and whether it can be asked for. A crowd cannot, but it keeps others of its kind from being alone."""


def _rows(source: Source, objects: Iterable[Found]) -> list[Example]:
    """A name alone cannot say which of several is meant. With the option `several`, the prompt counts from the left."""
    objects, wanted = list(objects), source.options.get("names") or ()
    for name in (wanted := [wanted] if isinstance(wanted, str) else wanted):
        known = {row.prompt for row, _ in objects}
        require(name in known, f"{source.location}: {unknown('name', name, known)}")
    alike: dict[object, list[Found]] = {}
    for row, is_plain in (objects := [found for found in objects if not wanted or found[0].prompt in wanted]):
        alike.setdefault((row.image, row.prompt), []).append((row, is_plain))
    rows = []
    for row in (row for row, is_plain in objects if is_plain):
        if len(group := alike[row.image, row.prompt]) == 1:
            rows.append(row)
        elif is_on(source, "several") and all(is_plain for _, is_plain in group):
            place = sorted((one for one, _ in group), key=lambda one: one.box or ()).index(row) + 1
            rows.append(replace(row, prompt=f"{row.prompt} ({place} of {len(group)} from the left)"))
    if left_out := len(objects) - len(rows):
        notice(
            f"{source.location}: {left_out} of {len(objects)} objects are left out, as crowds, marked difficult or "
            "not alone of their kind. The option several: true asks for the last by their order."
        )
    return rows


def _object(where: str, name: str, image: Path, box: Iterable[float]) -> Example:
    with naming(where):
        return Example(name.strip(), image=image, box=tuple(round(edge, 6) for edge in box), origin=where)  # type: ignore[arg-type]


@register_format("coco")
def read_coco(source: Source) -> list[Example]:
    """An instances file."""
    source.check(options=["images", *OPTIONS])
    path = Path(source.location)
    split = path.stem.rpartition("_")[2]
    images = find_folder(source, path.parent, [f"../{split}", f"../images/{split}", split, "images", "../images", "."])
    with expecting(path, "COCO's `images`, `annotations` and `categories`"):
        content = json_value(path)
        names = {row["id"]: row["file_name"] for row in content["images"]}
        categories = {row["id"]: row["name"] for row in content["categories"]}
        annotations = list(content["annotations"])
    objects = []
    for number, row in enumerate(annotations, start=1):
        with expecting(where := f"{path}, annotation {number}", "a `bbox`, and a listed image and category"):
            (x, y, width, height), image = map(float, row["bbox"]), media_path(where, names[row["image_id"]], images)
            found = _object(where, categories[row["category_id"]], image, (x, y, x + width, y + height))
            objects.append((found, str(row.get("iscrowd", 0)) in ("0", "0.0", "False")))
    return _rows(source, objects)


@register_format("voc")
def read_voc(source: Source) -> list[Example]:
    """A folder with `Annotations` and `JPEGImages`, or with their files. A part names a list in `ImageSets/Main`."""
    folder = Path(source.location).absolute()
    lists = {path.stem: path for path in folder.glob("ImageSets/Main/*.txt")}
    source.check(options=["images", *OPTIONS], parts=lists)
    files = visible_files(folder / "Annotations" if (folder / "Annotations").is_dir() else folder, "*.[xX][mM][lL]")
    if source.part:
        names = [line.split()[0] for line in read_text(lists[source.part]).splitlines() if line.strip()]
        files = [folder / "Annotations" / f"{name}.xml" for name in names]
    pictures = _pictures(images := find_folder(source, folder, ["JPEGImages", "images", "../JPEGImages", "."]))
    objects = []
    for path in files:
        try:
            root = ElementTree.fromstring(read_bytes(path))
        except ElementTree.ParseError as error:
            raise ParspError(f"{path}: not valid XML: {error}") from None
        image = pictures.get(Path(path.stem)) or media_path(str(path), root.findtext("filename", path.stem), images)
        for number, one in enumerate(root.findall("object"), start=1):
            with expecting(where := f"{path}, object {number}", "a `name` and a `bndbox`"):
                x1, y1, x2, y2 = (float(one.findtext(f"bndbox/{key}", "")) for key in ("xmin", "ymin", "xmax", "ymax"))
                # VOC counts pixels from 1, and includes the last.
                found = _object(where, one.findtext("name", ""), image, (max(0, x1 - 1), max(0, y1 - 1), x2, y2))
                objects.append((found, one.findtext("difficult", "0").strip() != "1"))
    return _rows(source, objects)


@register_format("yolo")
def read_yolo(source: Source) -> list[Example]:
    """A `data.yaml`, with `#train`, `#val` or `#test`. Its `download` is never run."""
    from parsp_mm.data.media.images import image_size

    path = Path(source.location).absolute()
    with expecting(path := path / "data.yaml" if path.is_dir() else path, "`names`, and a folder for each split"):
        try:
            settings = yaml.load(read_text(path), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ParspError(f"{path}: not valid YAML: {first_line(error)}") from None
        source.check(
            options=["images", *OPTIONS], parts=[part for part in ("train", "val", "test") if part in settings]
        )
        listed, split = settings["names"], settings[source.part or "train"]
        names = {int(key): name for key, name in (listed.items() if isinstance(listed, dict) else enumerate(listed))}
        # Exports often name their folders from one level further down.
        usual = [str(Path(settings.get("path") or ".") / split), split, split.removeprefix("../")]
    images = find_folder(source, path.parent, usual)
    labels = Path("/labels/".join(f"{images}/".rsplit("/images/", 1)))
    pictures, objects = _pictures(images), []
    for file in (file for file in visible_files(labels, "**/*.txt") if file.name != "classes.txt"):
        image = pictures.get(file.relative_to(labels).with_suffix(""))
        if image is None:
            raise ParspError(f"{file}: {images} has no picture of that name")
        for number, line in enumerate(read_text(file).splitlines(), start=1):
            with expecting(where := f"{file}, line {number}", "a listed class, and a box or an outline in shares"):
                if line.strip():
                    box = _yolo_box([float(word) for word in line.split()[1:]], image_size(image))
                    objects.append((_object(where, names[int(line.split()[0])], image, box), True))
    return _rows(source, objects)


def _yolo_box(shares: list[float], size: tuple[int, int]) -> list[float]:
    if len(shares) < 6:
        x, y, width, height, *_confidence = shares
        shares = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    return [pick(shares[axis::2]) * size[axis] for pick in (min, max) for axis in (0, 1)]


def _pictures(folder: Path) -> dict[Path, Path]:
    """By their paths in it, without endings."""
    files = (path for path in visible_files(folder, "**/*") if KINDS.get(path.suffix.lower()) == "image")
    return {path.relative_to(folder).with_suffix(""): path for path in files}
