import io
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import tiny_chats
import torch
import transformers
from safetensors.torch import load_file
from tiny_chats import CALLING, TOOLS, turn

import tiny
from parsp_mm import Example, Learner, ParspError, Task
from parsp_mm.protection.deltas import Delta, to_tensors
from parsp_mm.store.exporting import STAGING, export
from parsp_mm.store.folder import RunFolder
from parsp_mm.store.low_rank import Changes
from parsp_mm.store.record import memory_file, update_file

PROBE = torch.tensor([[5, 80, 91, 17, 200]])
LORA = {"method": {"name": "lora", "lr": 1e-2}, "training": {"epochs": 2}}


def card_of(folder, language):
    return re.findall(rf"```{language}\n(.*?)\n```", (folder / "README.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def taught(model_folder):
    learner = Learner.from_pretrained(model_folder, **LORA)
    learner.learn(tiny.task("colours"))
    return learner


@pytest.mark.parametrize("key", ["0.mlp_in.0", "0.mlp_out.0"])
@pytest.mark.parametrize("kinds", ["f", "rc", "FrrG", "fc" * 9, "w"])
def test_the_factors_are_the_sum_of_any_deltas_and_their_cut_is_the_nearest(key, kinds, taught):
    backbone, run = taught._course.backbone, taught._course.run.copy()
    (matrix,) = (one for one in backbone.matrices if one.key == key)
    (rows, columns), random = matrix.shape, torch.Generator().manual_seed(0)
    total, run.record.tasks = torch.zeros(matrix.shape, dtype=torch.float64), []
    for stage, kind in enumerate(kinds, start=1):
        some = torch.randperm(48, generator=random)[:5]
        shape = (5 if kind in "rF" else rows, 5 if kind in "cG" else columns)
        parts = {"rows": some} if kind in "rF" else {"columns": some} if kind in "cG" else {}
        parts |= {"left": torch.randn(shape[0], 3, generator=random)} if kind in "fFG" else {}
        delta = Delta(values=torch.randn(3 if "left" in parts else shape[0], shape[1], generator=random), **parts)
        total[delta.where] += delta.dense()
        run.record.tasks.append(replace(taught._course.record.tasks[0], stage=stage))
        run.add(update_file(stage), to_tensors({key: delta}))
    changes = Changes(run, backbone)
    left, right = changes.exact(matrix)
    assert len(right) == changes.ranks[key] <= min(48, sum({"w": 48, "r": 5, "c": 5}.get(one, 3) for one in kinds))
    torch.testing.assert_close((left @ right).double(), total, atol=1e-4, rtol=1e-4)
    error = torch.dist(torch.mm(*changes.cut(matrix, 2)).double(), total)
    assert float(error) == pytest.approx(float(torch.linalg.svdvals(total)[2:].norm()), rel=1e-3)


def test_the_default_adapter_is_exact_however_large_and_a_cut_one_says_what_it_costs(
    parsp, finished, model_folder, tmp_path
):
    assert "is exact" in parsp("export", finished, tmp_path / "exact", "--lora").err
    assert "points against the run" in parsp("export", finished, tmp_path / "cut", "--lora", "--rank", 1).err
    run = Learner.load(finished).model(PROBE).logits
    for name, is_same in (("exact", True), ("cut", False)):
        base = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
        served = peft.PeftModel.from_pretrained(base, tmp_path / name)
        assert torch.allclose(served(PROBE).logits, run, atol=1e-3) == is_same
    assert len({file.stat().st_mode for file in (tmp_path / "exact").iterdir()}) == 1


def test_under_pipeline_an_adapter_stops_given_what_the_export_says_to_pass(
    model_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    learner = Learner.from_pretrained(model_folder, method=LORA["method"], training={"epochs": 25})
    learner.learn(tiny.task("colours"))
    learner.export("adapter", lora=True)
    assert "generation_config=GenerationConfig.from_pretrained" in capsys.readouterr().err
    settings, row = transformers.GenerationConfig.from_pretrained("adapter"), tiny.examples("colours", 1)[0]
    (served,) = transformers.pipeline("text-generation", "adapter")(
        [turn("user", row.prompt)], generation_config=settings
    )
    assert served["generated_text"][-1]["content"] == learner.ask(row.prompt) == row.answer


def test_a_cut_adapter_leaves_the_model_alone(taught, tmp_path):
    before = tiny.weights(taught.model)
    taught.export(tmp_path, lora=True, rank=1)
    assert tiny.same_weights(tiny.weights(taught.model), before)
    assert {min(one.shape) for one in load_file(tmp_path / "adapter_model.safetensors").values()} == {1}


@pytest.mark.parametrize("lora", [False, True])
def test_an_export_holds_no_row_no_path_and_no_escape_code(lora, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(Path.home())
    learner = Learner.from_pretrained(model_folder, **LORA)
    learner.learn(
        Task("red\x1b[31m`\x9b", tiny.examples("colours", 8), tiny.examples("colours", 4), instruction="Sort\x1b\x85.")
    )
    learner.export(tmp_path, lora=lora)
    for file in tmp_path.iterdir():
        assert str(model_folder.parent).encode() not in file.read_bytes(), file
    card = (tmp_path / "README.md").read_text()
    assert "drifted" in card and not re.search("warm|orange|[\x1b\x85\x9b]", card)
    assert json.loads(card_of(tmp_path, "json")[0]) == {"messages": [turn("user", "Sort\x1b\x85.\nYOUR PROMPT")]}


def test_an_export_alone_builds_the_runs_prompts_and_its_card_has_each_tasks_request(tmp_path):
    settings = {"template_options": {"enable_thinking": False}, "system": "You are the desk."}
    learner = tiny_chats.learner("qwen3", "<|im_end|>", 2048, **settings, **LORA)
    learner.learn(Task("sorting", [Example("red", "warm", instruction="Sort.", choices=["warm", "cold"])]))
    learner.learn(Task("calling", [Example(messages=[turn("system", "Track."), *CALLING], tools=TOOLS)], epochs=1))
    learner.export(tmp_path)
    sorting, calling = map(json.loads, card_of(tmp_path, "json"))
    assert calling == {"messages": [turn("system", "Track."), turn("user", "YOUR PROMPT")], "tools": TOOLS}
    served = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert served.apply_chat_template(
        sorting["messages"], add_generation_prompt=True, tokenize=False, enable_thinking=True
    ) == (
        "<|im_start|>system\nYou are the desk.<|im_end|>\n<|im_start|>user\nSort.\nOptions: warm, cold\nYOUR PROMPT"
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    assert learner.processor.chat_template == tiny_chats.REAL["qwen3"].read_text()
    again = Learner.from_pretrained(tmp_path, template_options={"enable_thinking": True}, system="Other.", **LORA)
    assert re.fullmatch(r"<\|im_start\|>system\nOther.[^y]*assistant\n", again._course.backbone.render(Example("red")))


def test_a_model_without_a_template_is_exported_with_one_that_asks_as_the_run_did(tmp_path):
    learner = Learner(tiny.model(), tiny.tokenizer(None), system="Sort.", **LORA)
    learner.learn(tiny.task("colours"))
    learner.export(tmp_path)
    served = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (
        served.apply_chat_template([turn("user", "red")], add_generation_prompt=True, tokenize=False)
        == "Sort.\n\nred\nAnswer:"
    )


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("config.json", '"rms_norm_eps": 1e-06', '"rms_norm_eps": 0.1', "logits are .* off"),
        ("config.json", '"llama"', '"no_such_type"', "does not load"),
        ("chat_template.jinja", "<s>assistant", "<s>model", "another prompt"),
        ("generation_config.json", '"repetition_penalty": 1.0', '"repetition_penalty": 1e-4', "greedily"),
        ("generation_config.json", "    2,", "", "stops at"),
    ],
)
def test_an_export_that_would_answer_otherwise_fails_and_says_why(
    file, old, new, reason, taught, tmp_path, monkeypatch
):
    def damage(_, folder, __):
        text = (folder / file).read_text()
        assert old in text
        (folder / file).write_text(text.replace(old, new))

    monkeypatch.setattr("parsp_mm.training.shipping.complete_config", damage)
    with pytest.raises(ParspError, match=reason):
        taught.export(tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_a_checkpoint_has_what_llama_cpp_and_ollama_read(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    for family, changes in (("llama", {"rope_parameters": rope}), ("qwen3_5_text", {"mtp_num_hidden_layers": 1})):
        (tiny.save(base := tmp_path / f"{family}-base", family, **changes) / "tokenizer.model").write_bytes(b"pieces")
        learner = Learner.from_pretrained(base, **LORA)
        learner.learn(tiny.task("colours", 4, epochs=1, metric="nll"))
        learner.export(tmp_path / family)
        assert (tmp_path / family / "tokenizer.model").read_bytes() == b"pieces"
    llama, qwen = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("llama", "qwen3_5_text"))
    assert (llama["rope_theta"], llama["rope_scaling"]["factor"], qwen["mtp_num_hidden_layers"]) == (500, 2, 0)


def test_a_checkpoints_config_is_spelt_as_the_published_one_unless_the_model_differs(tmp_path):
    published = tiny.save(tmp_path / "base", "granitemoehybrid") / "config.json"
    published.write_text(published.read_text().replace("full_attention", "attention"))
    for name, changes, kind in (("same", {}, "attention"), ("other", {"rms_norm_eps": 0.1}, "full_attention")):
        model = transformers.AutoModelForCausalLM.from_pretrained(published.parent, **changes)
        (learner := Learner(model, tiny.tokenizer(), **LORA)).learn(tiny.task("colours", 4, epochs=1, metric="nll"))
        learner.export(tmp_path / name)
        assert json.loads((tmp_path / name / "config.json").read_text())["layer_types"] == [kind] * 3


@pytest.mark.parametrize("moved", [0, 1, 2])
def test_an_export_that_is_killed_blocks_no_retry_and_takes_nothing_else_away(moved, tmp_path, monkeypatch):
    def save(folder):
        for name in ("config.json", "model.safetensors", "old.txt"):
            (folder / name).write_text("first")

    def rename(source, target, renamed=[], own=Path.rename):  # noqa: B006
        if len(renamed) == moved:
            # What a kill would leave.
            shutil.copytree(tmp_path / "out", tmp_path / "killed")
        renamed.append(own(source, target))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        export(save, tmp_path / "out", {})
    killed = tmp_path / "killed"
    assert (killed / STAGING).exists() and not (killed / "config.json").exists()
    (killed / "mine.txt").touch()
    with pytest.raises(ParspError, match="not empty"):
        export(save, killed, {})
    (killed / "mine.txt").unlink()
    export(lambda folder: (folder / "config.json").write_text("second"), killed, {})
    assert list(killed.iterdir()) == [killed / "config.json"]


def test_a_second_export_to_a_folder_does_not_disturb_the_first(tmp_path):
    def save(folder):
        (folder / "config.json").touch()
        with pytest.raises(ParspError, match="another process"):
            export(save, tmp_path, {})

    export(save, tmp_path, {})
    assert list(tmp_path.iterdir()) == [tmp_path / "config.json"]


def test_an_export_reads_one_run_while_a_writer_takes_its_last_task_back(
    parsp, run_copy, model_folder, tmp_path, no_figures
):
    reader = Learner.load(run_copy)
    assert parsp("undo", run_copy).status == 0
    reader.export(tmp_path / "adapter", lora=True)
    served = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(model_folder), tmp_path / "adapter"
    )
    torch.testing.assert_close(served(PROBE).logits, reader.model(PROBE).logits, atol=1e-3, rtol=1e-3)


def test_a_rounded_export_is_rounded_once_and_leaves_the_model_alone(finished, tmp_path):
    before = tiny.weights((learner := Learner.load(finished)).model)
    learner.export(tmp_path, dtype="bfloat16")
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert tiny.same_weights(tiny.weights(opened), {name: weight.bfloat16() for name, weight in before.items()})
    assert tiny.same_weights(tiny.weights(learner.model), before)
    assert "in this export" in (tmp_path / "README.md").read_text()


def test_the_cost_of_rounding_counts_the_matrices_of_every_task(model_folder, tmp_path):
    learner = Learner.from_pretrained(model_folder, method={"projection": "hard", "sparsity": 0.02, "lr": 1e-5})
    before = tiny.weights(learner.model)
    for name in ("colours", "animals"):
        learner.learn(tiny.task(name, 4, epochs=1, metric="nll"))
    learner.export(tmp_path, dtype="bfloat16")
    changed = [one for name, one in tiny.weights(learner.model).items() if not torch.equal(one, before[name])]
    error = torch.cat([(one.bfloat16() - one).flatten() for one in changed]).norm()
    change = torch.tensor([task.delta_norm for task in learner._course.record.tasks]).norm()
    said = re.search(r"error of (\d+)%", (tmp_path / "README.md").read_text())[1]
    assert int(said) == pytest.approx(float(100 * error / change), rel=0.01, abs=1)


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
