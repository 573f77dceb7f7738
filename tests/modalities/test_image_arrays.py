import pickle

import numpy as np
import pytest

from parsp_mm import Example, ParspError, Task
from parsp_mm.data.media.images import load_image

NAMES = ["apple", "aquarium_fish", "baby", "bear"]
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 32, 32, 3), dtype=np.uint8)
LABELS = [3, 1, 0, 2] * 2
PLANES = PIXELS.transpose(0, 3, 1, 2).reshape(8, -1)


@pytest.fixture
def folder(tmp_path):
    np.savez(tmp_path / "train.npz", images=PIXELS, fine_labels=LABELS, fine_label_names=NAMES)
    (tmp_path / "train.bin").write_bytes(np.column_stack([[9] * 8, LABELS, PLANES]).astype(np.uint8).tobytes())
    (tmp_path / "fine_label_names.txt").write_text("\n".join(NAMES) + "\n\n")
    (tmp_path / "train").write_bytes(pickle.dumps({"data": PLANES, "fine_labels": LABELS}, protocol=4))
    (tmp_path / "meta").write_bytes(pickle.dumps({"fine_label_names": NAMES}, protocol=2))
    return tmp_path


@pytest.mark.parametrize("name", ["train.npz", "train.bin", "train"])
def test_every_version_gives_the_same_pictures(folder, name):
    rows = Task("t", folder / name, format="image-arrays").rows("train")
    assert [row.answer for row in rows[:4]] == ["bear", "aquarium fish", "apple", "baby"]
    assert np.array_equal([np.asarray(load_image(row.image)) for row in rows], PIXELS)


@pytest.mark.parametrize("name", ["train.npz", "train.bin", "train"])
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-50])
    with pytest.raises(ParspError, match=name):
        Task("t", folder / name, format="image-arrays").rows("train")


def test_arrays_of_objects_are_not_unpickled(folder):
    np.savez(folder / "objects.npz", images=np.array([{}]), labels=[0])
    with pytest.raises(ParspError, match="not a readable"):
        Task("t", folder / "objects.npz", format="image-arrays").rows("train")


def test_classes_are_chosen_from_the_train_rows_for_every_split():
    train = [Example("p", str(number)) for number in range(12)]
    task = Task("t", train, train[8:11], classes="3/3")
    assert [[row.answer for row in task.rows(split)] for split in ("train", "test")] == [
        ["8", "9", "10", "11"],
        ["8", "9", "10"],
    ]
    assert Task("t", train, classes=["4", "2"]).answer_classes == ("2", "4")
    for classes, message in (("4/3", "such as 3/10"), ("1/13", "do not make 13"), (["x"], "unknown class 'x'")):
        with pytest.raises(ParspError, match=message):
            Task("t", train, classes=classes).rows("train")
