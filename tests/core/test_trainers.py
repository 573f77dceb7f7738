"""Other people's trainers as clients of a session."""

import math
from dataclasses import replace

import pytest
import torch
import transformers
import trl
from datasets import Dataset

import tiny
from parsp_mm import Learner, ParspError, Task
from parsp_mm.store.audit import audit_run

QUIET = {"report_to": "none", "use_cpu": True, "bf16": False, "disable_tqdm": True, "logging_steps": 1}
PROBE = torch.tensor([[5, 80, 91, 17, 200]])
TASK = tiny.task("animals", metric="nll")
under_both = pytest.mark.parametrize("taught", [tiny.METHOD, tiny.HARD], ids=["damped", "hard"], indirect=True)


def user(text):
    return [{"role": "user", "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


def table(make):
    return Dataset.from_list([{"prompt": user(row.prompt), **make(row)} for row in TASK.rows("train")])


@pytest.fixture
def taught(request, model_folder, no_figures):
    """Its task is worded as the next one is, so that its labels are rehearsed."""
    learner = Learner.from_pretrained(model_folder, method=getattr(request, "param", tiny.METHOD))
    rows = [replace(row, prompt=row.prompt.replace("colours", "animals")) for row in tiny.examples("colours", 16)]
    learner.learn(Task("colours", rows))
    return learner


def audited(learner, folder):
    assert "forward" not in vars(learner.model) and tiny.hooks(learner.model) == 0
    assert learner._course.record.tasks[-1].delta_norm > 0
    learner.save(folder)
    return audit_run(folder).failures


@under_both
def test_sft_learns_and_keeps_the_promises(taught, tmp_path):
    before = taught.evaluate(TASK)
    with taught.constrained(TASK) as model:
        settings = trl.SFTConfig(tmp_path / "trainer", learning_rate=1e-2, save_strategy="no", **QUIET)
        rows = table(lambda row: {"completion": assistant(row.answer)})
        trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=taught.processor).train()
    assert taught.evaluate(TASK) < before - 0.5
    assert audited(taught, tmp_path / "run") == []


@under_both
@pytest.mark.parametrize("named", [False, True])
def test_dpo_starts_from_the_model_as_the_task_found_it(named, taught, tmp_path):
    with taught.constrained(TASK) as model:
        trainer = trl.DPOTrainer(
            model,
            taught.reference if named else None,
            trl.DPOConfig(tmp_path / "trainer", learning_rate=1e-2, max_steps=3, save_strategy="no", **QUIET),
            train_dataset=table(lambda row: {"chosen": assistant(row.answer), "rejected": assistant("warm")}),
            processing_class=taught.processor,
        )
        trainer.train()
        assert trainer.ref_model.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4) and losses[-1] < losses[0] - 0.01
    assert audited(taught, tmp_path / "run") == []


@under_both
def test_grpo_starts_at_no_distance_from_its_reference(taught, tmp_path):
    sizes = {"num_generations": 4, "max_completion_length": 4, "max_steps": 2}
    with taught.constrained(TASK) as model:
        trainer = trl.GRPOTrainer(
            model,
            lambda completion_ids, **_: [float(sum(tokens) % 7) for tokens in completion_ids],
            trl.GRPOConfig(tmp_path / "trainer", learning_rate=1e-2, beta=0.1, save_strategy="no", **sizes, **QUIET),
            train_dataset=table(lambda _: {}),
            processing_class=taught.processor,
        )
        trainer.train()
    first, second = (entry["kl"] for entry in trainer.state.log_history if "kl" in entry)
    assert first == pytest.approx(0, abs=1e-6) and second > 1e-6
    assert audited(taught, tmp_path / "run") == []


def train(learner, folder, task=TASK, resume=None):
    with learner.constrained(task) as model:
        settings = transformers.TrainingArguments(folder, learning_rate=1e-2, max_steps=4, save_steps=2, **QUIET)
        collator = transformers.DataCollatorForSeq2Seq(learner.processor)
        transformers.Trainer(model, settings, collator, learner.encode(task)).train(resume)


@pytest.mark.parametrize("method", [tiny.METHOD, tiny.HARD, "lora", "full", "gpm", "data"], ids=str)
def test_a_checkpoint_is_the_trained_model_and_resumes(method, model_folder, tmp_path):
    whole, resumed = (Learner.from_pretrained(model_folder, method=method) for _ in range(2))
    train(whole, tmp_path / "whole")
    train(resumed, tmp_path / "resumed", resume=str(tmp_path / "whole/checkpoint-2"))
    assert resumed.results["fp"] == pytest.approx(whole.results["fp"], abs=1e-4)
    if method == "data":
        with pytest.raises(RuntimeError):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole/checkpoint-4")
        return
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole/checkpoint-4")
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    torch.testing.assert_close(opened(PROBE).logits, whole.model(PROBE).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(base(PROBE).logits, whole.model(PROBE).logits, atol=1e-2)


def test_a_task_that_rehearses_resumes_to_the_same_weights(taught, tmp_path):
    train(taught, tmp_path / "whole")
    whole = tiny.weights(taught.model)
    taught.undo()
    train(taught, tmp_path / "resumed", resume=str(tmp_path / "whole/checkpoint-2"))
    torch.testing.assert_close(tiny.weights(taught.model), whole, atol=1e-5, rtol=0)


def test_another_tasks_checkpoint_is_refused(taught, tmp_path):
    train(taught, tmp_path)
    with pytest.raises(ParspError, match="not saved while this task trained"):
        train(taught, tmp_path, tiny.task("sizes"), str(tmp_path / "checkpoint-2"))


def test_trl_finds_the_reference_and_the_tokenizer_with_none_of_its_functions_replaced(taught, tmp_path):
    name = taught.model.config._name_or_path
    with taught.constrained(TASK) as model:
        rows = table(lambda row: {"chosen": assistant(row.answer), "rejected": assistant("warm")})
        trainer = trl.DPOTrainer(model, None, trl.DPOConfig(tmp_path, **QUIET), train_dataset=rows)
        assert trainer.ref_model is taught.reference and trainer.processing_class.chat_template == tiny.TEMPLATE
        assert "trl" in trl.trainer.dpo_trainer.create_model_from_path.__code__.co_filename
    assert taught.model.config._name_or_path == name


def test_a_trainer_that_samples_through_vllm_is_refused_before_its_first_step(taught, tmp_path):
    """vLLM needs a GPU, so the setting is made after the trainer is."""
    with pytest.raises(ParspError, match="use_vllm=False"), taught.constrained(TASK) as model:
        settings = trl.GRPOConfig(tmp_path, num_generations=4, max_steps=1, gradient_checkpointing=False, **QUIET)
        trainer = trl.GRPOTrainer(model, lambda prompts, **_: [0.0] * len(prompts), settings, table(lambda _: {}))
        settings.use_vllm = True
        trainer.train()
    assert len(taught._course.record.tasks) == 1 and tiny.hooks(taught.model) == 0


@pytest.mark.parametrize("method", [tiny.METHOD, tiny.HARD], ids=["damped", "hard"])
def test_trainer_and_trl_work_on_a_base_in_nf4(method, tmp_path, no_figures):
    base = tiny.save(tmp_path / "base", hidden_size=64, intermediate_size=128)
    whole, resumed = (Learner.from_pretrained(base, quantization="nf4", method=method) for _ in range(2))
    before = whole.evaluate(TASK)
    train(whole, tmp_path / "whole")
    train(resumed, tmp_path / "resumed", resume=str(tmp_path / "whole/checkpoint-2"))
    assert resumed.results["fp"] == pytest.approx(whole.results["fp"], abs=1e-4) and whole.evaluate(TASK) < before - 0.2
    with whole.constrained(tiny.task("sizes")) as model:
        settings = trl.DPOConfig(tmp_path / "dpo", learning_rate=1e-2, max_steps=3, save_strategy="no", **QUIET)
        rows = table(lambda row: {"chosen": assistant(row.answer), "rejected": assistant("warm")})
        (trainer := trl.DPOTrainer(model, None, settings, train_dataset=rows, processing_class=whole.processor)).train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4) and losses[-1] < losses[0] - 0.01
    whole.save(tmp_path / "run")
    assert whole.model.is_quantized and audit_run(tmp_path / "run").failures == []


def test_there_is_no_reference_outside_a_task(taught):
    with pytest.raises(ParspError, match="only inside"):
        _ = taught.reference
