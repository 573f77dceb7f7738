import csv
import json
from unicodedata import normalize

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from parsp_mm import ParspError, Task

PAIRS = [("Café, or tea?", "007"), ('Say "no"\nnow', "no"), ("Unknown", "NA"), ("One", "1.0"), ("Nothing", "null")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
CSV = 'prompt,answer\n"Café, or tea?",007\n"Say ""no""\nnow",no\nUnknown,NA\nOne,1.0\nNothing,null\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHATS = [{"messages": [{"role": "user", "content": p}, {"role": "assistant", "content": a}]} for p, a in PAIRS]

SAME_ROWS = {
    "plain.csv": CSV.encode(),
    "bom.CSV": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "semicolons.csv": CSV.replace(",", ";").replace("é;", "é,").encode(),
    "tabs.tsv": CSV.replace(",", "\t").replace("é\t", "é,").encode(),
    "title.csv": f"My rows,\n\n{CSV},\n\n".encode(),
    "spaces.csv": CSV.replace("prompt,answer", " Prompt , ANSWER ").encode(),
    "other-names.csv": CSV.replace("prompt,answer", "question,label").encode(),
    "macos.csv": normalize("NFD", CSV).encode(),
    "plain.jsonl": JSONL.encode(),
    "numbers.jsonl": JSONL.replace('"1.0"', "1.0").replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "array.jsonl": json.dumps(ROWS, indent=2).encode(),
    "lines.json": JSONL.encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "chats.jsonl": "\n".join(map(json.dumps, CHATS)).encode(),
    "roles.jsonl": "\n".join(map(json.dumps, CHATS)).replace('"user"', '"User "').encode(),
}
FAULTS = {
    "syntax.jsonl": (JSONL + '{"prompt": }', "line 6: not valid JSON"),
    "missing.jsonl": (JSONL + '{"prompt": "a"}', r"line 6: no column 'answer' \(found 'prompt'\)"),
    "null.json": ('[{"prompt": "a", "answer": null}]', "row 1: the answer is empty"),
    "list.jsonl": ('{"prompt": "a", "answer": ["b"]}', "line 1: the answer must be text"),
    "bare.jsonl": ('"a"\n"b"', "line 1: expected named columns"),
    "deep.json": ("[" * 100_000, "nested too deeply"),
    "ambiguous.csv": ("question,text,answer\na,b,c", "question and text could each be the prompt"),
    "columns.csv": ("a;b\n1;2", r"line 1: no column 'prompt' \(found 'a', 'b'\)"),
    "clips.csv": ("audio\na.wav", "line 1: no column 'answer'"),
    "twice.csv": ("prompt,answer,answer\na,b,c", "two columns have the same name"),
    "unquoted.csv": (CSV + "a, b,c", "line 8: 3 cells under 2 columns"),
    "unclosed.csv": (CSV + 'a,"b\nc,d', "line 8: a quotation mark is not closed"),
    "blank.csv": (CSV + "a,", "line 8: the answer is empty"),
    "header.csv": ("prompt,answer\n", "no rows"),
    "media.csv": ("prompt,answer,image\na,b,gone.png", "line 2: the image .*gone.png does not exist"),
    "chat.jsonl": (json.dumps({"messages": CHATS[0]["messages"][:1]}), "no turn of the assistant"),
    "broken.parquet": ("text", "not a readable Parquet file"),
    "sheet.xlsx": ("text", "not a readable workbook"),
    "sheet.ods": ("text", "cannot tell the format"),
}


def pairs(location, **settings):
    return [(row.prompt, row.answer) for row in Task("t", location, **settings).rows("train")]


@pytest.mark.parametrize("name", SAME_ROWS)
def test_files_as_people_save_them_give_the_typed_text(name, tmp_path):
    (tmp_path / name).write_bytes(SAME_ROWS[name])
    assert pairs(tmp_path / name) == PAIRS


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_file_row_and_cause(name, tmp_path):
    text, message = FAULTS[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(ParspError, match=f"{name}.*{message}"):
        pairs(tmp_path / name)


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r"), min_size=1).map(str.strip)


@given(st.lists(st.tuples(TEXT.filter(bool), TEXT.filter(bool)), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_survives_a_csv_file(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.mktemp("csv") / "rows.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "answer"), *rows])
    assert pairs(path) == [tuple(normalize("NFC", text) for text in row) for row in rows]


@pytest.mark.parametrize(("on_disk", "in_table"), [("NFC", "NFD"), ("NFD", "NFC"), ("NFD", "NFD")])
def test_an_accent_is_the_same_however_it_is_stored(on_disk, in_table, tmp_path):
    (folder := tmp_path / "pictures" / normalize(on_disk, "café")).mkdir(parents=True)
    Image.new("RGB", (4, 4)).save(folder / "a.png")
    (tmp_path / "rows.csv").write_text(normalize(in_table, "image,answer\npictures/café/a.png,café\n"), "utf-8")
    by_folder = pairs(folder.parent, format="label-folders", classes=[normalize(in_table, "café")])
    assert pairs(tmp_path / "rows.csv") == by_folder == [("", "café")]


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert pairs(tmp_path / "rows.parquet") == PAIRS


def test_a_data_set_gives_the_names_of_its_class_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["bad", "good"])}
    )
    rows = datasets.Dataset.from_dict({"text": ["fine", "awful"], "label": [1, 0]}, features)
    rows.to_parquet(tmp_path / "set/train.parquet")
    expected = [("fine", "good"), ("awful", "bad")]
    assert pairs("train", dataset=str(tmp_path / "set")) == pairs(tmp_path / "set/train.parquet") == expected
    with pytest.raises(ParspError, match="cannot load split 'test'"):
        pairs("test", dataset=str(tmp_path / "set"))


def test_the_data_command_shows_columns_choices_and_media_as_understood(parsp, tmp_path):
    (tmp_path / "my pictures").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "my pictures/a.png")
    (tmp_path / "rows.csv").write_text("Body,Desk,choices,image\nHi,sales,sales | help,my pictures\\a.png\n")
    outcome = parsp("data", tmp_path / "rows.csv", "--set", "columns.prompt=body", "--set", "columns.answer=Desk")
    image = str(tmp_path / "my pictures/a.png")
    assert json.loads(outcome.out) == {"prompt": "Hi", "answer": "sales", "choices": ["sales", "help"], "image": image}


def test_a_row_limit_samples_the_whole_file_and_always_alike(tmp_path):
    (tmp_path / "sorted.csv").write_text("prompt,answer\n" + "".join(f"{n},{n // 50}\n" for n in range(100)))
    few, more = (pairs(tmp_path / "sorted.csv", max_train_rows=count) for count in (10, 20))
    assert (len(few), {answer for _, answer in few}) == (10, {"0", "1"})
    assert set(few) < set(more)
