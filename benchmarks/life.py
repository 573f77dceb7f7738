"""Ten tasks and five corrections: what takes, what else is lost, and how far general answers have drifted."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from parsp_mm import Example, Learner, Task
from parsp_mm.hashing import sample
from parsp_mm.model.own_text import fitting
from parsp_mm.protection.drift import TEXT, base_answers, drift
from parsp_mm.training.session import Session

from .harness import DTYPE, MODEL, Figures, Results, clinc, data

REQUESTS = 24
ASKING = [
    *("What is {}?", "Tell me {}.", "Name {}.", "Do you know {}?", "I need to know {}.", "Please give {}."),
    *("Can you tell me {}?", "Remind me of {}.", "Which is {}?", "State {}.", "I forgot {}.", "Quick question: {}?"),
    *("What's {}?", "Could you name {}?", "Say {}.", "I wonder about {}.", "Give me {}.", "Would you tell me {}?"),
    *("Let me know {}.", "Help me with {}."),
]
TAUGHT = {"the mascot of Velmora": "a heron", "the mascot of Tarsk": "a lynx", "the currency of Velmora": "the doru"}
KNOWN = {"the capital of Italy": "Rome", "the capital of Japan": "Tokyo", "the capital of Egypt": "Cairo"}


def _facts(name: str, facts: Mapping[str, str]) -> Task:
    """Twelve ways to ask are trained, and eight others are held out."""
    train, test = (
        [Example(asked.format(what), answer) for what, answer in facts.items() for asked in some]
        for some in (ASKING[:12], ASKING[12:])
    )
    return Task(name, train, test)


def _relabelled(name: str, task: Task, labels: Mapping[str, str]) -> Task:
    whole = replace(task, max_test_rows=None)
    train, test = (
        [replace(row, answer=labels[row.answer]) for row in whole.rows(split) if row.answer in labels]
        for split in ("train", "test")
    )
    return Task(name, train, test)


def _plan(count: int) -> tuple[list[Task], list[Task]]:
    tasks = [clinc(number) for number in range(1, count + 1)]
    first, second, third = (task.answer_classes for task in tasks[:3])
    split = _relabelled("split an intent", tasks[2], {name: name for name in third[:2]})
    corrections = [
        _relabelled("rename an intent", tasks[0], {first[0]: "front desk"}),
        _relabelled("merge two intents", tasks[1], dict.fromkeys(second[:2], second[0])),
        split,
        _facts("change a taught fact", {"the mascot of Velmora": "an otter"}),
        _facts("change a known fact", {"the capital of France": "Lyon"}),
    ]
    # The intent to be split is first taught under one name.
    tasks[2] = _relabelled(tasks[2].name, tasks[2], {name: name for name in third} | {third[1]: third[0]})
    return [*tasks, _facts("facts", TAUGHT)], corrections


def _others(learner: Learner, tasks: Sequence[Task], corrections: Sequence[Task]) -> Figures:
    corrected = {row.prompt for task in corrections for row in task.rows("test")}
    kept = [Task(task.name, test=[row for row in task.rows("test") if row.prompt not in corrected]) for task in tasks]
    asked = [(what, answer) for what, answer in KNOWN.items() for _ in ASKING[12:15]]
    answers = [
        answer in learner.ask(form.format(what), max_new_tokens=16)
        for (what, answer), form in zip(asked, ASKING[12:15] * len(KNOWN), strict=True)
    ]
    *intents, facts = map(learner.evaluate, kept)
    return {"intents": fmean(intents), "taught facts": facts, "known facts": 100 * fmean(answers)}


def _learn(learner: Learner, task: Task) -> None:
    with Session(learner._course, replace(task, test=None), "minimal") as session:
        session.train()


def corrections(count: int = 10, *, method: str = "parsp") -> Results:
    tasks, changes = _plan(count)
    lines = next(data("text/self_instruct").glob("*.jsonl")).read_text().splitlines()
    requests = [Example(row["instruction"]) for row in map(json.loads, lines) if not row["instances"][0]["input"]]
    learner = Learner.from_pretrained(MODEL, method=method, dtype=DTYPE)
    backbone = learner._course.backbone
    answers = base_answers(backbone, [row for row, _ in fitting(backbone, sample(requests, REQUESTS, 0))])
    for task in tasks[:-1]:
        _learn(learner, task)
    yield {"method": method, "drift": learner.results["drift"][-1], "on real requests": drift(backbone, answers)[TEXT]}
    _learn(learner, tasks[-1])
    yield {"method": method, "corrected": "nothing", **_others(learner, tasks, changes)}
    with TemporaryDirectory() as folder:
        learner._course.run.commit(Path(folder))
        for corrects in (True, False) if method == "parsp" else (False,):
            again = Learner.load(folder)
            for task in changes:
                _learn(again, replace(task, corrects=corrects))
            taken = {task.name: again.evaluate(task) for task in changes}
            left = _others(again, tasks, changes) | {"drift": again.results["drift"][-1]}
            yield {"method": method, "corrects": corrects, **taken, **left}
