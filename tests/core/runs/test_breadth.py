import json
from dataclasses import replace

import peft
import pytest
import torch
from torch.nn.functional import normalize

import tiny
from parsp_mm import Example, Learner, ParspError, Task
from parsp_mm.hashing import digest
from parsp_mm.methods.parsp import Parsp
from parsp_mm.protection.moments import ENERGY, kinds_of_positions
from parsp_mm.store.audit import audit_run
from parsp_mm.training.session import Session

NARROW, WIDE = ["2.ffn"], ["1.attention", "1.ffn", "2.attention", "2.ffn"]


def rows(count=16):
    return [Example(f"red {at}", str(at % 3)) for at in range(count)]


def region(task, **method):
    session = Session(tiny.learner(method=method)._course, task)
    session.discard()
    return list(session.update.region)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (Task("labels", rows()), WIDE),
        (Task("few", rows(15) * 2), NARROW),
        (Task("correction", rows(), corrects=True), NARROW),
        (Task("documents", [Example(text=row.prompt) for row in rows()]), NARROW),
        (Task("long", [replace(row, answer="red " * 70) for row in rows()]), NARROW),
    ],
    ids=lambda one: getattr(one, "name", ""),
)
def test_the_kind_of_task_chooses_the_region(task, expected):
    assert region(task) == expected


def test_a_correction_is_wide_where_the_model_gives_a_label_that_it_was_taught():
    learner = tiny.learner(method={"max_disturbance": 9, "stiffness": 1}, training={"epochs": 10})
    learner.learn(Task("old", [replace(row, answer="the one") for row in rows()]))
    assert learner.ask(rows()[0].prompt) == "the one"
    session = Session(learner._course, Task("new", rows(), corrects=True))
    session.discard()
    assert list(session.update.region) == WIDE


def test_a_given_breadth_is_kept():
    assert region(Task("few", rows(4)), breadth="wide") == WIDE
    assert region(Task("labels", rows()), breadth="narrow") == NARROW
    with pytest.raises(ParspError, match="breadth"):
        tiny.learner(method={"breadth": "broad"})


def test_the_heads_of_a_narrow_task_are_remembered_too():
    backbone, seen = tiny.adapter(), []
    (row,) = tiny.encoded(backbone, "colours", 1)
    with backbone.layouts[1].blocks[0].output.module.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])):
        backbone.model(torch.tensor([row.inputs]))
    keys, (kinds,) = normalize(seen[0].detach(), dim=1), kinds_of_positions([row])
    naive = sum(ENERGY[kind] / kinds.count(kind) * key.outer(key) for key, kind in zip(keys, kinds, strict=True))
    memory = Parsp(projection="damped").new_memory().remember(backbone, [row], 0)
    torch.testing.assert_close(memory.tensors["1.attn_out.moment"], naive, atol=1e-4, rtol=1e-3)


def test_a_run_of_both_breadths_passes_the_audit_and_exports_as_an_adapter(model_folder, tmp_path, no_figures):
    learner = Learner.from_pretrained(model_folder)
    learner.learn(Task("few", rows(4)))
    learner.learn(Task("labels", rows()))
    assert [list(task.region) for task in learner._course.record.tasks] == [NARROW, WIDE]
    learner.save(tmp_path / "run")
    assert audit_run(tmp_path / "run").failures == []
    learner.export(tmp_path / "adapter", lora=True, rank=64)
    served, tokens = peft.PeftModel.from_pretrained(tiny.model(), tmp_path / "adapter"), torch.tensor([[5, 80, 91]])
    torch.testing.assert_close(served(tokens).logits, learner.model(tokens).logits, atol=1e-3, rtol=1e-3)


def test_a_run_that_recorded_no_breadth_goes_on_narrow(model_folder, tmp_path, no_figures):
    learner = Learner.from_pretrained(model_folder, method={"breadth": "narrow"})
    learner.learn(Task("few", rows(4)))
    learner.save(tmp_path)
    stored = json.loads((tmp_path / "run.json").read_text())
    del stored["seal"], stored["setup"]["method"]["breadth"], stored["tasks"][0]["method"]["breadth"]
    stored["format"] = 4
    stored["setup"]["training"]["round_each_task"] = False
    (tmp_path / "run.json").write_text(json.dumps(dict(stored, seal=digest(stored))))
    learner = Learner.load(tmp_path)
    learner.learn(Task("labels", rows()))
    assert list(learner._course.record.tasks[1].region) == NARROW
