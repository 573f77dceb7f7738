"""One task at sizes around a round number, where one more row or token should matter no more than elsewhere."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice
from statistics import median

from parsp_mm import Example, Learner, Task
from parsp_mm.hashing import sample

from .harness import MODEL, Results, clinc, data, plain_backbone

FILLER = "is the desk that will look at this for you and write back as soon as it can".split()  # noqa: SIM905
FEW_ROWS = 32


def _intents(count: int) -> Task:
    """A larger task has all the rows of a smaller one, and the labels take turns."""
    task = clinc(1, "val")
    rows = replace(task, options={**task.options, "rows": 100}).rows("train")
    by_label = [[row for row in rows if row.answer == label] for label in task.answer_classes]
    return Task("intents", [row for turn in zip(*by_label, strict=True) for row in turn][:count], task.rows("test"))


def _filler(words: int) -> str:
    """Each word is one token."""
    return "".join(f" {word}" for word in islice(cycle(FILLER), words))


def _reworded(task: Task, change: Callable[[Example], Example]) -> Task:
    train, test = (list(map(change, task.rows(split))) for split in ("train", "test"))
    return Task(task.name, train, test)


def _with_answers_of(tokens: int) -> Task:
    def lengthened(row: Example) -> Example:
        return replace(row, answer=row.answer + _filler(tokens - len(plain_backbone().encode(row).targets)))

    return _reworded(_intents(FEW_ROWS), lengthened)


def _with_documents(count: int) -> Task:
    task, passages = _intents(FEW_ROWS), f"{data('text/squadshifts/new_wiki.json')}#passages"
    documents = sample(Task("passages", passages, format="squad").rows("train"), 2, 0)
    return replace(task, train=[*task.rows("train"), *documents[:count]])


def _with_rows_of(tokens: int) -> Task:
    """The median row's. Their instruction is lengthened."""
    task = _intents(FEW_ROWS)
    filler = _filler(tokens - int(median(plain_backbone().encode(row).length for row in task.rows("train"))))
    return _reworded(task, lambda row: replace(row, instruction=row.instruction + filler))


SWEEPS: Sequence[tuple[str, Callable[[int], Task], Sequence[int]]] = (
    ("rows", _intents, (14, 15, 16, 17)),
    ("rows", _intents, (255, 256, 257, 258)),
    ("tokens of an answer", _with_answers_of, (15, 16, 17, 18)),
    ("tokens of an answer", _with_answers_of, (63, 64, 65, 66)),
    ("documents among the rows", _with_documents, (0, 1, 2)),
    ("tokens of a row", _with_rows_of, (992, 1008, 1040, 1056)),
)


def sweeps(*numbers: int) -> Results:
    for name, task_of, sizes in [SWEEPS[number - 1] for number in numbers] or SWEEPS:
        for size in sizes:
            learner = Learner.from_pretrained(MODEL, max_tokens=2048)
            (score,) = learner.learn(replace(task_of(size), metric="exact-match")).values()
            steps = len(learner._course.record.tasks[0].losses)
            yield {name: size, "score": score, "drift": learner.results["drift"][-1], "steps": steps}
