import json
from dataclasses import replace

import pytest
import torch

import tiny
from parsp_mm import Example, Learner, Task
from parsp_mm.store.audit import audit_run
from parsp_mm.training.mislabelled import RIDGE, contradicted, votes_of_others

# The number of steps then says how many rows were trained.
ONE_EPOCH = {"epochs": 1, "batch_size": 8}


def clusters(sizes, spread, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.repeat_interleave(torch.tensor(sizes))
    centres = torch.randn(len(sizes), 64, generator=generator)
    return centres[labels] + spread * torch.randn(len(labels), 64, generator=generator), labels


def test_the_votes_are_those_of_a_regression_without_the_row():
    points, labels = clusters([5, 9, 12], 1.0)
    points, trusted = points / 8, torch.arange(26) % 4 > 0
    counts = labels[trusted].bincount().float()
    roots, wanted = (counts.mean() / counts[labels]).sqrt()[:, None], torch.eye(3)[labels] - 1 / 3
    for row, found in enumerate(votes_of_others(points, labels, trusted)):
        others = trusted & (torch.arange(26) != row)
        inputs = torch.cat([(roots * points)[others], RIDGE**0.5 * torch.eye(64)])
        outputs = torch.cat([(roots * wanted)[others], torch.zeros(64, 3)])
        torch.testing.assert_close(found, points[row] @ torch.linalg.lstsq(inputs, outputs).solution, atol=1e-4, rtol=0)


def test_wrong_labels_of_an_easy_task_are_found():
    points, labels = clusters([30] * 4, 1.0)
    is_wrong = torch.arange(120) % 5 == 0
    assert contradicted(points, (labels + is_wrong * (1 + torch.arange(120) % 3)) % 4).equal(is_wrong)


@pytest.mark.parametrize(
    ("sizes", "spread"),
    [([30] * 4, 1.0), ([30] * 4, 5.0), ([30] * 4, 1e3), ([100, 10, 10], 1.0), ([100, 10, 10], 4.0)],
    ids=["easy", "hard", "arbitrary", "uneven", "uneven and hard"],
)
def test_true_labels_are_left_alone(sizes, spread):
    assert not any(contradicted(*clusters(sizes, spread, seed)).any() for seed in range(5))


def noisy_task(folder, **settings):
    """Rows 1, 6, 11 and so on have the next word's answer, and the first comes six times."""
    pairs = [("red", "warm"), ("cat", "pet"), ("ant", "small")]
    fillers = [(first, second) for first in tiny.FILLERS for second in tiny.FILLERS][:20]
    rows = [
        Example(f"{' '.join([word] * 4)} {first} {second}", answer)
        for first, second in fillers
        for word, answer in pairs
    ]
    rows = [replace(row, answer=pairs[(at + 1) % 3][1]) if at % 5 == 0 else row for at, row in enumerate(rows)]
    tiny.write_rows(folder / "rows.jsonl", rows + rows[:1] * 5)
    return Task("colours", folder / "rows.jsonl", **settings)


def test_on_request_a_run_skips_them_and_says_which(model_folder, tmp_path, capsys, no_figures):
    learner = Learner.from_pretrained(model_folder, training=ONE_EPOCH | {"skip_mislabelled": True})
    learner.learn(noisy_task(tmp_path))
    assert "17 of 65 rows look mislabelled" in "".join(capsys.readouterr())
    learner.save(tmp_path / "run")
    (task,) = json.loads((tmp_path / "run/run.json").read_text())["tasks"]
    assert task["skipped_rows"] == [f"rows.jsonl, line {at}" for at in (*range(1, 60, 5), *range(61, 66))]
    assert len(task["losses"]) == 48 / 8 and audit_run(tmp_path / "run").failures == []
    assert "rows.jsonl, line 56" in next(tmp_path.rglob("doubted-rows.csv")).read_text()


@pytest.mark.parametrize(("keys", "corrects", "named"), [({}, False, 17), ({"skip_mislabelled": True}, True, 0)])
def test_by_default_and_in_a_correction_every_row_is_trained(model_folder, tmp_path, keys, corrects, named):
    learner = Learner.from_pretrained(model_folder, training=ONE_EPOCH | keys)
    learner.learn(noisy_task(tmp_path, corrects=corrects))
    (task,) = learner._course.record.tasks
    assert (task.skipped_rows, len(task.doubted_rows), len(task.losses)) == ([], named, 9)


def test_any_method_skips_them_on_request(model_folder, tmp_path):
    learner = Learner.from_pretrained(model_folder, method="lora", training={"epochs": 1, "skip_mislabelled": True})
    learner.learn(noisy_task(tmp_path))
    assert len(learner._course.record.tasks[0].skipped_rows) == 17
