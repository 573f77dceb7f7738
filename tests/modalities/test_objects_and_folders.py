"""Pascal VOC, YOLO, the hub's media folders, Common Voice, m4a and video."""

import json

import av
import numpy as np
import pytest
from PIL import Image

import tiny_media
from parsp_mm import ParspError, Task
from parsp_mm.data.media.sounds import load_sound
from parsp_mm.data.media.videos import load_video

OBJECTS = [("cat", 10, 20, 50, 60), ("dog", 60, 0, 100, 40), ("dog", 0, 0, 30, 40)]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text) if text else Image.new("RGB", (100, 80)).save(path)


def voc(folder):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = [f"<object><name>{name}</name>{box.format(x + 1, y + 1, *far)}</object>" for name, x, y, *far in OBJECTS]
    write(folder / "Annotations/a.xml", f"<annotation><filename>old.png</filename>{''.join(objects)}</annotation>")
    write(folder / "JPEGImages/a.JPG", "")
    write(folder / "ImageSets/Main/val.txt", "a\n")
    return f"{folder}#val"


def yolo(folder):
    write(folder / "data.yaml", "path: ../elsewhere\nval: ../valid/images\nnames: [cat, dog]\ndownload: exit 1")
    write(folder / "valid/images/a.png", "")
    write(folder / "valid/labels/a.txt", "0 .3 .5 .4 .5\n\n1 .6 0 1 .1 .7 .5\n1 .15 .25 .3 .5 0.98\n")
    return f"{folder}/data.yaml#val"


def coco(folder):
    write(folder / "a.png", "")
    listed = [
        {"image_id": 1, "category_id": name, "bbox": [x, y, right - x, bottom - y]}
        for name, x, y, right, bottom in OBJECTS
    ]
    kinds = [{"id": name, "name": name} for name in ("cat", "dog")]
    content = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": listed, "categories": kinds}
    write(folder / "all.json", json.dumps(content))
    return folder / "all.json"


@pytest.mark.parametrize("layout", [voc, yolo, coco])
def test_each_layout_gives_the_same_objects_and_says_what_it_leaves_out(layout, tmp_path, capsys):
    def read(**options):
        rows = Task("t", layout(tmp_path), format=layout.__name__, options=options).rows("train")
        return [(row.prompt, *row.box) for row in rows]

    assert read() == OBJECTS[:1]
    assert "2 of 3 objects are left out" in capsys.readouterr().err
    dogs = [("dog (2 of 2 from the left)", 60, 0, 100, 40), ("dog (1 of 2 from the left)", 0, 0, 30, 40)]
    assert read(several=True, names=["dog"]) == dogs
    with pytest.raises(ParspError, match="Did you mean 'cat'"):
        read(names="cats")


@pytest.mark.parametrize(
    ("layout", "file", "text", "message"),
    [
        (voc, "Annotations/a.xml", "<annotation>", r"a\.xml: not valid XML"),
        (voc, "Annotations/a.xml", "<a><object><name>cat</name></object></a>", r"a\.xml, object 1: expected"),
        (yolo, "valid/labels/a.txt", "0 .3 .5 .4 .5\n7 .3 .5 .4 .5", r"a\.txt, line 2: expected a listed class"),
        (yolo, "valid/labels/b.txt", "0 .3 .5 .4 .5", r"b\.txt: .* no picture"),
    ],
)
def test_a_fault_names_its_file_and_place(layout, file, text, message, tmp_path):
    location = layout(tmp_path)
    write(tmp_path / file, text)
    with pytest.raises(ParspError, match=message):
        Task("t", location, format=layout.__name__).rows("train")


def test_media_folders_and_a_media_root(tmp_path):
    tiny_media.pictures(tmp_path / "train"), tiny_media.clips(tmp_path / "clips")
    write(tmp_path / "train/metadata.csv", "file_name,text\nred.png,a box")
    write(tmp_path / "clips/metadata.jsonl", '{"file_name": "red.wav", "transcription": "a tone"}')
    write(tmp_path / "dev.tsv", 'client_id\tpath\tsentence\tup_votes\nc1\tblue.wav\t"Hm," I said\t2')
    write(tmp_path / "rows/test.json", '[{"question_id": 1, "image": "red.png", "text": "Which?", "answer": "A"}]')
    tasks = [
        Task("t", f"{tmp_path}#train", format="imagefolder"),
        Task("t", tmp_path / "clips", format="audiofolder"),
        Task("t", tmp_path / "dev.tsv", format="common-voice"),
        Task("t", tmp_path / "rows/test.json", options={"media": "../train"}),
    ]
    assert [(row.files[0][1].name, row.prompt, row.answer) for task in tasks for row in task.rows("train")] == [
        ("red.png", "", "a box"),
        ("red.wav", "", "a tone"),
        ("blue.wav", "", '"Hm," I said'),
        ("red.png", "Which?", "A"),
    ]


def test_an_m4a_keeps_its_pitch_and_length(tmp_path):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000, dtype=np.float32)
    frame = av.AudioFrame.from_ndarray(np.stack([tone, tone]), "fltp", "stereo")
    frame.sample_rate = 16_000
    samples = load_sound(tiny_media.encoded_by_ffmpeg(tmp_path / "a.m4a", "aac", [frame], 16_000), 8000)
    assert len(samples) == pytest.approx(8000, rel=0.1)
    assert np.abs(np.fft.rfft(samples[:8000])).argmax() == 440


def test_a_video_becomes_evenly_spaced_frames_and_a_playlist_is_refused(tmp_path):
    frames, about = load_video(tiny_media.video(tmp_path))
    assert (frames.shape, about["frames_indices"]) == ((4, 32, 64, 3), [0, 5, 10, 15])
    assert frames[:, 16, 32, 2] == pytest.approx([0, 75, 150, 225], abs=8)
    write(tmp_path / "list.mp4", "ffconcat version 1.0\nfile turning.mp4\n")
    with pytest.raises(ParspError, match=r"list\.mp4 is damaged, or not in a format"):
        load_video(tmp_path / "list.mp4")
