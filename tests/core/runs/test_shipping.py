import io
import json

import peft
import pytest
import torch
import transformers

import tiny
from parsp_mm import Learner, registry
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.low_rank import cut_to_rank, summed_changes
from parsp_mm.store.record import memory_file

PROBE = torch.tensor([[5, 80, 91, 17, 200]])


@pytest.mark.parametrize("family", [name for name in tiny.CONFIGS if name in registry.adapters.entries()])
def test_an_adapter_gives_the_runs_logits_under_peft(family, tmp_path):
    learner = tiny.learner(family, training={"epochs": 1})
    learner.learn(tiny.task("colours", 8, metric="nll"))
    before = tiny.weights(learner.model)
    learner.export(tmp_path, lora=True, rank=64)
    assert tiny.same_weights(tiny.weights(learner.model), before)
    served, expected = peft.PeftModel.from_pretrained(tiny.model(family), tmp_path), learner.model(PROBE).logits
    torch.testing.assert_close(served(PROBE).logits, expected, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(tiny.model(family)(PROBE).logits, expected, atol=1e-2)


def test_the_cut_errs_less_on_what_is_remembered_than_a_plain_one():
    learner = tiny.learner(method={"max_disturbance": 1, "breadth": "narrow"})
    learner.learn(tiny.task("colours"))
    run, backbone = learner._course.run, learner._course.backbone
    (change,), cut = summed_changes(run, backbone).values(), cut_to_rank(run, backbone, 2)
    left, values, right = torch.linalg.svd(change, full_matrices=False)
    moment = run.tensors(run.record.memory)["2.mlp_out.moment"]
    ours, plain, whole = (
        float((error @ moment @ error.T).trace())
        for error in (change - cut.deltas["2.mlp_out.0"].dense(), left[:, 2:] * values[2:] @ right[2:], change)
    )
    assert ours < plain and cut.kept == pytest.approx(1 - ours / whole, abs=0.01)


def test_an_export_has_a_card_without_rows_and_files_that_others_can_read(parsp, finished, tmp_path):
    outcome = parsp("export", finished, tmp_path, "--lora")
    config, card = json.loads((tmp_path / "adapter_config.json").read_text()), (tmp_path / "README.md").read_text()
    assert "points against the run" in outcome.err and config["r"] == config["lora_alpha"] == 8
    assert "colours" in card and "drifted" in card and "warm" not in card and str(finished.parent) not in card
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1


def test_a_rounded_export_is_rounded_once_and_leaves_the_model_alone(finished, tmp_path):
    before = tiny.weights((learner := Learner.load(finished)).model)
    learner.export(tmp_path, dtype="bfloat16")
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert tiny.same_weights(tiny.weights(opened), {name: weight.bfloat16() for name, weight in before.items()})
    assert tiny.same_weights(tiny.weights(learner.model), before)
    assert "in this export" in (tmp_path / "README.md").read_text()


def test_a_full_disk_is_one_message_and_leaves_nothing(parsp, finished, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise Exception("No space left on device (os error 28)")

    monkeypatch.setattr("transformers.PreTrainedTokenizerBase.save_pretrained", fail)
    assert "No space left" in parsp("export", finished, tmp_path / "out").err
    assert list(tmp_path.iterdir()) == []


def test_predict_answers_as_the_run_was_scored_and_resumes(parsp, finished, tmp_path):
    run, out = RunFolder.open(finished), tmp_path / "out.jsonl"
    (tmp_path / "rows.csv").write_text("\n".join(["prompt", *(row["prompt"] for row in run.predictions(2, "animals"))]))
    command = ["predict", finished, "--input", tmp_path / "rows.csv", "--max-new-tokens", 5]
    for stage, after in ((2, "animals"), (0, "base")):
        found = [json.loads(line)["prediction"] for line in parsp(*command, "--after", after).out.splitlines()]
        assert found == [row["prediction"].strip() for row in run.predictions(stage, "animals")]
    assert parsp(*command, "--out", out).status == 0
    out.write_bytes((whole := out.read_bytes())[:200])
    assert parsp(*command, "--out", out).status == 0 and out.read_bytes() == whole
    assert "something other" in parsp(*command, "--out", out, "--after", "base").err and out.read_bytes() == whole


def test_chat_answers_each_line(parsp, finished, monkeypatch):
    row = next(row for row in RunFolder.open(finished).predictions(2, "animals") if row["score"])
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{row['prompt']}\nand?\n/new\n{row['prompt']}\n"))
    lines = parsp("chat", finished, "--max-new-tokens", 4).out.splitlines()
    assert lines[0] == lines[-1] == row["answer"] and len(lines) >= 3


def test_a_stage_whose_memory_is_gone_is_still_rounded_and_exported(model_folder, tmp_path, no_figures):
    learner = Learner.from_pretrained(model_folder, training={"epochs": 1, "undo_depth": 0})
    for name in ("colours", "animals"):
        learner.learn(tiny.task(name, 8))
    learner.save(tmp_path / "run")
    earlier = Learner.load(tmp_path / "run", after="colours")
    assert not (tmp_path / "run" / memory_file(2)).exists() and (tmp_path / "run" / memory_file(3)).exists()
    earlier.export(tmp_path / "plain", dtype="bfloat16")
    assert "rounded once" in (tmp_path / "plain/README.md").read_text()
