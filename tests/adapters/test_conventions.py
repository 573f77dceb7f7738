"""Boxes and points, into each model's own words and back."""

from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tiny_media
from parsp_mm import Convention, Example, VisionAdapter, registry
from parsp_mm.data.media.boxes import Centred, Halves, centre
from parsp_mm.data.media.images import image_file
from parsp_mm.model.loading import load_skeleton
from parsp_mm.model.wording import keep_wording

NAMES = [name for name, adapter in registry.adapters.entries().items() if issubclass(adapter, VisionAdapter)]
NAMES = [name for name in NAMES if not name.endswith("-halves")]
SIZE = (640, 300)
IN_HALVES = "llava, in a run that recorded no wording"


@cache
def adapter(name):
    fitted = tiny_media.adapter("llava" if name == IN_HALVES else name)
    if name == IN_HALVES:
        keep_wording(fitted, {})
    return fitted


@pytest.fixture(scope="module")
def picture():
    return image_file(Image.new("RGB", SIZE))


def span(length):
    return st.lists(st.floats(0, length), min_size=2, max_size=2, unique=True).map(sorted)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", ["box", "affordance"])
@given(across=span(SIZE[0]), down=span(SIZE[1]))
def test_a_place_survives_the_trip_through_the_tokenizer(picture, name, kind, across, down):
    fitted, box = adapter(name), (across[0], down[0], across[1], down[1])
    example = Example('player "7" (1,2)', image=picture, box=box, request=kind)
    found = fitted.read(example, fitted.prompter.decode(list(fitted.encode(example).targets))).box
    convention = fitted.grounding if kind == "box" else fitted.affordance
    units = {"pixels": SIZE, "resized": fitted.seen_size(SIZE)}.get(convention.scale, (convention.scale,) * 2)
    if isinstance(convention, Halves):
        convention, units = replace(convention, cells=True), (8, 8)
    if isinstance(convention, Centred):
        convention, units = replace(convention, cells=True), (13, 13)
    # Half a unit, except that a box has at least one whole cell.
    allowed = [side / count * (1 if convention.cells else 0.5) + 1e-6 for side, count in zip(SIZE, units, strict=True)]
    expected = centre(box) * 2 if convention.is_point else box
    assert all(
        abs(got - wanted) <= allowed[at % 2] for at, (got, wanted) in enumerate(zip(found, expected, strict=True))
    )


@pytest.mark.parametrize(
    ("name", "kind", "written"),
    [
        ("idefics3", "box", "box 3546"),
        (IN_HALVES, "box", "left tall 1112"),
        ("llava", "affordance", "left bottom 3000"),
        ("qwen2_vl", "box", "<|box_start|>(100,200),(500,800)<|box_end|>"),
        ("qwen2_5_vl", "box", '{"bbox_2d": [11, 11, 56, 45], "label": "it"}'),
        ("qwen3_vl", "box", '{"bbox_2d": [100, 200, 500, 800], "label": "it"}'),
        ("robobrain-2.0", "affordance", "[64, 60, 320, 240]"),
        ("robobrain-2.0-thinking", "box", "[64, 60, 320, 240]</answer>"),
        ("robobrain-2.5", "box", "[100, 200, 500, 800]"),
        ("robobrain-2.5", "affordance", "[(300, 500)]"),
    ],
)
def test_each_family_writes_its_own_way(picture, name, kind, written):
    assert written in adapter(name).worded(Example("it", image=picture, box=(64, 60, 320, 240), request=kind)).answer


@pytest.mark.parametrize(
    ("options", "seen"), [({}, (112, 56)), ({"size": {"shortest_edge": 1024, "longest_edge": 40_000}}, (280, 112))]
)
def test_resized_pixels_are_those_of_the_processors_grid(picture, tmp_path, options, seen):
    fitted = load_skeleton(str(tiny_media.save(tmp_path, "qwen2_5_vl")), "auto", options)
    inputs = fitted.processor(text=["<|image_pad|>"], **fitted.media["image"].arguments(picture))
    _, height, width = inputs["image_grid_thw"][0].tolist()
    assert fitted.seen_size(SIZE) == (14 * width, 14 * height) == seen


@pytest.mark.parametrize(
    ("name", "text"),
    [("idefics3", text) for text in ("", "box 124", "box 12345")]
    + [(IN_HALVES, text) for text in ("", "Yes.", "1247", "left tall 112", "left tall 11200", "left top 2000")]
    + [("qwen3_vl", text) for text in ("[1, 2, 3]", "[500, 2, 3, 4]", "bbox_2d: none", "[1, 2, 3, 4")],
)
def test_an_answer_in_no_form_or_another_is_unreadable(picture, name, text):
    assert adapter(name).read(Example("it", image=picture, request="box"), text).box is None


@pytest.mark.parametrize("name", ["idefics3", IN_HALVES, "qwen2_vl", "qwen2_5_vl"])
@given(st.text("0123456789[](),.- e\n٣", max_size=30) | st.from_regex(r"(left|wide|right) (top|tall) [0-3]{4}"))
def test_whatever_is_read_lies_in_the_picture(picture, name, text):
    box = adapter(name).read(Example("it", image=picture, request="box"), text).box
    assert box is None or (0 <= box[0] <= box[2] <= SIZE[0] and 0 <= box[1] <= box[3] <= SIZE[1])


def test_a_plain_grid_of_cells():
    grid, size = Convention(prompt="<phrase>", numbers="#,#,#,#", scale=100, cells=True), (200, 400)
    assert grid.write((10, 20, 200, 22), "it", size, size) == "05,05,99,05"
    assert grid.read("at 05, 05, 99, 05.", size, size) == pytest.approx((10, 20, 200, 24))


def test_a_run_that_recorded_no_wording_goes_on_in_halves(picture):
    keep_wording(fitted := tiny_media.adapter("idefics3"), {})
    assert fitted.worded(Example("it", image=picture, box=(64, 60, 320, 240), request="box")).answer == "left tall 1112"
