import random
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

import tiny
import tiny_media
from parsp_mm import Example, Learner, Task
from parsp_mm.model.batches import Encoded
from parsp_mm.protection import rehearsal
from parsp_mm.protection.moments import Moments
from parsp_mm.protection.prototypes import Prototype, by_label, prototype_of
from parsp_mm.protection.rehearsal import made_up_rows
from parsp_mm.training.session import Session

EMPTY = Moments(rows=99, positions=None, layer_share=0.3)


def rows_of(answer, middles, frame=(5, 6, 7)):
    return [Encoded.of((*frame[:-1], *middle, frame[-1]), answer) for middle in middles]


def label(answer, frame=(5, 6, 7)):
    return Prototype(answer, frame, (1.0,) * len(frame))


def test_a_prototype_has_the_tokens_that_several_prompts_share_and_no_other():
    rows = rows_of((9, 2), [(20, 30, 40, 40), (21, 30, 31), (22, 31), (30, 23)])
    (found,) = EMPTY.remember(tiny.adapter(), rows + rows[:1] * 5, 0).prototypes
    assert found == Prototype((9, 2), (5, 6, 30, 31, 7), (1, 1, 0.75, 0.5, 1))


def test_nothing_is_kept_of_a_label_of_two_rows_of_general_rows_or_when_none_are_rehearsed():
    backbone, rare, usual = tiny.adapter(), rows_of((9,), [(20,), (21,)]), rows_of((10,), [(20,), (21,), (22,)])
    assert by_label(rare * 9 + usual) == [usual]
    assert [one.answer for one in EMPTY.remember(backbone, rare * 9 + usual, 0).prototypes] == [(10,)]
    for memory in (EMPTY.as_general(), tiny.learner(method={"rehearsed_rows": 0})._course.memory()):
        assert memory.remember(backbone, usual, 0).prototypes == []


@pytest.mark.parametrize("rows", [1, 2])
def test_a_memory_of_one_or_two_rows_a_task_keeps_no_prototype(rows):
    memory = Moments(rows=rows, positions=None, layer_share=0.3)
    assert memory.remember(tiny.adapter(), rows_of((10,), [(20,), (21,), (22,)]), 0).prototypes == []


def test_made_up_rows_have_each_token_as_often_as_the_real_ones():
    generator, prototype = random.Random(0), Prototype((9, 2), (5, 30, 31, 7), (1, 0.75, 0.25, 1))
    rows = [prototype.made_up(generator) for _ in range(2000)]
    counts = Counter(token for row in rows for token in row.prompt)
    assert {token: count / 2000 for token, count in counts.items()} == pytest.approx(
        {5: 1, 30: 0.75, 31: 0.25, 7: 1}, abs=0.04
    )
    assert {(row.prompt[0], row.prompt[-1], row.targets) for row in rows} == {(5, 7, (9, 2))}


@pytest.mark.parametrize(("family", "kind"), [("idefics3", "image"), ("qwen3_vl", "image"), ("qwen2_audio", "audio")])
def test_a_made_up_medium_is_the_mean_of_the_labels_and_can_be_run(family, kind, tmp_path):
    backbone = tiny_media.adapter(family)
    files = (tiny_media.pictures if kind == "image" else tiny_media.clips)(tmp_path).values()
    rows = [backbone.encode(Example("what", "red", **{kind: path})) for path in files]
    row = Prototype.from_tensors(prototype_of(backbone, rows).to_tensors()).made_up(random.Random(0))
    assert (row.length, row.targets, row.media[0].places) == (rows[0].length, rows[0].targets, rows[0].media[0].places)
    if family == "idefics3":
        found = [backbone.features(one.media[0].medium) for one in rows]
        means = {name: sum(one[name] for one in found) / len(found) for name in found[0]}
        torch.testing.assert_close(row.media[0].medium.features, means)
    with backbone.batch([row, rows[0]]) as batch:
        made_up, real = backbone.logits(batch.inputs, batch.answer_positions).chunk(2)
    assert made_up.isfinite().all() and not torch.allclose(made_up, real)


def test_labels_are_rehearsed_as_they_are_like_the_new_rows_and_rival_their_answers():
    alike, rival, unlike = label((11, 2)), label((9, 3)), label((12, 2), (50, 51, 52))
    new = rows_of((9, 2), [(20,), (21,), (22,)])
    backbone = tiny.adapter()
    counts = Counter(row.targets for row in made_up_rows(backbone, [alike, rival, unlike], new, 20, 0, corrects=False))
    assert counts[9, 3] > counts[11, 2] > counts[12, 2] == 0
    assert 19 <= counts.total() <= 21
    assert made_up_rows(backbone, [unlike], new, 20, 0, corrects=False) == []


def test_a_correction_does_not_rehearse_the_answer_that_it_overrules(monkeypatch):
    backbone = tiny.adapter()
    warm, cold, new = (backbone.encode(Example("the red", answer)) for answer in ("warm", "cold", "pet"))
    monkeypatch.setattr(rehearsal, "answer", lambda *_: ["warm"])
    old = [label(row.targets, row.prompt) for row in (warm, cold)]
    for corrects, expected in ((False, {warm, cold}), (True, {cold})):
        assert set(made_up_rows(backbone, old, [new], 20, 0, corrects=corrects)) == expected


def look_alike(name):
    rows = [Example(row.prompt.partition(": ")[2], row.answer) for row in tiny.examples(name, 24)]
    return Task(name, rows, rows, metric="nll")


def test_rehearsal_keeps_the_labels_of_a_look_alike_task():
    losses = {}
    for rows in ({}, {"rehearsed_rows": 0}):
        learner = tiny.learner(method=tiny.METHOD | {"max_disturbance": 100} | rows, training={"epochs": 12})
        learner.learn(look_alike("colours"))
        with Session(learner._course, look_alike("animals")) as session:
            session.train()
        losses[bool(session.update.made_up)] = learner.evaluate(look_alike("colours"))
    assert losses[True] < 0.5 * losses[False]


def test_another_trainers_gradients_carry_the_rehearsal_and_the_penalty_once():
    learner = tiny.learner(method={"rehearsed_rows": 4})
    learner.learn(look_alike("colours"))
    with Session(learner._course, look_alike("animals")) as session:
        for parameter in session.parameters:
            torch.nn.init.normal_(parameter, std=0.001)
        # Computed whole, as the naive loss is.
        rows, session.update.kept_prompts = session.update.made_up, None
        logits = torch.cat([learner.model(torch.tensor([row.inputs])).logits[0, row.predicting] for row in rows])
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor([one for row in rows for one in row.targets]))
        expected = torch.autograd.grad(len(rows) / 24 * loss + session.update.penalty(), session.parameters)
        session.hand_over()
        for _ in range(2):
            sum(parameter.sum() for parameter in session.parameters).backward()
        found = [parameter.grad / 2 - 1 for parameter in session.parameters]
        torch.testing.assert_close(found, list(expected), atol=1e-4, rtol=1e-3)


def test_no_file_of_a_run_holds_a_training_rows_text(model_folder, tmp_path, no_figures):
    secrets = ["QZXJ", "KVFH", "%&=+", "7W19", "GYNU"]
    rows = [Example(f"the red {secret}", "warm") for secret in secrets[:3]] + [Example(secrets[3], secrets[4])]
    learner = Learner.from_pretrained(model_folder)
    learner.learn(Task("private", rows))
    learner.learn(tiny.task("animals"))
    learner.save(tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [(path, one) for path in files for one in secrets[:4] if one.encode() in path.read_bytes()]
    memories = [load_file(path) for path in tmp_path.glob("memory-*")]
    whole = [one for memory in memories for one in memory.values() if not one.is_floating_point()]
    kept = tiny.tokenizer().decode(torch.cat(whole))
    assert "red" in kept and not set(kept) & set("".join(secrets))


def test_an_old_reply_is_only_held_and_an_old_label_is_trained():
    backbone, answers = tiny.adapter(), ("pet", "this one is a pet")
    old = [prototype_of(backbone, [backbone.encode(Example(f"{n} cat", one)) for n in range(3)]) for one in answers]
    found = made_up_rows(
        backbone, old, [backbone.encode(Example(f"{n} cat", "wild")) for n in range(3)], 64, 0, corrects=False
    )
    assert {(backbone.prompter.answer_text(row.targets), bool(row.held)) for row in found} == set(
        zip(answers, (False, True), strict=True)
    )


def test_labels_of_plain_text_are_rehearsed_though_they_have_no_frame():
    rows = [Encoded.of((20 + at, 30 + at), (9,)) for at in range(3)]
    found = made_up_rows(tiny.adapter(), [Prototype((8,), (40,), (0.5,))], rows, 64, 0, corrects=False)
    assert {(row.prompt, row.targets) for row in found} == {((40,), (8,))}
