import pytest

import tiny
from parsp_mm import Example, Task
from parsp_mm.model.sentences import sentences_of
from parsp_mm.training.loop import TaskTrainer

PARTS = ["A first sentence of some length.", " The second one is long too!", " No. And here is a third.", " Short."]


def test_each_later_sentence_is_a_row_and_short_ones_join_a_neighbour():
    backbone = tiny.adapter()
    (row,) = backbone.windows(Example(text="".join(PARTS)))
    found = [backbone.prompter.decode(list(one.tokens)) for one in sentences_of(backbone.prompter, row)]
    assert found == [PARTS[1], f"{PARTS[2]}{PARTS[3]}<eos>"]
    assert sentences_of(backbone.prompter, backbone.encode(Example("Tell me.", "".join(PARTS)))) == []


@pytest.mark.parametrize(("is_on", "rows"), [(True, 3), (False, 1)])
def test_they_join_their_documents_step(is_on, rows, monkeypatch):
    steps, gradient = [], TaskTrainer._gradient
    monkeypatch.setattr(TaskTrainer, "_gradient", lambda *given: steps.append(len(given[3])) or gradient(*given))
    task = Task("t", [Example(text="".join(PARTS))], objective="plain")
    tiny.learner(method={}, training={"epochs": 2, "sentences": is_on}).learn(task)
    assert steps == [rows, rows]
