"""`parsp run` and what follows it, end to end on a tiny model."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
from parsp_mm.files import checksum
from parsp_mm.store.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_figures")


def results(folder):
    return json.loads((folder / "results.json").read_text())


def fingerprints(folder):
    return [task.fingerprint for task in RunFolder.open(folder).record.tasks]


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_results_follow_the_public_contract(finished):
    found = results(finished)
    (first, unscored), (kept, second) = found["matrix"]
    assert (found["method"], found["tasks"], unscored) == ("parsp", ["colours", "animals"], None)
    assert first > found["zero_shot"][0]
    assert second > found["zero_shot"][1]
    assert (found["ap"], found["fp"]) == pytest.approx(((first + second) / 2, (kept + second) / 2))
    assert found["forget"] == pytest.approx(found["ap"] - found["fp"])
    assert len(found["anchors"]["general"]) == 3
    assert not (finished / "work").exists()
    assert (finished / "tasks/001/update.safetensors").stat().st_mode == (finished / "run.json").stat().st_mode


@pytest.mark.parametrize(("after", "stage"), [([], 2), (["--after", "colours"], 1)])
def test_an_export_gives_the_reported_scores_in_plain_transformers(parsp, finished, tmp_path, after, stage):
    assert parsp("export", finished, tmp_path / "out", *after).status == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    for column, name in enumerate(results(finished)["tasks"][:stage]):
        hits = []
        for row in RunFolder.open(finished).predictions(stage, name):
            chat = [{"role": "user", "content": row["prompt"]}]
            inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            tokens = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
            answer = tokenizer.decode(tokens, skip_special_tokens=True)
            assert answer.startswith(row["prediction"].rstrip("\ufffd"))
            hits.append(answer.strip().lower() == row["answer"])
        assert 100 * sum(hits) / len(hits) == pytest.approx(results(finished)["matrix"][stage - 1][column])
    assert "not empty" in parsp("export", finished, tmp_path / "out").err


def test_eval_and_ask_use_the_stored_model(parsp, finished):
    scored = parsp("eval", finished, "--test", finished.parent / "animals-test.jsonl")
    assert json.loads(scored.out) == {"metric": "accuracy", "score": results(finished)["matrix"][1][1], "rows": 12}
    row = next(row for row in RunFolder.open(finished).predictions(2, "animals") if row["score"])
    asked = parsp("ask", finished, row["prompt"], "--show-prompt")
    assert asked.out == f"{row['answer']}\n"
    assert f"<s>user\n{row['prompt']}<end>" in asked.err


def test_learn_needs_no_old_data_and_gives_the_longer_streams_weights(parsp, config, finished, tmp_path):
    config.write_text("".join(config.read_text().splitlines(keepends=True)[:-1]))
    assert parsp("run", config, "--out", tmp_path / "run").status == 0
    shutil.rmtree(config.parent)
    moved = shutil.move(tmp_path / "run", tmp_path / "mövéd run")

    files = ["--train", finished.parent / "animals.jsonl", "--test", finished.parent / "animals-test.jsonl"]
    assert parsp("learn", moved, "--name", "animals", *files).status == 0
    assert fingerprints(moved) == fingerprints(finished)
    found = results(moved)
    assert (found["matrix"], found["fp"]) == (results(finished)["matrix"], results(finished)["fp"])
    assert parsp("audit", moved).status == 0


def test_an_old_test_file_that_has_changed_gives_way_to_the_stored_rows(parsp, config, tmp_path):
    run, learn = tmp_path / "run", ["--train", config.with_name("sizes.jsonl"), "--set", "epochs=1"]
    assert parsp("run", config, "--out", run, "--set", "training.epochs=1").status == 0
    tiny.write_rows(config.with_name("colours-test.jsonl"), tiny.examples("colours", 3))
    assert parsp("learn", run, "--name", "sizes", *learn).status == 0
    before, after = ([row["prompt"] for row in RunFolder.open(run).predictions(at, "colours")] for at in (1, 3))
    assert before == after
    shutil.rmtree(run / "predictions")
    assert "colours is not scored" in parsp("learn", run, "--name", "again", *learn).err
    assert [score is None for score in results(run)["matrix"][3]] == [True, False, True, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--name", "colours"], "already has a task"),
        (["--name", "new", "--test", "nowhere.csv"], "no such file"),
        (["--name", "new", "--set", "lr=1e38"], "NaN or infinite"),
    ],
)
def test_a_failed_learn_leaves_the_run_as_it_was(parsp, finished, run_copy, options, message):
    before = contents(run_copy)
    outcome = parsp("learn", run_copy, "--train", finished.parent / "sizes.jsonl", *options)
    assert outcome.status == 2
    assert message in outcome.err
    assert contents(run_copy) == before


def test_a_nan_loss_stops_the_run_and_leaves_the_last_task_intact(parsp, config, finished, tmp_path):
    outcome = parsp("run", config, "--out", tmp_path / "run", "--set", "tasks.animals.lr=1e38")
    assert outcome.status == 2
    assert "task 'animals': the loss became NaN" in outcome.err
    assert fingerprints(tmp_path / "run") == fingerprints(finished)[:1]
    assert parsp("audit", tmp_path / "run").status == 0


def test_scoring_only_the_ends_gives_the_same_summaries(parsp, config, tmp_path):
    config.write_text(config.read_text() + "  - {name: sizes, train: sizes.jsonl, test: sizes-test.jsonl}\n")
    for scoring in ("all", "ends", "minimal"):
        assert parsp("run", config, "--out", tmp_path / scoring, "--set", f"scoring={scoring}").status == 0
    every, ends, minimal = (results(tmp_path / scoring) for scoring in ("all", "ends", "minimal"))
    assert ends["matrix"][1][0] is None
    assert (ends["ap"], ends["fp"], ends["anchors"]) == (every["ap"], every["fp"], every["anchors"])
    assert minimal["matrix"] == ends["matrix"]
    ((anchor, curve),) = every["anchors"].items()
    assert minimal["anchors"] == {anchor: [curve[0], None, None, curve[-1]]}
    assert parsp("compare", tmp_path / "all", tmp_path / "minimal", "--out", tmp_path / "both").status == 0


def test_the_audit_passes_a_sound_run(parsp, finished, finished_hard):
    usual, hard = parsp("audit", finished), parsp("audit", finished_hard)
    assert usual.status == hard.status == 0
    assert "Promises kept: region" in usual.out and "Promises kept: region, null space" in hard.out


def inside_the_null_space(tensors, key):
    tensors[f"{key}/values"] *= 1.001


def into_the_protected_space(tensors, key):
    tensors[f"{key}/values"] += 0.01 * tensors[f"{key}/basis"][:, 0]


def outside_the_region(tensors, key):
    tensors[f"{key}/columns"][0] = min(set(range(80)) - set(tensors[f"{key}/columns"].tolist()))


def without_its_basis(tensors, key):
    tensors[f"{key}/basis"] = torch.zeros_like(tensors[f"{key}/basis"])


@pytest.mark.parametrize(
    ("alter", "finding"),
    [
        (inside_the_null_space, "not the weights that the run recorded"),
        (into_the_protected_space, "the null space is broken"),
        (outside_the_region, "the region is broken"),
        (without_its_basis, "no valid basis"),
    ],
)
def test_the_audit_fails_an_altered_delta_even_if_its_checksum_is_updated(
    parsp, finished_hard, tmp_path, alter, finding
):
    run_copy = shutil.copytree(finished_hard, tmp_path / "copy")
    name = "tasks/002/update.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(run_copy / name).items()}
    alter(tensors, next(key for key in tensors if "mlp_out" in key).partition("/")[0])
    save_file(tensors, run_copy / name)
    assert f"{name} is missing or was changed" in parsp("audit", run_copy).out
    assert parsp("ask", run_copy, "hello").status == 2

    manifest = json.loads((run_copy / "run.json").read_text())
    manifest["files"][name] = checksum(run_copy / name)
    (run_copy / "run.json").write_text(json.dumps(manifest))
    outcome = parsp("audit", run_copy)
    assert outcome.status == 1
    assert finding in outcome.out


def test_the_audit_says_by_how_much_the_printed_method_breaks_each_promise(parsp, config, tmp_path):
    assert (
        parsp(
            "run",
            config,
            "--out",
            tmp_path / "run",
            "--set",
            "method={name: parsp-paper, sparsity: 0.3, rank: 12, lr: 2e-2}",
        ).status
        == 0
    )
    outcome = parsp("audit", tmp_path / "run")
    assert outcome.status == 1
    assert "of the change's norm" in outcome.out
    assert "|delta U| / |delta| is 0." in outcome.out


def test_a_truncated_update_fails_the_audit(parsp, run_copy):
    file = run_copy / "tasks/001/update.safetensors"
    file.write_bytes(file.read_bytes()[:100])
    assert parsp("audit", run_copy).status == 1


def test_a_changed_base_model_is_named_and_a_moved_one_accepted(parsp, finished, model_folder, tmp_path):
    other = tiny.save(tmp_path / "other", seed=1)
    assert "the base model has changed" in parsp("audit", finished, "--model", other).err
    assert parsp("audit", finished, "--model", shutil.copytree(model_folder, tmp_path / "moved")).status == 0


def test_a_newer_format_and_a_damaged_manifest_are_refused(parsp, run_copy):
    manifest = json.loads((run_copy / "run.json").read_text())
    cases = {
        "Upgrade parsp-mm": json.dumps(manifest | {"format": 99}),
        "is damaged": json.dumps(manifest)[:500],
        "outside the run": json.dumps(manifest | {"files": {"../elsewhere": ""}}),
    }
    for message, text in cases.items():
        (run_copy / "run.json").write_text(text)
        outcome = parsp("audit", run_copy)
        assert outcome.status == 2
        assert message in outcome.err


def test_a_run_stored_before_a_key_existed_still_matches_its_config(parsp, config, run_copy, no_figures):
    stored = json.loads((run_copy / "run.json").read_text())
    del stored["config"]["training"]["rows_per_medium"], stored["config"]["method"]["memory_budget_gb"]
    del stored["config"]["join"]
    (run_copy / "run.json").write_text(json.dumps(stored))
    assert "already finished" in parsp("run", config, "--out", run_copy).err
