import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tiny
from parsp_mm import Example, ParspError, Task
from parsp_mm.model.checkpointing import is_checkpointing
from parsp_mm.store.folder import RunFolder
from parsp_mm.training.loop import rate_factor


def trained(task=None, method=None, **training):
    learner = tiny.learner(method=method, training={"epochs": 2} | training)
    learner.learn(task or tiny.task("colours"))
    return learner


def entry(learner):
    return learner._course.record.tasks[-1]


def test_the_rate_rises_and_falls_linearly():
    assert [rate_factor(step, 6, 1 / 3) for step in range(6)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rate_factor(0, 1, 0.1) == rate_factor(0, 1, 1.0) == 1


def test_training_equals_a_plain_adamw_loop_on_the_answers():
    task = Task("mixed", [Example("red", "warm"), Example("the big blue ship", "cold and wild")])
    learner = trained(task, {"name": "full", "lr": 1e-3}, epochs=4, warmup=0.5, weight_decay=0.1)

    model = tiny.model()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    rows = [{key: torch.tensor([values]) for key, values in row.items()} for row in learner.encode(task)]
    counts = [int((row["labels"] != -100).sum()) for row in rows]
    losses = []
    for factor in (0.5, 1, 1, 0.5):
        optimiser.param_groups[0]["lr"] = 1e-3 * factor
        loss = sum(model(**row).loss * count for row, count in zip(rows, counts, strict=True)) / sum(counts)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    assert entry(learner).losses == pytest.approx(losses, abs=1e-4)
    torch.testing.assert_close(tiny.weights(learner.model), tiny.weights(model), atol=1e-4, rtol=0)


def test_accumulation_equals_a_larger_batch_when_answers_differ_in_length():
    task = Task("t", [Example(f"the {'red ' * count}", "warm " * (count + 1)) for count in range(8)])
    whole, split = trained(task, batch_size=8), trained(task, batch_size=2, gradient_accumulation=4)
    assert entry(split).losses == pytest.approx(entry(whole).losses, abs=1e-4)


@pytest.mark.parametrize("method", [None, "lora"])
def test_checkpointing_changes_nothing_and_is_switched_off_again(method):
    plain, checkpointed = trained(method=method), trained(method=method, gradient_checkpointing=True)
    assert tiny.same_weights(tiny.weights(plain.model), tiny.weights(checkpointed.model))
    assert not is_checkpointing(checkpointed.model)
    assert tiny.hooks(checkpointed.model) == 0


def test_early_stopping_returns_to_the_best_epoch():
    train = tiny.examples("colours", 16)
    contrary = [Example(row.prompt, "cold" if row.answer == "warm" else "warm") for row in train]
    learner = trained(Task("t", train, validation=contrary), {"name": "lora", "lr": 1e-2}, epochs=40, patience=2)
    losses = entry(learner).validation_losses
    assert len(losses) < 40
    assert losses.index(min(losses)) == len(losses) - 3
    assert learner.evaluate(Task("v", test=contrary, metric="nll")) == pytest.approx(min(losses), abs=1e-4)


def test_test_rows_cannot_be_validation_rows():
    rows = tiny.examples("colours", 4)
    with pytest.raises(ParspError, match="early stopping must never see"):
        trained(Task("t", rows, rows, validation=rows))


def test_test_rows_do_not_affect_the_weights():
    rows = tiny.examples("colours", 16)
    scored, blind = trained(Task("t", rows, tiny.examples("sizes", 4))), trained(Task("t", rows))
    assert tiny.same_weights(tiny.weights(scored.model), tiny.weights(blind.model))


def test_losses_reach_tensorboard(parsp, config, tmp_path, no_figures):
    assert parsp("run", config, "--out", tmp_path / "run", "--set", "training.log_with=tensorboard").status == 0
    events = EventAccumulator(str(tmp_path / "run/logs/parsp")).Reload()
    for task in RunFolder.open(tmp_path / "run").record.tasks:
        assert [event.value for event in events.Scalars(f"{task.name}/loss")] == pytest.approx(task.losses)
        assert len(task.losses) >= 6
