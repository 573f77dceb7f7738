import json

import pytest

import tiny_media
from parsp_mm import ParspError, Task


@pytest.fixture
def task(tmp_path):
    tiny_media.pictures(tmp_path / "datasets")
    (folder := tmp_path / "instructions").mkdir()
    turns = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "red"}]
    files = {
        "train": [{"id": 1, "image": "red.png", "conversations": turns}],
        "test": [
            {"question_id": 7, "image": "red.png", "text": "What?\nOne word.", "answer": 3},
            {"question_id": 8, "image": "blue.png", "text": "Where?", "answer_bbox": "[0.1,0.2,0.3,0.4]"},
        ],
        "captions": {"annotations": [{"image_id": at, "caption": text} for at, text in ((2, "b"), (1, "a"), (2, "c"))]},
        "textvqa": {"data": [{"image_id": "red", "question": "what?", "answers": ["x", "y"]}]},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    splits = folder / "train.json", folder / "test.json"
    return lambda **options: Task(
        "t", *splits, format="visual-instructions", options={"media": "../datasets", **options}
    )


def test_both_kinds_of_file_are_read(task):
    assert [(row.prompt, row.answer, row.image.name) for split in ("train", "test") for row in task().rows(split)] == [
        ("What?", "red", "red.png"),
        ("What?\nOne word.", "3", "red.png"),
        ("Where?", "[0.1,0.2,0.3,0.4]", "blue.png"),
    ]


def test_references_go_by_place_or_by_question(task):
    assert [row.answers for row in task(references="captions.json").rows("test")] == [("a",), ("b", "c")]
    with pytest.raises(ParspError, match="has no answer for test row 2"):
        task(references="textvqa.json").rows("test")
