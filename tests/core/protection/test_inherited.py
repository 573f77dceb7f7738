import tiny
from parsp_mm import Example, Task
from parsp_mm.protection.inherited import inherited_rows
from parsp_mm.protection.prototypes import by_label, prototype_of


def test_labels_that_the_model_gives_and_no_step_taught_are_rehearsed_under_the_tasks_frame():
    learner = tiny.learner(training={"epochs": 12})
    learner.learn(Task("colours", tiny.examples("colours", 32)))
    backbone = learner._course.backbone
    rows = [backbone.encode(Example(f"colours: {word} dog", "pet")) for word in tiny.FILLERS]

    def rehearsed(some):
        return {backbone.prompter.answer_text(row.targets) for row in some if not row.held}

    found = inherited_rows(backbone, rows, [], 0)
    requests = [backbone.prompter.decode(list(row.prompt)) for row in found]
    assert all("colours:" in text for text in requests)
    assert {"warm", "cold"} & rehearsed(found)
    old = [prototype_of(backbone, some) for some in by_label(tiny.encoded(backbone, "colours", 32))]
    assert not {"warm", "cold"} & rehearsed(inherited_rows(backbone, rows, old, 0))
