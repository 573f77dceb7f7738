import pytest
import torch
from torch.nn.functional import normalize

import tiny
from parsp_mm import Example, Learner, Task
from parsp_mm.model.batches import Encoded
from parsp_mm.protection import labels
from parsp_mm.protection.moments import Moments


def rows_of(answer, count=3):
    return [Encoded.of((5, 6, 20 + at, *[7] * at), answer) for at in range(count)]


def remembered(backbone, *tasks):
    memory = Moments(rows=99, positions=None, layer_share=0.3)
    for rows in tasks:
        memory = memory.remember(backbone, rows, 0)
    return memory.tensors["2.mlp_out.steps"], memory.tensors["2.mlp_out.means"].float()


def naive_mean(backbone, rows, target):
    """Of the last layer's neurons where they predict that target, from the model's own forward pass."""
    seen = []
    with backbone.blocks[-1].output.module.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, -1])):
        for row in rows:
            backbone.model(torch.tensor([row.prompt + row.targets[:target]]))
    return normalize(normalize(torch.stack(seen).detach()).mean(0), dim=0)


def test_each_later_token_of_a_label_is_remembered_by_the_mean_of_its_rows():
    backbone = tiny.adapter()
    first, second, later = rows_of((10, 11, 2), 4), rows_of((10, 12, 13), 5), rows_of((14, 15))
    steps, means = remembered(backbone, first + second, later)
    wanted = {11: (first, 1), 2: (first, 2), 12: (second, 1), 13: (second, 2), 15: (later, 1)}
    assert sorted(steps[:, 1].tolist()) == sorted(wanted)
    naive = torch.stack([naive_mean(backbone, *wanted[token]) for token in steps[:, 1].tolist()])
    torch.testing.assert_close(means, naive, atol=1e-3, rtol=0)


def test_the_growth_that_is_foretold_is_what_a_task_adds():
    rows = rows_of((10, 11, 2), 4) + rows_of((10, 12, 13), 5) + rows_of((14, 15), 2) + rows_of((16, 2), 1) * 9
    memory = Moments(rows=99, positions=None, layer_share=0.3)
    tensors = memory.remember(tiny.adapter(), rows, 0).tensors
    assert memory.added_bytes([80], rows) == tensors["2.mlp_out.sketch"].nbytes + tensors["2.mlp_out.means"].nbytes


def test_no_mean_is_kept_of_prose_of_a_rare_answer_or_of_copies():
    rows = rows_of((10,) * 17) + rows_of((11, 2), 2) + rows_of((11, 3), 2) + rows_of((12, 2), 1) * 9
    steps, means = remembered(tiny.adapter(), rows)
    assert (steps.shape, means.shape) == ((0, 2), (0, 80))


def test_a_task_keeps_only_its_commonest_steps(monkeypatch):
    monkeypatch.setattr(labels, "MOST_STEPS", 1)
    assert remembered(tiny.adapter(), rows_of((10, 11)) + rows_of((12, 13), 4))[0][:, 1].tolist() == [13]


@pytest.mark.parametrize(
    ("new", "tokens"),
    [
        ([(10, 14, 2)], [11]),
        ([(10, 11, 14, 2)], [2]),
        ([(10, 2)], [11]),
        ([(10, 11, 2)], []),
        ([(10, 11, 2), (10, 14, 2)], [11]),
        ([(14, 10, 15, 2)], []),
        ([(10,) * 17], []),
    ],
)
def test_an_old_label_is_contested_where_a_new_one_parts_from_it(new, tokens):
    steps = torch.tensor(list(labels.steps_of(rows_of((10, 11, 2))[0]).values()))
    assert steps[labels.contested(steps, [row for one in new for row in rows_of(one, 1)]) > 0, 1].tolist() == tokens


def test_old_labels_that_are_contested_at_one_place_share_its_weight():
    old = [(10, 11), (10, 12), (13, 11), (14, 11)]
    steps = torch.tensor([step for one in old for step in labels.steps_of(rows_of(one)[0]).values()])
    assert labels.contested(steps, rows_of((10, 15)) + rows_of((13, 15))).tolist() == [0.5, 0.5, 1, 0]


@pytest.mark.parametrize(
    ("given", "expected"),
    [([[10, 11], [10, 11], [12], []], True), ([[10, 11], [10], [10, 11, 12], [11]], False), ([], False)],
)
def test_old_labels_are_given_if_half_of_the_answers_are_whole_ones(given, expected, monkeypatch):
    backbone = tiny.adapter()
    steps, _ = remembered(backbone, rows_of((10, 11, backbone.prompter.end_token)))
    monkeypatch.setattr(labels, "continued", lambda *_: given)
    assert labels.gives_old_labels(backbone, rows_of((13,), len(given)), steps) == expected


def labelled(name, answer, **settings):
    return Task(name, [Example(row.prompt, answer) for row in tiny.examples(name, 8)], **settings)


def test_a_new_label_leaves_an_old_one_that_begins_alike_unless_it_corrects_it(model_folder, tmp_path, no_figures):
    learner = Learner.from_pretrained(model_folder, method={"max_disturbance": 1}, training={"epochs": 2})
    learner.learn(labelled("colours", "the one"))
    learner.save(tmp_path)

    def moved(*, hold_labels, corrects):
        going_on = Learner.load(tmp_path)
        going_on.configure(method={"hold_labels": hold_labels})
        course, new = going_on._course, labelled("animals", "the my", corrects=corrects)
        memory, weight = course.memory().tensors, course.backbone.blocks[-1].output.module.weight
        (mean,) = memory["2.mlp_out.means"][
            labels.contested(memory["2.mlp_out.steps"], course.encode(new, "train")) > 0
        ]
        before = weight.clone()
        going_on.learn(new)
        return float(((weight - before).detach() @ mean.float()).norm())

    assert moved(hold_labels=True, corrects=False) < 0.2 * moved(hold_labels=False, corrects=False)
    assert moved(hold_labels=True, corrects=True) == moved(hold_labels=False, corrects=True)
