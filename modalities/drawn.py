"""Synthetic pictures: coloured shapes for the demo, and digits for the probe."""

import random
from typing import Any

from parsp_mm import Example, Source, register_format
from parsp_mm.errors import require

from .layouts import is_on
from .speech import DIGITS

COLOURS = ("red", "green", "blue", "yellow")
SHAPES = ("circle", "square", "triangle")
PICTURES = 24
WIDTH, HEIGHT, RADIUS = 320, 240, 54


@register_format("drawn-shapes")
def read_drawn_shapes(source: Source) -> list[Example]:
    """`#questions` or `#boxes`, both on the same pictures. No file is read."""
    parts = {"questions": _questions, "boxes": _boxes}
    source.check(parts=parts)
    require(bool(source.part), f"drawn-shapes: name a part: {', '.join(parts)}")
    return [
        Example(**row, image=image, group=str(number), origin=f"drawn picture {number}")
        for number, (image, figures) in enumerate(map(_draw, range(PICTURES)))
        for row in parts[source.part](figures)
    ]


def _draw(number: int) -> tuple[Any, list[dict[str, Any]]]:
    from PIL import Image, ImageDraw

    from parsp_mm.data.media.images import image_file

    generator = random.Random(number)
    picture = Image.new("RGB", (WIDTH, HEIGHT), "white")
    pen, figures = ImageDraw.Draw(picture), []
    for half, (colour, shape) in enumerate(zip(generator.sample(COLOURS, 2), generator.sample(SHAPES, 2), strict=True)):
        x = WIDTH * (1 + 2 * half) // 4 + generator.randint(-6, 6)
        is_low = generator.random() < 0.5
        y = HEIGHT * (1 + 2 * is_low) // 4 + generator.randint(-6, 6)
        box = x - RADIUS, y - RADIUS, x + RADIUS, y + RADIUS
        if shape == "triangle":
            pen.polygon([(x, box[1]), (box[0], box[3]), (box[2], box[3])], fill=colour)
        else:
            (pen.ellipse if shape == "circle" else pen.rectangle)(box, fill=colour)
        place = f"{'bottom' if is_low else 'top'} {'right' if half else 'left'}"
        figures.append({"colour": colour, "shape": shape, "box": box, "place": place})
    return image_file(picture), figures


def _questions(figures: list[dict[str, Any]]) -> list[dict[str, Any]]:
    present = [figure["shape"] for figure in figures]
    return [
        *({"prompt": f"What color is the {one['shape']}?", "answer": one["colour"]} for one in figures),
        *({"prompt": f"Is there a {shape}?", "answer": "yes" if shape in present else "no"} for shape in SHAPES),
    ]


def _boxes(figures: list[dict[str, Any]]) -> list[dict[str, Any]]:
    phrases = ("{colour} {shape}, {place}", "the {place} {shape}", "{colour} one at the {place}", "{place} shape")
    return [{"prompt": phrase.format(**one), "box": one["box"]} for one in figures for phrase in phrases]


@register_format("drawn-digits")
def read_drawn_digits(source: Source) -> list[Example]:
    """Each digit four times, answered in words as `spoken-digits` is. With `as_text` it is typed. No file is read."""
    from PIL import Image, ImageDraw

    from parsp_mm.data.media.images import image_file

    source.check(options=["as_text"])
    generator, examples = random.Random(0), []
    for colour, typed in zip(COLOURS, ("{}", "No. {}", "[{}]", "It is {}."), strict=True):
        for digit, word in enumerate(DIGITS):
            picture = Image.new("RGB", (WIDTH, HEIGHT), "lightgrey")
            place, size = (generator.randint(110, 210), generator.randint(100, 140)), generator.randint(120, 200)
            ImageDraw.Draw(picture).text(place, str(digit), colour, anchor="mm", font_size=size)
            is_typed = is_on(source, "as_text")
            examples.append(
                Example(typed.format(digit), word) if is_typed else Example("", word, image=image_file(picture))
            )
    return examples
