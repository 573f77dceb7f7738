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


@pytest.mark.parametrize("text", ["One, two?;1;2;3;4;B", "One, two?\t1\t2\t3\t4\tb", '"One, two?",1,2,3,4,B,'])
def test_mmlu_as_a_spreadsheet_saves_it(text, tmp_path):
    (tmp_path / "sums.csv").write_text(text)
    (row,) = read(tmp_path, "mmlu")
    assert (row.prompt, row.answer) == ("One, two?\nA. 1\nB. 2\nC. 3\nD. 4", "B")


@pytest.mark.parametrize(
    ("layout", "text", "message"),
    [("agieval", '{"question": null, "answer": "1"}', "line 1: the question is empty"), ("vqa", "", "file is empty")],
)
def test_what_is_empty_is_named(layout, text, message, tmp_path):
    (tmp_path / "rows.json").write_text(text)
    with pytest.raises(ParspError, match=message):
        read(tmp_path / "rows.json", layout)


def test_the_real_files_are_read_whole(real_data):
    files = list(real_data.glob("text/cl_benchmark/*/*/test.json"))
    assert files
    for file in files:
        assert [row.answer for row in read(file, "cl-benchmark")] == [
            row["label"] for row in json.loads(file.read_text())
        ]
    assert len(read(real_data / "text/mmlu/test", "mmlu", subjects=["astronomy", "sociology"])) == 152 + 201


def test_trace_keeps_its_instruction_out_of_what_can_be_cut(tmp_path):
    def read(*prompts):
        (tmp_path / "train.json").write_text(json.dumps([{"prompt": prompt, "answer": "a"} for prompt in prompts]))
        return [
            (row.instruction, row.prompt) for row in Task("t", tmp_path / "train.json", format="trace").rows("train")
        ]

    assert read("Sum up.\none\nSummary:", "Sum up.\ntwo") == [("Sum up.", "one\nSummary:"), ("Sum up.", "two")]
    assert read("<s> import os", "<s> import re") == [("", "<s> import os"), ("", "<s> import re")]


def test_bbh_and_agieval_from_their_folders(tmp_path):
    (tmp_path / "dates.json").write_text(json.dumps({"canary": "x", "examples": [{"input": "When?", "target": "(B)"}]}))
    asked = {"passage": None, "question": "Which?", "options": ["(A)1", "(B)2"], "answer": None}
    rows = [
        asked | {"label": "B"},
        asked | {"label": ["A", "B"]},
        {"passage": "Sums.", "question": "1+1?", "answer": "2"},
    ]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = {
        name: [(row.prompt, row.answer) for row in Task("t", tmp_path, format=name).rows("train")]
        for name in ("bbh", "agieval")
    }
    assert found == {"bbh": [("When?", "(B)")], "agieval": [("Which?\n(A)1\n(B)2", "B"), ("Sums.\n1+1?", "2")]}
