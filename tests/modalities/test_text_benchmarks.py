import json

import pytest

from parsp_mm import Example, ParspError, Task


def read(path, layout, **options):
    return Task("t", path, format=layout, options=options).rows("train")


def test_the_cl_benchmark_gets_its_instruction_and_labels(tmp_path):
    (tmp_path / "instruction_config.json").write_text(json.dumps({"TC": [{"instruction": "Which topic?\n"}]}))
    for category in ("TC", "COPA"):
        (folder := tmp_path / category / "task").mkdir(parents=True)
        (folder / "labels.json").write_text('["A", "B"]')
        (folder / "train.json").write_text('[{"sentence": "A goal!\\n", "label": "A"}]')
    expected = Example("A goal!", "A", instruction="Which topic?", choices=["A", "B"])
    assert read(tmp_path / "TC/task/train.json", "cl-benchmark") == [expected]
    assert read(folder / "train.json", "cl-benchmark") == [Example("A goal!", "A")]
    (folder / "labels.json").write_text('["B"]')
    with pytest.raises(ParspError, match="row 1: the label 'A' is not in labels"):
        read(folder / "train.json", "cl-benchmark")


def test_mmlu_by_file_folder_and_subject(tmp_path):
    (tmp_path / "number_facts_test.csv").write_text('"One, plus\none?",1,2,None,4,B\n')
    (tmp_path / "art_test.csv").write_text("Hue?,red,up,on,in,A\nBroken,a,b\n")
    (row,) = read(tmp_path, "mmlu", subjects=["number_facts"])
    assert (row.prompt, row.answer) == ("One, plus\none?\nA. 1\nB. 2\nC. None\nD. 4", "B")
    assert read(tmp_path / "number_facts_test.csv", "mmlu") == [row]
    with pytest.raises(ParspError, match=r"art_test.csv, line 2: expected a question"):
        read(tmp_path, "mmlu")
    with pytest.raises(ParspError, match="Did you mean 'art'"):
        read(tmp_path, "mmlu", subjects=["arts"])


def test_the_real_files_are_read_whole(real_data):
    files = list(real_data.glob("text/cl_benchmark/*/*/test.json"))
    assert files
    for file in files:
        assert [row.answer for row in read(file, "cl-benchmark")] == [
            row["label"] for row in json.loads(file.read_text())
        ]
    assert len(read(real_data / "text/mmlu/test", "mmlu", subjects=["astronomy", "sociology"])) == 152 + 201
