"""A first config, files beyond the limits, accidents, and run folders from elsewhere."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tiny
import tiny_classifiers
import tiny_media
from parsp_mm import Example, Learner, ParspError, Prediction, Task, registry
from parsp_mm.store.folder import RunFolder
from parsp_mm.studies.grid import plan_runs
from parsp_mm.training.session import Session

pytestmark = pytest.mark.usefixtures("no_figures")


def test_init_pairs_files_splits_the_others_and_runs(parsp, config, model_folder, tmp_path):
    odd = config.with_name("animals.jsonl").rename(config.with_name("bêtes, 2024.jsonl"))
    files, out = [config.with_name("colours-test.jsonl"), config.with_name("colours.jsonl"), odd], tmp_path / "my.yaml"
    assert parsp("init", *files, "--out", out).status == 0
    (cell,) = plan_runs(str(out))
    assert [(task.name, len(task.rows("train") + task.rows("test"))) for task in cell.config.tasks] == [
        ("colours", 44),
        ("bêtes, 2024", 32),
    ]
    assert parsp("run", out, "--out", tmp_path / "run", "--set", f"model={model_folder}").status == 0
    assert "exists" in parsp("init", *files, "--out", out).err
    assert "needs one file to train on" in parsp("init", files[0], "--out", tmp_path / "other.yaml").err


def test_init_chooses_a_model_that_sees(parsp, tmp_path):
    rows = [{"image": str(row.image), "answer": row.answer} for row in tiny_classifiers.examples("warm", 10)]
    (tmp_path / "train.json").write_text(json.dumps(rows))
    assert parsp("init", tmp_path / "train.json", "--out", tmp_path / "my.yaml").status == 0
    assert "VLM" in plan_runs(str(tmp_path / "my.yaml"))[0].config.model


@pytest.mark.parametrize(
    ("truth", "metric"),
    [({"box": [1, 1, 5, 5]}, "grounding"), ({"answers": ["red", "pink"]}, "vqa"), ({"answer": "red"}, "accuracy")],
)
def test_init_chooses_a_metric_that_fits_the_rows(parsp, tmp_path, truth, metric):
    rows = [{"image": str(row.image), "prompt": "it", **truth} for row in tiny_classifiers.examples("warm", 10)]
    (tmp_path / "train.json").write_text(json.dumps(rows))
    assert parsp("init", tmp_path / "train.json", "--out", tmp_path / "my.yaml").status == 0
    assert plan_runs(str(tmp_path / "my.yaml"))[0].config.tasks[0].metric == metric


def test_places_under_exact_match_get_a_warning(capsys):
    row = Example("it", image=tiny_classifiers.examples("warm", 1)[0].image, box=(1, 1, 5, 5))
    Learner(tiny_media.model("idefics3"), tiny_media.processor("idefics3")).protect(Task("boxes", test=[row]))
    assert "set metric: grounding" in capsys.readouterr().err


CAPPED = """
import resource, sys
from parsp_mm import ParspError, Task
from parsp_mm.studies.config_file import read_config
from pathlib import Path

resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
for name in sys.argv[1:]:
    try:
        read_config(Path(name)) if name.endswith("yaml") else Task("t", name).rows("train")
    except ParspError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_files_beyond_the_limits_are_refused_under_a_cap(tmp_path):
    Image.new("1", (13_000, 13_000)).save(tmp_path / "huge.png")
    soundfile.write(tmp_path / "long.flac", np.zeros(8000 * 700, np.int16), 8000)
    levels = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
    files = {
        "aliases.yaml": (f"a0: &a0 [x]\n{levels}", "100,000 values"),
        "merges.yaml": ("a0: &a0 {x: y}\n" + levels.replace("[", "{<<: [").replace("]", "]}"), "100,000 values"),
        "loop.yaml": ("a: &a [*a]", "40 levels"),
        "deep.yaml": ("a: " + "[" * 2000 + "]" * 2000, "40 levels"),
        "large.yaml": ("#" * 2**21, "over 1 MiB"),
        "deep.jsonl": ("[" * 100_000, "line 1: the JSON is nested too deeply"),
        "long.jsonl": (json.dumps({"prompt": "x" * 11_000_000, "answer": "a"}), "line 1: the row has 11,000,001"),
        "pixels.csv": ("image,answer\nhuge.png,a", "150,000,000 pixels"),
        "seconds.csv": ("audio,answer\nlong.flac,a", "600"),
    }
    for name, (text, _) in files.items():
        (tmp_path / name).write_text(text)
    done = subprocess.run([sys.executable, "-c", CAPPED, *files], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, (_, cause) in zip(done.stdout.splitlines(), files.values(), strict=True):
        assert cause in line


@given(content=st.binary(max_size=60) | st.text('prompt,answer"{}[]:;\n\t 1é', max_size=60).map(str.encode))
@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet", "npz", "bin"])
def test_any_bytes_give_rows_or_a_message(tmp_path_factory, ending, content):
    file = tmp_path_factory.getbasetemp() / f"any.{ending}"
    for start in (b"", b"prompt,answer\n", b'{"prompt": "a", "answer": '):
        file.write_bytes(start + content)
        try:
            rows = Task("t", file, format="image-arrays" if ending in ("npz", "bin") else None).rows("train")
        except ParspError as error:
            assert file.name in str(error)
        else:
            assert all(row.answer.strip() for row in rows)


@given(text=st.text(max_size=40) | st.text("0123456789.,-#() answer is:AB\n", max_size=40))
def test_any_answer_gets_a_score_in_range(text):
    for name in ("accuracy", "final-answer", "rouge-l", "sari", "edit-similarity", "vqa", "vqa-official"):
        for answer in ("B", "1,200.5", "a red bus"):
            example = Example("what is it", answer, answers=[answer] * 10)
            assert 0 <= registry.metrics.get(name)().score(example, Prediction(text=text)) <= 100 + 1e-9


def test_ctrl_c_says_how_to_go_on_and_loses_no_task(parsp, config, finished, tmp_path, monkeypatch):
    conclude = Session.finish

    def interrupted(session):
        if session.course.stage == 1:
            session.discard()
            raise KeyboardInterrupt
        conclude(session)

    with monkeypatch.context() as patch:
        patch.setattr(Session, "finish", interrupted)
        stopped = parsp("run", config, "--out", tmp_path / "run")
    assert (stopped.status, "the same command goes on" in stopped.err) == (130, True)
    assert "1 of 2 tasks finished" in parsp("run", config, "--out", tmp_path / "run").err
    assert RunFolder.open(tmp_path / "run").results == RunFolder.open(finished).results


def test_a_lost_hub_is_one_message_with_a_remedy(parsp, config, tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("We couldn't connect.")

    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", unreachable)
    outcome = parsp("run", config, "--out", tmp_path / "run", "--set", "model=someone/some-model")
    assert outcome.status == 2 and "HF_HUB_OFFLINE=1" in outcome.err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("place", ["adapter", "method", "processor", "model", "metric", "format"])
def test_a_strangers_run_runs_no_code(parsp, run_copy, model_folder, tmp_path, place):
    model, marker = shutil.copytree(model_folder, tmp_path / "model"), tmp_path / "ran"
    (code := model / "code.py").write_text(f"open({str(marker)!r}, 'w')\n")
    record, reference = json.loads((run_copy / "run.json").read_text()), f"{code}:Thing"
    record["setup"]["model"] = str(model)
    if place in ("processor", "model"):
        record["setup"]["processor"] = {"trust_remote_code": True} if place == "processor" else {}
        for name, auto in (("config.json", "AutoConfig"), ("tokenizer_config.json", "AutoTokenizer")):
            entry = ["code.Thing"] * 2 if auto == "AutoTokenizer" else "code.Thing"
            (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | {"auto_map": {auto: entry}}))
    elif place in ("adapter", "method"):
        record["setup"][place] = reference if place == "adapter" else {"name": reference}
    else:
        record["tasks"][0]["settings"][place] = reference
    (run_copy / "run.json").write_text(json.dumps(record))
    tiny.write_rows(rows := tmp_path / "new.jsonl", tiny.examples("sizes", 4))
    with suppress(ParspError):
        Learner.load(run_copy)
    assert parsp("compare", run_copy, "--out", tmp_path / "compared").status == 0
    for command in (["audit"], ["export", tmp_path / "plain"], ["learn", "--name", "new", "--train", rows]):
        outcome = parsp(command[0], run_copy, *command[1:])
        assert place not in ("adapter", "method") or command[0] == "export" or "--trust-code" in outcome.err
    assert not marker.exists()


def test_no_token_and_no_training_row_is_stored(parsp, config, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hf_not-a-real-token")
    with config.with_name("colours.jsonl").open("a") as file:
        file.write('{"prompt": "a private remark", "answer": "warm"}\n')
    assert parsp("run", config, "--out", tmp_path / "run", "--set", "processor.token=${MY_TOKEN}").status == 0
    stored = b"".join(file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert b"colours" in stored and b"not-a-real-token" not in stored and b"private remark" not in stored
