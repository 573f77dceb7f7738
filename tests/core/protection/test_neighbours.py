import tiny
from parsp_mm import Example
from parsp_mm.model.decoding import answer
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
    assert [backbone.prompter.decode(list(one.targets[:-1])) for one in found] == answer(backbone, found, 8)


def test_rows_that_share_no_subject_have_none():
    backbone = tiny.adapter()
    assert module.neighbours(backbone, [backbone.encode(Example(word, "cold")) for word in "abc"]) == []
