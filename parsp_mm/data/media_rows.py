"""Check a row's media, complete what follows from them, and mirror them.

The decoders are imported only for rows that need them.
"""

import re
from dataclasses import replace
from pathlib import Path

from parsp_mm.console import notice
from parsp_mm.data.examples import Example
from parsp_mm.errors import naming, require

# Annotations are rounded, and often pass the edge by a fraction of a pixel.
PIXELS_BEYOND_EDGE = 1.5
SIDE = re.compile(r"\b(left|right)(?=\b|most|hand)", re.IGNORECASE)


def with_checked_media(example: Example) -> Example:
    if not (example.image or example.audio or example.messages or example.has_place):
        return example
    with naming(example.origin):
        for kind, path in example.files:
            if kind == "audio":
                from parsp_mm.data.media.sounds import duration

                duration(path)
            elif kind == "image":
                from parsp_mm.data.media.images import image_size

                image_size(path)
            else:
                from parsp_mm.data.media.videos import frame_count

                frame_count(path)
        if example.image:
            return _with_checked_image(example, example.image)
        require(not example.has_place, "a box, point or heatmap needs an image")
    return example


def _with_checked_image(example: Example, image: str | Path) -> Example:
    from parsp_mm.data.media.images import image_size

    width, height = size = image_size(image)
    if example.heatmap:
        from parsp_mm.data.media.heatmaps import strongest_part

        box, point = strongest_part(example.heatmap, size)
        example = replace(example, box=example.box or box, point=example.point or point)
    for name, place in (("box", example.box), ("point", example.point)):
        require(
            all(
                -PIXELS_BEYOND_EDGE <= value <= size[at % 2] + PIXELS_BEYOND_EDGE
                for at, value in enumerate(place or ())
            ),
            f"the {name} {list(place or ())} is outside its picture, {image}, which is {width} x {height} when upright",
        )
    if example.box:
        x1, y1, x2, y2 = example.box
        require(x1 < x2 and y1 < y2, f"the box {list(example.box)} is empty; give x1, y1, x2, y2, not width and height")
        require(max(example.box) > 1, f"the box {list(example.box)} is at most one pixel; give pixels, not fractions")
    return example


def without_long_clips(examples: list[Example], seconds: float, where: str) -> list[Example]:
    from parsp_mm.data.media.sounds import duration

    kept = [row for row in examples if all(kind != "audio" or duration(path) <= seconds for kind, path in row.files)]
    require(bool(kept), f"{where}: every clip is longer than max_seconds ({seconds:g})")
    if len(kept) < len(examples):
        notice(
            f"{where}: {len(examples) - len(kept)} of {len(examples)} clips last over {seconds:g} s and are left out"
        )
    return kept


def mirror_images(examples: list[Example]) -> list[Example]:
    """Each row with an image as in a mirror, where the English words for the sides change places."""
    from parsp_mm.data.media.images import image_size, mirrored_file

    files = {path: mirrored_file(path) for path in {one for row in examples for one in (row.image, row.heatmap) if one}}
    mirrored = []
    for row in examples:
        if row.image:
            width, box, point = image_size(row.image)[0], row.box, row.point
            changed = replace(
                row,
                prompt=_other_side(row.prompt),
                answer=_other_side(row.answer),
                answers=[_other_side(answer) for answer in row.answers],
                image=files[row.image],
                heatmap=files[row.heatmap] if row.heatmap else None,
                box=box and (width - box[2], box[1], width - box[0], box[3]),
                point=point and (width - point[0], point[1]),
                origin=f"{row.origin}, mirrored",
            )
            mirrored.append(changed)
    return mirrored


def _other_side(text: str) -> str:
    def swap(found: re.Match[str]) -> str:
        other = "right" if found[0].lower() == "left" else "left"
        return other.upper() if found[0].isupper() else other.title() if found[0].istitle() else other

    return SIDE.sub(swap, text)
