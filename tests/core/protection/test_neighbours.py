import torch

import tiny
from parsp_mm import Example, Task
from parsp_mm.model.batches import Encoded
from parsp_mm.model.decoding import answer
from parsp_mm.model.own_text import continued, packaged_prompts
from parsp_mm.model.prompt_passes import keep_prompts
from parsp_mm.protection import neighbours as module


def test_only_the_subject_is_replaced_and_the_answers_are_the_models_own():
    backbone = tiny.adapter()
    rows = [backbone.encode(Example(f"{start} red {end}", "cold")) for start, end in ("12", "34", "56")]
    (subject,) = backbone.prompter.tokens(" red")
    found = module.neighbours(backbone, rows)
    changes = [
        min(([a for a, b in zip(row.prompt, one.prompt, strict=False) if a != b] for row in rows), key=len)
        for one in found
    ]
    assert [subject] in changes and all(len(own) == 1 for own in changes)
    assert [backbone.prompter.decode(list(one.targets)) for one in found] == answer(backbone, found, 8)


def test_they_are_the_same_while_the_rows_prompts_are_kept():
    backbone = tiny.adapter()
    rows = [backbone.encode(Example(f"{start} red {end}", "cold")) for start, end in ("12", "34", "56")]
    expected = module.neighbours(backbone, rows)
    with backbone.keeping(keep_prompts(backbone, rows)):
        assert module.neighbours(backbone, rows) == expected != []


def test_rows_that_share_no_subject_have_none():
    backbone = tiny.adapter()
    assert module.neighbours(backbone, [backbone.encode(Example(word, "cold")) for word in "abc"]) == []


def test_labels_answer_general_requests_in_turn_but_no_taught_one():
    backbone, general = tiny.adapter(), packaged_prompts("general")
    taught = [Example(general[0].prompt, "cold"), Example("b", "hot"), Example("c", "red " * 20)]
    cold, hot, prose = rows = [backbone.encode(row) for row in taught]
    found = module.misplaced_labels(backbone, rows)
    assert {row.targets for row in found} == {cold.targets, hot.targets}
    assert {row.prompt for row in found} <= {backbone.encode(row).prompt for row in general} - {cold.prompt}
    assert cold.prompt in {row.prompt for row in module.misplaced_labels(backbone, [hot])}
    assert module.misplaced_labels(backbone, [prose]) == []


def test_a_correction_leaves_its_label_alone_after_other_requests(monkeypatch):
    def moved():
        learner = tiny.learner(method={"projection": "damped"}, training={"epochs": 2})
        backbone = learner._course.backbone
        tokens = torch.tensor([backbone.encode(Example(packaged_prompts("general")[1].prompt, "the one")).inputs])
        before = backbone.model(tokens).logits[0, -2:]
        rows = [Example(row.prompt, "the one") for row in tiny.examples("colours", 8)]
        learner.learn(Task("new", rows, corrects=True))
        return float((backbone.model(tokens).logits[0, -2:] - before).detach().norm())

    held = moved()
    monkeypatch.setattr("parsp_mm.methods.damping.misplaced_labels", lambda *_: [])
    assert held < 0.6 * moved()


def test_an_amended_answer_is_trained_from_where_it_changes_after_other_requests():
    backbone = tiny.adapter()
    prompt = backbone.encode(Example("a cat")).prompt
    (given,) = continued(backbone, [prompt], 8)
    ending = (given[5] + 1, 7, 0)
    found = module.amended_sentences(backbone, [Encoded.of(prompt, (*given[:5], *ending))])
    assert {(row.prompt[-5:], row.targets) for row in found} == {(tuple(given[:5]), ending)}
    assert len({row.prompt for row in found}) == len(found) > 8
    assert module.amended_sentences(backbone, [Encoded.of(prompt, (given[0] + 1, *given[1:]))]) == []
