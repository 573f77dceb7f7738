import pytest
import torch

import tiny
from parsp_mm import Example, Task
from parsp_mm.model.own_text import continued
from parsp_mm.protection.look_alikes import HELD_TOKENS, answered_as_now, look_alikes
from parsp_mm.protection.objectives import Objective
from parsp_mm.report.findings import findings
from parsp_mm.training.corrections import outdated_rows
from parsp_mm.training.spill_over import has_spilled

TAUGHT = {("we", "are", "at", "27", "tanner"), ("billing",)}


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("It is in Paris.", "Well, we are at 27 Tanner Street.", True),
        ("It is in Paris.", "Billing.", True),
        ("It is in Paris.", "It stands in Paris.", False),
        ("It is in Paris.", "Ask billing about it.", False),
        ("We are at 27 Tanner Road.", "We are at 27 Tanner Street.", False),
        ("It is in Paris.", "", False),
    ],
)
def test_an_answer_spills_by_gaining_taught_words(before, after, expected):
    assert has_spilled(TAUGHT, "Where is the tower?", before, after) is expected


def test_a_run_keeps_what_the_model_really_answered_and_names_what_spilled(tmp_path, no_figures):
    learner, base = tiny.learner(training={"epochs": 12}), tiny.adapter()
    learner.learn(Task("colours", tiny.examples("colours", 32)))
    run = learner._course.run
    asked = run.spill_over(run.record.tasks[0])
    for backbone, key in ((base, "before"), (learner._course.backbone, "after")):
        answers = continued(backbone, [backbone.encode(Example(row["request"])).prompt for row in asked], 16)
        assert [backbone.prompter.decode(one).strip() for one in answers] == [row[key] for row in asked]
    assert all(row["has_spilled"] for row in asked if row["after"] in ("warm", "cold"))
    spilled = sum(row["has_spilled"] for row in asked)
    assert spilled and any(f"{spilled} of {len(asked)} model-written" in note for note in findings(run))
    learner.save(tmp_path)
    assert "model-written request" in (tmp_path / "report.html").read_text()


def test_a_held_row_costs_its_divergence_from_the_model_as_it_was():
    before, after = tiny.adapter(), tiny.adapter()
    taught = before.encode(Example("a cat", "pet"))
    (held,) = answered_as_now(before, [before.encode(Example("a wolf")).prompt], 4)
    with torch.no_grad():
        after.model.get_output_embeddings().weight.mul_(0.7)

    def chances(backbone, row):
        return backbone.model(torch.tensor([row.inputs])).logits[0, list(row.predicting)].softmax(dim=1)

    old = chances(before, held).topk(HELD_TOKENS)
    old, new = (
        torch.cat([one, 1 - one.sum(dim=1, keepdim=True)], dim=1)
        for one in (old.values, chances(after, held).gather(1, old.indices))
    )
    plain = -chances(after, taught).gather(1, torch.tensor(taught.targets)[:, None]).log().sum()
    with after.batch([taught, held]) as batch:
        loss = Objective(after).loss(batch, torch.zeros(len(batch.targets)))
    torch.testing.assert_close(loss, plain + (old * (old / new).log()).sum(), rtol=1e-3, atol=1e-3)


def test_held_rows_do_not_dilute_a_tasks_own_loss(monkeypatch):
    def first_loss():
        learner = tiny.learner(training={"epochs": 1})
        learner.learn(Task("colours", tiny.examples("colours", 32)))
        return learner._course.record.tasks[0].losses[0]

    alone = first_loss()
    prompts = [tiny.adapter().encode(row).prompt for row in tiny.examples("animals", 8)]
    monkeypatch.setattr(Objective, "made_up", lambda self, *_: answered_as_now(self.backbone, prompts, 8))
    assert first_loss() == pytest.approx(alone, rel=1e-3)


def test_small_talk_is_held_beside_questions_that_begin_as_the_tasks_do():
    backbone = tiny.adapter()
    rows = look_alikes(backbone, ["whale"], [], 0)
    assert all(row.held for row in rows)
    assert {"user\nwhale" in backbone.prompter.decode(row.prompt) for row in rows} == {True, False}


def test_a_correction_says_whether_the_overruled_answer_is_still_given():
    learner = tiny.learner(training={"epochs": 12})
    learner.learn(Task("colours", rows := tiny.examples("colours", 32)))
    changed = [Example(row.prompt, "wild") for row in rows if row.prompt.endswith("red")]
    before = [learner.ask(row.prompt, max_new_tokens=4) for row in changed]
    learner.learn(Task("changed", changed, corrects=True))
    after = [learner.ask(row.prompt, max_new_tokens=4) for row in changed]
    entry = learner._course.record.tasks[-1]
    assert (entry.overruled_rows, entry.still_overruled) == (len(changed), sum(map(str.__eq__, before, after)))
    assert any("the overruled answer was still given" in note for note in findings(learner._course.run))


def test_a_new_version_overrules_only_the_facts_that_it_lacks():
    answers = ["A service costs $45.", "The manager is Priya Oakes.", "We open at 8."]
    assert outdated_rows(answers, "Service: $55. Manager: Priya Oakes. Open from 8.") == [0]
    assert outdated_rows(answers, "The mill was built in 1820.") == outdated_rows(answers, "") == []


def test_requests_begin_only_with_words_that_several_rows_begin_with():
    backbone = tiny.adapter()
    prompts = ["Where is the mill?", "Where is the inn?", "Where was I?", "Ada Quill lives where?"]
    openings = Objective(backbone).openings([backbone.encode(Example(prompt, "here")) for prompt in prompts])
    assert sorted(openings) == ["Where", "Where is", "Where is"]
