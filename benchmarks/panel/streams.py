"""The panel's streams. Each is a function of the split that is scored and of a seed, which orders the labels."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Any

from parsp_mm import Example, Task
from parsp_mm.data.media.cache import cache_folder
from parsp_mm.hashing import sample
from parsp_mm.model.evaluation import mean_score
from parsp_mm.studies.config import Config
from parsp_mm.studies.grid import plan_runs
from parsp_mm.studies.joining import join_model

from ..harness import MODEL, data

SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
COUNTERFACT = "text/counterfact/counterfact_3k.json"
NAME_INTENT = "Name the intent of this request."
LABELS_A_TASK, ROWS_A_LABEL, SCORED_A_LABEL = 4, 24, 12


@dataclass(frozen=True)
class Stream:
    model: str
    tasks: Sequence[Task]
    anchors: Sequence[Task] = ()
    options: dict[str, Any] = field(default_factory=dict)
    """For `Learner.from_pretrained`."""
    has_labels: bool = False
    """Whether all tasks draw on one list of labels, so that the discriminant can answer them."""
    anchors_for: Callable[[int], Sequence[Task]] | None = None
    """Anchors that depend on how many tasks are taught."""

    def first(self, count: int | None) -> "Stream":
        tasks = self.tasks[:count]
        return replace(self, tasks=tasks, anchors=self.anchors_for(len(tasks)) if self.anchors_for else self.anchors)


def _config(name: str) -> Config:
    return plan_runs(name, ())[0].config


def _by_labels(model: str, train: list[Example], scored: list[Example], seed: int) -> Stream:
    labels = sorted({row.answer for row in train})
    random.Random(seed).shuffle(labels)

    def of(rows: list[Example], start: int, most: int) -> list[Example]:
        groups = ([row for row in rows if row.answer == label] for label in labels[start : start + LABELS_A_TASK])
        return [row for own in groups for row in sample(own, most, 0)]

    starts = enumerate(range(0, len(labels), LABELS_A_TASK), start=1)
    tasks = [Task(f"t{n:02}", of(train, at, ROWS_A_LABEL), of(scored, at, SCORED_A_LABEL)) for n, at in starts]
    return Stream(model, tasks, has_labels=True)


def _folders(model: str, folder: str, instruction: str, split: str, seed: int) -> Stream:
    task = Task(folder, data(folder) / "train", data(folder) / split, format="label-folders", instruction=instruction)
    return _by_labels(model, task.rows("train"), task.rows("test"), seed)


def _hearing() -> str:
    join_model(_config("speech-small"), folder := cache_folder() / "panel" / "joined-model")
    return str(folder)


def hwu64(split: str, seed: int) -> Stream:
    files = [data("text/hwu64") / f"{name}.csv" for name in ("train", "test" if split == "test" else "valid")]
    task = Task("hwu64", files[0], files[1], columns={"prompt": "text", "answer": "intent"}, instruction=NAME_INTENT)
    train, scored = ([replace(r, answer=r.answer.replace("_", " ")) for r in task.rows(s)] for s in ("train", "test"))
    return _by_labels(MODEL, train, scored, seed)


def clinc(split: str, _: int) -> Stream:
    return Stream(MODEL, _config("clinc-30" if split == "test" else "clinc-validation").tasks, has_labels=True)


def flowers(split: str, seed: int) -> Stream:
    return _folders(SEEING, "vision/flowers", "Which flower is this?", split, seed)


def arabic_commands(split: str, seed: int) -> Stream:
    return _folders(_hearing(), "audio/arabic_commands", "Which command is this?", split, seed)


def superni(split: str, _: int) -> Stream:
    return Stream(MODEL, _config("superni-100" if split == "test" else "superni-validation").tasks)


def tools(split: str, _: int) -> Stream:
    """Its validation rows are training dialogues that it does not train on."""
    dialogues, *others = _config("chat-stream").tasks
    if split != "test":
        more = replace(dialogues, max_train_rows=24).rows("train")
        rest = [row for row in more if row not in dialogues.rows("train")]
        dialogues = Task(dialogues.name, dialogues.rows("train"), rest, metric=dialogues.metric)
        others[1:] = [replace(task, test=str(task.test).replace("#test", "#val")) for task in others[1:]]
    template = str(resources.files("trl") / "chat_templates" / "qwen2_5.jinja")
    return Stream(MODEL, [dialogues, *others], options={"chat_template": template})


def boxes(split: str, _: int) -> Stream:
    config = _config("grounding-voc")
    (task,), (vqa,) = config.tasks, config.anchors
    if split != "test":
        task = replace(task, test=f"{data('vision/voc2007')}#25-37%")
        vqa = replace(vqa, test=str(vqa.test).replace("#92-100%", "#84-92%"))
    return Stream(SEEING, [task], [vqa])


def cells(split: str, _: int) -> Stream:
    """Boxes of one kind, which take half as long."""
    config = _config("grounding-small")
    (task,), (vqa,) = config.tasks, config.anchors
    if split != "test":
        task, vqa = replace(task, test=f"{data('vision/bccd')}#val"), boxes(split, 0).anchors[0]
    return Stream(SEEING, [task], [vqa])


def keywords(split: str, _: int) -> Stream:
    config = _config("speech-small" if split == "test" else "keyword-folds")
    return Stream(_hearing(), [replace(config.tasks[0], epochs=None, lr=None)], config.anchors)


def facts(split: str, _: int) -> Stream:
    """Each task is scored on its rewordings. The validation edits come after the thousand of the test."""
    path, first = data(COUNTERFACT), 1 if split == "test" else 21

    def task(name: str, train: str | None, test: str, **options: int) -> Task:
        places = {"train": train and f"{path}#{train}", "test": f"{path}#{test}"}
        options = {"edits": 50, "cloze": True, **options}
        return Task(name, **places, format="counterfact", metric="cloze", options=options)  # type: ignore[arg-type]

    tasks = [task(f"t{number:02}", "train", "rewordings", task=number) for number in range(first, first + 20)]

    def anchors(count: int) -> list[Task]:
        return [task(part, None, part, task=first, tasks=count) for part in ("prompts", "neighbours")]

    return Stream(MODEL, tasks, anchors_for=anchors)


def passages(split: str, _: int) -> Stream:
    """Documents alone are taught, and people's questions scored. The validation tasks are others, and smaller."""
    path, (first, size) = data("text/squadshifts/new_wiki.json"), (1, 20) if split == "test" else (21, 5)

    def task(name: str, train: str | None, test: str, **options: int) -> Task:
        places, options = (
            {"train": train and f"{path}#{train}", "test": f"{path}#{test}"},
            {"passages": size, **options},
        )
        return Task(name, **places, format="squad", metric="fact", options=options)  # type: ignore[arg-type]

    tasks = [task(f"t{number:02}", "passages", "questions", task=number) for number in range(first, first + 5)]
    return Stream(MODEL, tasks)


def still_right(before: Sequence[dict[str, Any]], after: Sequence[dict[str, Any]]) -> list[float]:
    """An anchor's scores before and after, and the latter on the rows that were right before."""
    known = [new for old, new in zip(before, after, strict=True) if old["score"] == 100]
    return [mean_score(before), mean_score(after), *([mean_score(known)] if known else [])]


STREAMS: dict[str, Callable[[str, int], Stream]] = {
    one.__name__: one
    for one in (clinc, hwu64, flowers, arabic_commands, superni, tools, boxes, cells, keywords, facts, passages)
}
SCREENED_TASKS = {"clinc": 8, "hwu64": 8, "flowers": 6, "arabic_commands": 6, "superni": 6, "facts": 2, "passages": 2}
