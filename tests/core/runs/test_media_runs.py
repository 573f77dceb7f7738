"""Whole runs with pictures and with sounds, through the command line."""

import json
import shutil

import pytest
import soundfile
import torch
import transformers
from bs4 import BeautifulSoup

import tiny
import tiny_media
from parsp_mm import Example, Learner, Task
from parsp_mm.data.media.images import load_image
from parsp_mm.eval.vqa import Vqa
from parsp_mm.model.evaluation import score_rows
from parsp_mm.scratch import Scratch
from parsp_mm.training.loop import _in_runs

VISION = """\
model: ./model
method: {projection: hard, sparsity: 0.5, rank: 4, lr: 2e-2}
training: {epochs: 40, rows_per_medium: 2}
anchors: [{name: vqa, metric: vqa, train: vqa.jsonl, test: vqa.jsonl}]
tasks:
  - {name: words, train: words.jsonl, test: words.jsonl, epochs: 2}
  - {name: boxes, metric: grounding, train: boxes.csv, test: boxes.csv}
"""
SPEECH = """\
model: {model}
join: {{encoder: ./whisper, epochs: 20, lr: 2e-2, tasks: [{{name: hearing, train: naming.jsonl}}]}}
anchors: [{{name: naming, train: naming.jsonl, test: naming.jsonl, metric: wer}}]
tasks: [{{name: other, train: other.jsonl, test: other.jsonl}}]
"""


@pytest.fixture
def vision(tmp_path):
    tiny_media.save(tmp_path / "model", "idefics3")
    files = tiny_media.pictures(tmp_path / "my pictures")
    questions = [("colour?", [name] * 10, path) for name, path in files.items()] + [
        ("red?", ["yes"] * 10, files["red"])
    ]
    tiny.write_rows(tmp_path / "vqa.jsonl", [Example(text, answers=said, image=path) for text, said, path in questions])
    tiny.write_rows(tmp_path / "words.jsonl", tiny.examples("colours", 8))
    (tmp_path / "boxes.csv").write_text(
        "image,prompt,box\n" + 'my pictures\\red.png,<b>$it$</b>,"11.25, 15, 45, 45"\n' * 2
    )
    (tmp_path / "config.yaml").write_text(VISION)
    return tmp_path / "config.yaml"


def test_a_stream_mixes_text_and_pictures_and_its_export_answers_alike(parsp, vision, tmp_path):
    run, picture = tmp_path / "run", tmp_path / "my pictures/red.png"
    assert parsp("run", vision, "--out", run).status == 0
    assert json.loads((run / "results.json").read_text())["matrix"][1][1] == 100
    page = BeautifulSoup((run / "report.html").read_text(), "html.parser")
    assert {"In detail", "Places", "Answers that flipped"} <= {title.text for title in page.select("h2")}
    assert (run / "figures/places-boxes.png").exists()
    assert "yes/no by ranking" in (run / "tables/details-vqa.csv").read_text()
    assert parsp("ask", run, "<b>$it$</b>", "--image", picture, "--request", "box").out == "[15.7, 16.5, 47.2, 49.5]\n"
    scored = json.loads(parsp("eval", run, "--test", tmp_path / "boxes.csv", "--metric", "grounding").out)
    shared, areas = (45 - 15.75) * (45 - 16.5), (45 - 11.25) * 30 + 31.5 * 33
    assert (scored["score"], scored["mean IoU (%)"]) == (100, pytest.approx(100 * shared / (areas - shared), abs=0.01))

    assert parsp("export", run, tmp_path / "plain").status == 0
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "plain")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "plain")
    turn = [{"type": "image", "image": load_image(picture)}, {"type": "text", "text": "Locate: <b>$it$</b>"}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": turn}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    answer = model.generate(**inputs, max_new_tokens=19)[0, inputs["input_ids"].shape[1] :]
    assert processor.decode(answer, skip_special_tokens=True) == "box 3535"

    shutil.rmtree(tmp_path / "my pictures")
    assert parsp("learn", run, "--name", "later", "--train", tmp_path / "words.jsonl", "--set", "epochs=1").status == 0
    assert parsp("compare", run, "--out", tmp_path / "comparison").status == 0


def test_a_grid_gives_the_anchor_table(parsp, vision, tmp_path, no_figures):
    settings = ["--set", "grid.methods=[lora, full]", "--set", "training.epochs=1"]
    assert parsp("run", vision, "--out", tmp_path / "grid", *settings).status == 0
    header, *rows = (tmp_path / "grid/tables/anchors.csv").read_text("utf-8-sig").splitlines()
    assert (header, len(rows)) == ("anchor,group,before,after,change,from,to,AP,FP", 2)
    details = (tmp_path / "grid/tables/details-boxes.csv").read_text().splitlines()[1:]
    assert [line.partition(",")[0] for line in details] == ["zero-shot", "lora-seed0", "full-seed0"]


def test_a_bad_picture_stops_the_run_before_any_weight_is_loaded(parsp, vision, tmp_path):
    (tmp_path / "model/model.safetensors").unlink()
    (tmp_path / "my pictures/green.png").write_bytes(b"\x89PNG")
    done = parsp("run", vision, "--out", tmp_path / "run")
    assert done.status == 2
    assert "vqa.jsonl, line 3" in done.err and "green.png" in done.err


@pytest.mark.parametrize("name", ["llava", "qwen3_vl"])
def test_alternatives_get_the_models_own_probabilities_without_a_second_pass_over_the_picture(
    name, tmp_path, monkeypatch
):
    adapter, seen, lengths = tiny_media.adapter(name), [], []
    pictures = tiny_media.pictures(tmp_path)
    task = Task("t", test=[Example(text, "yes", image=path) for text, path in pictures.items()], metric="vqa")
    rows = list(map(adapter.encode, task.rows("test")))
    adapter.prepare(rows)
    monkeypatch.setattr(Vqa, "details", lambda _, __, prediction: seen.append(prediction.log_probabilities))
    with adapter.final_norm_module.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1])):
        score_rows(adapter, task, rows, Scratch())
    assert lengths[-1] < lengths[0] / 4
    for example, found in zip(task.rows("test"), seen, strict=True):
        for word in ("yes", "Yes", "no", "No"):
            inputs = adapter._process(adapter.render(example) + word, example.files)
            count = len(adapter.prompter.tokenizer(word)["input_ids"])
            steps = adapter.model(**inputs).logits[0, -count - 1 : -1].log_softmax(dim=-1)
            assert found[word] == pytest.approx(
                steps[range(count), inputs["input_ids"][0, -count:]].sum().item(), abs=1e-3
            )


def test_runs_keep_every_row_and_put_a_pictures_rows_together(tmp_path):
    adapter = tiny_media.adapter("llava")
    rows = [
        adapter.encode(Example(word, "a", image=path))
        for word in tiny.FILLERS[:4]
        for path in tiny_media.pictures(tmp_path).values()
    ]
    ordered = _in_runs(rows, 2, seed=0)
    assert set(ordered) == set(rows) and len(ordered) == 12
    assert all(first.media_key == second.media_key for first, second in zip(ordered[::2], ordered[1::2], strict=True))


@pytest.fixture
def speech(tmp_path):
    tiny_media.save_whisper(tmp_path / "whisper")
    for task in tiny_media.media_tasks("audio", tmp_path / "clips"):
        tiny.write_rows(tmp_path / f"{task.name}.jsonl", task.train)
    (tmp_path / "config.yaml").write_text(SPEECH.format(model=tiny.save(tmp_path / "language")))
    return tmp_path / "config.yaml"


def test_a_joined_run_moves_with_its_model_and_resumes(parsp, speech, tmp_path, no_figures):
    done = parsp("run", speech, "--out", tmp_path / "run")
    assert done.status == 0, done.err
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    again = parsp("run", speech, "--out", moved)
    assert "already finished" in again.err and "Joining" not in again.err
    assert parsp("audit", moved).status == 0
    assert parsp("ask", moved, "what", "--audio", tmp_path / "clips/red.wav", "--max-new-tokens", 2).status == 0
    assert "other settings" in parsp("run", speech, "--out", moved, "--set", "join.epochs=1").err


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_joining_trains_the_projector_alone(parsp, speech, tmp_path, family):
    language = tiny.save(tmp_path / family, family)
    if family == "gpt2":
        tiny.tokenizer(None).save_pretrained(language)
        (language / "chat_template.jinja").unlink()
    losses = []
    for epochs in (1, 20):
        settings = ["--set", f"model={language}", "--set", f"join.epochs={epochs}"]
        done = parsp("join", speech, "--out", tmp_path / str(epochs), *settings)
        assert done.status == 0, done.err
        learner = Learner.from_pretrained(tmp_path / str(epochs))
        losses.append(learner.evaluate(Task("t", test=tmp_path / "naming.jsonl", metric="nll")))
    assert losses[1] < losses[0] - 0.1
    assert tiny.same_weights(tiny.weights(learner.model.language_model), tiny.weights(tiny.model(family)))
    whisper = transformers.WhisperModel.from_pretrained(tmp_path / "whisper").encoder
    assert tiny.same_weights(tiny.weights(learner.model.audio_tower), tiny.weights(whisper))
    mel = torch.randn(1, 16, 200)
    torch.testing.assert_close(learner.model.pooled_frames(mel, 25), whisper(mel).last_hidden_state.view(25, -1))


def test_peak_pooling_gives_a_constant_token_and_one_for_the_clip(parsp, speech, tmp_path):
    settings = ["--set", "join.pooling=peak", "--set", "join.frames_per_token=750"]
    assert parsp("join", speech, "--out", tmp_path / "joined", *settings).status == 0
    assert parsp("check", tmp_path / "joined").status == 0
    learner, mel = Learner.from_pretrained(tmp_path / "joined"), torch.randn(1, 16, 200)
    frames = learner.model.audio_tower(mel).last_hidden_state[0]
    expected = torch.stack([0 * frames[0], frames.max(dim=0).values - frames.mean(dim=0)])
    torch.testing.assert_close(learner.model.pooled_frames(mel, 2), expected)
    row = learner._course.backbone.encode(Example("", "a", audio=tmp_path / "clips/red.wav"))
    assert len(row.media[0].places) == 2


def test_a_clip_too_long_for_the_joined_model_is_found_before_the_projector_trains(parsp, speech, tmp_path):
    soundfile.write(tmp_path / "long.wav", torch.zeros(24000).numpy(), 8000)
    tiny.write_rows(tmp_path / "other.jsonl", [Example("", "a", audio=tmp_path / "long.wav")])
    done = parsp("run", speech, "--out", tmp_path / "run")
    assert done.status == 2
    assert "other.jsonl, line 1" in done.err and "Joining" not in done.err


def test_boxes_are_learned_where_a_looking_head_lies_below_all_that_trains(tmp_path):
    text = tiny_media.IDEFICS["text_config"] | {"num_hidden_layers": 10}
    parts = tiny_media.model("idefics3", text_config=text), tiny_media.processor("idefics3")
    learner = Learner(*parts, adapter="smolvlm-centred", method=tiny.METHOD | {"projection": "damped"})
    task = tiny_media.media_tasks("image", tmp_path)[1]
    assert learner.evaluate(task) > learner.learn(task)["other"]
