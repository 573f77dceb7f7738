import json
import pickle

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import tiny_media
from parsp_mm import ParspError, Task
from parsp_mm.data.media.images import load_image

NAME = "COCO_train2014_000000000007.jpg"
INSTANCES = {
    "images": [{"id": 7, "file_name": NAME}],
    "categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "cup"}],
    "annotations": [
        {"id": at, "image_id": 7, "category_id": kind, "bbox": [5, 6, 20.5, 10]} for at, kind in enumerate((1, 2, 2))
    ],
}


def rows(path, layout=None, **settings):
    return Task("t", str(path), format=layout, **settings).rows("train")


@pytest.fixture
def coco(tmp_path):
    (tmp_path / "train2014").mkdir()
    Image.new("RGB", (60, 40)).save(tmp_path / "train2014" / NAME)
    (tmp_path / "refcoco").mkdir()
    (tmp_path / "refcoco/instances.json").write_text(json.dumps(INSTANCES))
    refs = [
        {
            "ann_id": 0,
            "image_id": 7,
            "split": split,
            "file_name": "other.jpg",
            "sentences": [{"sent": text} for text in texts],
        }
        for split, texts in (("val", ["left dog", "a café dog"]), ("testA", ["it"]))
    ]
    (tmp_path / "refcoco/refs(unc).p").write_bytes(pickle.dumps(refs, protocol=2))
    return tmp_path


def test_refcoco_gives_a_row_for_each_expression_of_a_split(coco):
    found = rows(coco / "refcoco#val", "refcoco")
    assert [(row.prompt, row.box, row.image.name) for row in found] == [
        (text, (5, 6, 25.5, 16), NAME) for text in ("left dog", "a café dog")
    ]
    assert len(Task("t", [coco / "refcoco#val", coco / "refcoco#testA"], format="refcoco").rows("train")) == 3
    for location, message in (("refcoco", "name a split.*testA, val"), ("refcoco#vall", "Did you mean 'val'")):
        with pytest.raises(ParspError, match=message):
            rows(coco / location, "refcoco")


def test_a_pickle_that_would_run_something_is_refused(coco):
    class Touch:
        def __reduce__(self):
            return open, (str(coco / "ran"), "w")

    (coco / "refcoco/refs(unc).p").write_bytes(pickle.dumps([Touch()]))
    with pytest.raises(ParspError, match="only lists, dicts, text and numbers"):
        rows(coco / "refcoco#val", "refcoco")
    assert not (coco / "ran").exists()


def test_coco_leaves_out_objects_that_their_name_does_not_single_out(coco):
    path = (coco / "refcoco/instances.json").rename(coco / "refcoco/instances_train2014.json")
    assert [(row.prompt, row.box) for row in rows(path, "coco")] == [("dog", (5, 6, 25.5, 16))]


def test_vqa_joins_questions_answers_and_pictures(coco):
    path = coco / "v2_OpenEnded_mscoco_train2014_questions.json"
    path.write_text(json.dumps({"questions": [{"question_id": 70, "image_id": 7, "question": "How many?"}]}))
    annotation = {"question_id": 70, "answer_type": "number", "answers": [{"answer": text} for text in "122"]}
    (coco / "v2_mscoco_train2014_annotations.json").write_text(json.dumps({"annotations": [annotation]}))
    (row,) = rows(path, "vqa", metric="vqa")
    assert (row.answer, row.answers, row.answer_type, row.request) == ("2", ("1", "2", "2"), "number", "short-answer")
    path.write_text(json.dumps({"questions": [{"question_id": 70, "image_id": 7}]}))
    with pytest.raises(ParspError, match=r"row 1: .*'question' is missing"):
        rows(path, "vqa")


def test_the_hub_forms_with_and_without_pixels(coco):
    def table(**row):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), coco / "rows.parquet")
        return coco / "rows.parquet"

    cell = {"bytes": (coco / "train2014" / NAME).read_bytes(), "path": None}
    (asked,) = rows(table(image=cell, question="Dark?", answers=[{"answer": "yes"}], answer_type="yes/no"), "vqa")
    assert (asked.answer, load_image(asked.image).size) == ("yes", (60, 40))
    assert rows(table(image=cell, question="Dark?", answers=["yes"])) == rows(
        table(image=cell, prompt="Dark?", answer="yes", answers=["yes"])
    )
    embedded = rows(table(image=cell, question="Describe it.", answer=["a", "b"], bbox=[5, 6, 20, 10]), "refcoco")
    path = table(captions=["a", "b"], bbox=[5, 6, 25, 16], raw_image_info=json.dumps({"file_name": NAME}))
    for found in (embedded, rows(path, "refcoco", options={"images": coco / "train2014"})):
        assert [(row.prompt, row.box) for row in found] == [("a", (5, 6, 25, 16)), ("b", (5, 6, 25, 16))]


def test_agd20k_derives_places_and_keeps_an_object_on_one_side_of_a_split(tmp_path):
    truth = Image.new("L", (60, 40))
    truth.paste(200, (10, 10, 31, 21))
    for action in ("cut_with", "hold"):
        for stem in ("knife_01_00000005", "knife_01_00000009", "knife_000123"):
            for folder, picture, ending in (("GT", truth, "png"), ("egocentric", Image.new("RGB", (60, 40)), "jpg")):
                (place := tmp_path / "testset" / folder / action / "knife").mkdir(parents=True, exist_ok=True)
                picture.save(place / f"{stem}.{ending}")
    first, second = (rows(f"{tmp_path}#{share}", "agd20k", metric="affordance") for share in ("0-50%", "50-100%"))
    assert sorted([len(first), len(second)]) == [2, 4]
    assert (first[0].prompt, first[0].box, first[0].point) == ("cut with the knife", (10, 10, 31, 21), (20.5, 15.5))


@pytest.mark.parametrize(
    "text",
    [
        'image,prompt,box\nred.png,it,"[10, 10, 40.5, 50]"',
        "Image;Prompt;Box\nred.png;it;10 10 40.5 50",
        "image,prompt,x1,y1,x2,y2\nred.png,it,10,10,40.5,50",
        "image;prompt;x1;y1;x2;y2\nred.png;it;10;10;40,5;50",
    ],
)
def test_a_box_in_a_table_as_people_write_it(tmp_path, text):
    tiny_media.pictures(tmp_path)
    (tmp_path / "rows.csv").write_text(text)
    assert rows(tmp_path / "rows.csv", metric="grounding")[0].box == (10, 10, 40.5, 50)


def test_a_box_without_its_phrase_is_refused(tmp_path):
    tiny_media.pictures(tmp_path)
    (tmp_path / "rows.csv").write_text("image,phrase,box\nred.png,it,1 2 30 40")
    with pytest.raises(ParspError, match="line 2: the prompt is empty"):
        rows(tmp_path / "rows.csv")


def test_without_an_image_a_box_column_is_just_another_column(tmp_path):
    (tmp_path / "a#1.csv").write_text("prompt,answer,box,group\nwhere?,here,inbox,a\n")
    assert rows(tmp_path / "a#1.csv")[0].to_dict() == {"prompt": "where?", "answer": "here"}


def test_the_real_subsets(real_data):
    vqa = f"{real_data}/vision/vqa/v2_OpenEnded_mscoco_train2014_questions.json"
    protected, scored = ({row.image for row in rows(f"{vqa}#{share}", "vqa")} for share in ("0-4%", "74-100%"))
    assert (len(protected), len(scored), protected & scored) == (48, 312, set())
    assert len(rows(real_data / "vision/grounding/refcocog#val", "refcoco")) == 259
