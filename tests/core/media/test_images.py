import numpy as np
import pytest
from PIL import Image

import tiny_media
from parsp_mm import Example, ParspError, Task
from parsp_mm.data.media import images
from parsp_mm.data.media.heatmaps import strongest_part
from parsp_mm.data.media.images import image_size, load_image


def test_a_rotated_photograph_is_set_upright(tmp_path):
    picture = Image.new("RGB", (40, 20), "white")
    picture.paste("black", (0, 0, 20, 20))
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.save(tmp_path / "a.jpg", exif=exif)
    upright = load_image(tmp_path / "a.jpg")
    assert upright.size == image_size(tmp_path / "a.jpg") == (20, 40)
    assert upright.getpixel((10, 5))[0] < 10 < 245 < upright.getpixel((10, 35))[0]


@pytest.mark.parametrize(
    ("picture", "name", "expected"),
    [
        (Image.new("L", (8, 8), 100), "a.png", (100, 100, 100)),
        (Image.new("1", (8, 8), 1), "a.png", (255, 255, 255)),
        (Image.new("RGB", (8, 8), (255, 0, 0)).convert("P"), "a.gif", (255, 0, 0)),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "a.png", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 128)), "a.png", (127, 127, 127)),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "a.jpg", (0, 255, 255)),
        (Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), "a.png", (100, 100, 100)),
        (Image.fromarray(np.full((8, 8), 0.2, np.float32)), "a.tif", (51, 51, 51)),
    ],
)
def test_every_mode_becomes_the_colour_that_a_viewer_shows(tmp_path, picture, name, expected):
    picture.save(tmp_path / name)
    assert load_image(tmp_path / name).getpixel((4, 4)) == pytest.approx(expected, abs=2)


def second_row(folder, **fields):
    good = Example("a", image=tiny_media.pictures(folder)["red"], box=(0, 0, 90, 60))
    return Task("t", [good, Example("b", **{"image": good.image, "box": good.box} | fields)], metric="grounding")


@pytest.mark.parametrize(
    ("box", "cause"),
    [
        ((10, 10, 95, 20), "outside its picture.*90 x 60"),
        ((-5, 10, 50, 20), "outside its picture"),
        ((40, 30, 20, 10), "not width and height"),
        ((0.1, 0.1, 0.5, 0.6), "not fractions"),
    ],
)
def test_a_wrong_box_is_named_with_its_row(tmp_path, box, cause):
    with pytest.raises(ParspError, match=f"row 2: .*{cause}"):
        second_row(tmp_path, box=box).digests()


def test_a_bad_image_is_named_with_its_row(tmp_path, monkeypatch):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(100, 100, 3), dtype=np.uint8))
    for name in ("cut.jpg", "cut.png", "large.png"):
        noise.save(tmp_path / name)
    for name in ("cut.jpg", "cut.png"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:3000])
    (tmp_path / "empty.png").touch()
    (tmp_path / "program.png").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\n")
    causes = {"gone.png": "does not exist", "cut.jpg": "damaged", "cut.png": "damaged", "empty.png": "empty"}
    for name, cause in (causes | {"program.png": "not in an image format"}).items():
        with pytest.raises(ParspError, match=f"row 2: .*{name} .*{cause}"):
            second_row(tmp_path, image=tmp_path / name).digests()
    monkeypatch.setattr(images, "MAX_PIXELS", 9000)
    with pytest.raises(ParspError, match=r"row 2: .*more than 9,000 pixels"):
        second_row(tmp_path, image=tmp_path / "large.png").digests()


def test_a_mirror_swaps_the_picture_the_box_and_the_words(tmp_path):
    row = Example(
        "Left one, not the rightmost bright leftover", image=tiny_media.pictures(tmp_path)["red"], box=(10, 10, 40, 50)
    )
    task = Task("t", [row], [row], "grounding", mirror=True)
    _, mirrored = task.rows("train")
    assert (mirrored.prompt, mirrored.box) == ("Right one, not the leftmost bright leftover", (50, 10, 80, 50))
    assert load_image(mirrored.image).crop(mirrored.box).getcolors() == [(30 * 40, tiny_media.COLOURS["red"])]
    assert len(task.rows("test")) == 1


def test_the_point_of_a_ring_lies_on_the_ring_and_scales_with_the_picture(tmp_path):
    distance = np.hypot(*np.mgrid[-50:50, -50:50])
    marked = (distance > 20) & (distance < 30)
    marked[:3, :3] = True
    Image.fromarray(marked).save(tmp_path / "map.png")
    box, (x, y) = strongest_part(tmp_path / "map.png", (200, 100))
    assert box == (42, 21, 160, 80)
    assert marked[int(y), int(x / 2)]


def test_rows_are_known_by_what_their_pictures_show_not_where_they_are(tmp_path):
    here, there = (tiny_media.pictures(tmp_path / name) for name in "ab")
    digests = [
        Task("t", [Example("?", "a", image=path)]).digests() for path in (here["red"], there["red"], here["blue"])
    ]
    assert digests[0] == digests[1] != digests[2]
