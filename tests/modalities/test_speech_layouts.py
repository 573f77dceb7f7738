import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest

import tiny_media
from parsp_mm import ParspError, Task


def rows(path, layout, **options):
    return Task("t", str(path), format=layout, options=options).rows("train")


@pytest.fixture
def put(tmp_path):
    clip = tiny_media.clips(tmp_path / ".source")["red"]

    def copy(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(clip, tmp_path / name)

    return copy


def test_minds14_as_speech_as_text_and_from_the_hub(tmp_path, put):
    put("audio/en-US~PAY_BILL/1.wav")
    (tmp_path / "text").mkdir()
    (path := tmp_path / "text/en-US.csv").write_text(
        "filepath,text_asr,text_translated,intent\nen-US~PAY_BILL/1.wav,my bill,,PAY_BILL"
    )
    (spoken,), (written,) = rows(path, "minds14"), rows(path, "minds14", as_text="true")
    assert (spoken.audio.name, spoken.prompt, spoken.answer) == ("1.wav", "", "pay bill")
    assert (written.audio, written.prompt, written.answer) == (None, "my bill", "pay bill")
    assert rows(path, "minds14", transcribe=True)[0].answer == "my bill"

    features = {
        "audio": {"_type": "Audio"},
        "transcription": {"_type": "Value", "dtype": "string"},
        "intent_class": {"_type": "ClassLabel", "names": ["abroad", "pay_bill"]},
    }
    row = {
        "audio": {"bytes": spoken.audio.read_bytes(), "path": "1.wav"},
        "transcription": "my bill",
        "intent_class": 1,
    }
    table = pyarrow.Table.from_pylist([row], metadata={"huggingface": json.dumps({"info": {"features": features}})})
    (tmp_path / "hub").mkdir()
    pyarrow.parquet.write_table(table, tmp_path / "hub/train.parquet")
    expected = Task("t", [spoken]).digests()
    assert Task("t", tmp_path / "hub/train.parquet", format="minds14").digests() == expected
    assert Task("t", "train", dataset=str(tmp_path / "hub"), format="minds14").digests() == expected


def test_librispeech(tmp_path, put):
    put("19/198/19-198-0001.flac")
    (path := tmp_path / "19/198/19-198.trans.txt").write_text("19-198-0001 IT'S HERE\r\n\r\n")
    assert [(row.answer, row.group) for row in rows(tmp_path, "librispeech")] == [("it's here", "19")]
    path.write_text("19-198-0001 A\n19-198-0002 B\n")
    with pytest.raises(ParspError, match=r"line 2: .*0002.flac does not exist"):
        rows(tmp_path, "librispeech")


def test_label_folders_keep_speakers_apart_and_follow_official_lists(tmp_path, put):
    put(*(f"{word}/{speaker}_nohash_0.wav" for word in ("go", "no") for speaker in "abcd"))
    put("_background_noise_/tap.wav", "go/._a.wav", "go/notes.txt")
    first, second = (
        {row.group for row in rows(f"{tmp_path}#{share}", "label-folders")} for share in ("0-75%", "75-100%")
    )
    assert (len(first), len(second), first | second) == (3, 1, set("abcd"))
    (tmp_path / "testing_list.txt").write_text("no/b_nohash_0.wav\n")
    assert [len(rows(f"{tmp_path}#{part}", "label-folders")) for part in ("train", "test")] == [7, 1]


def test_digits_and_orders(tmp_path, put):
    put("digits/7_theo_4.wav", "digits/0_theo_12.wav", "speech/clean/a.flac")
    assert [rows(f"{tmp_path}/digits#{part}", "spoken-digits")[0].answer for part in ("test", "train")] == [
        "seven",
        "zero",
    ]
    (tmp_path / "label").mkdir()
    labels = {"a.flac": {"intent": "order", "slots": {"milk": " soy"}}, "b.flac": {"intent": "order", "slots": {}}}
    (tmp_path / "label/label.json").write_text(json.dumps(labels))
    assert [row.answer for row in rows(tmp_path / "label/label.json", "speech-to-intent", slot="milk")] == ["soy"]


def test_gsm8k(tmp_path):
    (path := tmp_path / "train.jsonl").write_text(
        json.dumps({"question": "?", "answer": "It is <<2*600=1200>>1200.\n#### 1,200"})
    )
    assert [rows(path, "gsm8k", final_only=on)[0].answer for on in (False, True)] == ["It is 1200.\n#### 1200", "1200"]
