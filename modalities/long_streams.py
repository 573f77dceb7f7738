"""Data sets with many small tasks, and articles with probes of their facts."""

import random
import string
from dataclasses import replace
from pathlib import Path

from parsp_mm import Example, Source, register_format
from parsp_mm.console import notice
from parsp_mm.errors import require

from .layouts import expecting, json_value, number_in, visible_files

NAME_INTENT = "Name the intent of this request."
PROBES = ("mem", "gen", "hard_gen")
SYMBOLS = string.ascii_letters + string.digits


@register_format("clinc")
def read_clinc(source: Source) -> list[Example]:
    """One task of a stream: the `task`-th group of `intents`, in a seeded order, with `rows` requests each.

    With `tasks`, that many groups one after another, each shuffled, as a file that hides its boundaries has them.
    `mislabelled` and `copies` spoil the training rows.
    """
    options = ["task", "tasks", "intents", "rows", "seed", "domains", "mislabelled", "copies"]
    source.check(options=options, parts=["train", "val", "test"])
    path, part = Path(source.location), source.part or "train"
    with expecting(path, "CLINC150's data_full.json, with domains.json beside it"):
        pairs = [(str(text), str(intent)) for text, intent in json_value(path)[part]]
        intents = sorted({intent for _, intent in pairs})
        if domains := source.options.get("domains"):
            intents = sorted(intent for name in domains for intent in json_value(path.with_name("domains.json"))[name])
    random.Random(number_in(source, "seed", 0)).shuffle(intents)
    count, task = number_in(source, "intents", len(intents)), number_in(source, "task", 1)
    last = task + number_in(source, "tasks", 1) - 1
    is_possible = 0 < task * count <= last * count <= len(intents)
    require(is_possible, f"{path}: {len(intents)} intents do not make {last} tasks of {count}")

    def of(intent: str) -> list[Example]:
        texts = [text for text, own in pairs if own == intent]
        random.Random(intent).shuffle(texts)
        some = texts[: number_in(source, "rows", len(texts))]
        return [Example(text, intent.replace("_", " "), instruction=NAME_INTENT) for text in some]

    examples = []
    for start in range((task - 1) * count, last * count, count):
        group = [row for intent in intents[start : start + count] for row in of(intent)]
        if part == "train":
            group = _spoiled(group, number_in(source, "mislabelled", 0), number_in(source, "copies", 0))
        examples += random.Random(start).sample(group, len(group)) if "tasks" in source.options else group
    return examples


def _spoiled(rows: list[Example], percent: int, copies: int) -> list[Example]:
    """That many in a hundred get another answer of their task, and four rows come that many times more."""
    generator, answers, rows = random.Random(rows[0].prompt), sorted({row.answer for row in rows}), list(rows)
    require(
        0 <= percent <= 100 and (len(answers) > 1 or not percent), "mislabelled is a percentage, of two intents or more"
    )
    for at in generator.sample(range(len(rows)), len(rows) * percent // 100):
        rows[at] = replace(rows[at], answer=generator.choice([one for one in answers if one != rows[at].answer]))
    return rows + generator.sample(rows, min(4, len(rows))) * copies


@register_format("superni")
def read_superni(source: Source) -> list[Example]:
    """A task's file, or the `task`-th file of a folder."""
    source.check(options=["task"])
    if (path := Path(source.location)).is_dir():
        files, task = visible_files(path, "task*.json"), number_in(source, "task", 1)
        require(0 < task <= len(files), f"{path} has {len(files)} tasks, and no task {task}")
        path = files[task - 1]
    with expecting(path, "a Definition and Instances"):
        content = json_value(path)
        definition = " ".join(content["Definition"]).strip()
        rows = [
            Example(row["input"].strip(), answers[0], answers=answers, instruction=definition)
            for row in content["Instances"]
            if (answers := [text.strip() for text in row["output"] if text.strip()]) and row["input"].strip()
        ]
    if empty := len(content["Instances"]) - len(rows):
        notice(f"{path}: {empty} instances have no input or no output, and are left out")
    return rows


@register_format("symbol-pairs")
def draw_symbol_pairs(source: Source) -> list[Example]:
    """Random keys of six characters with values of four. There is no file; `task` seeds them."""
    source.check(options=["task", "rows"])
    generator = random.Random(f"symbols {number_in(source, 'task', 1)}")
    pairs = [["".join(generator.choices(SYMBOLS, k=k)) for k in (6, 4)] for _ in range(number_in(source, "rows", 8))]
    return [Example(f"What is the value of {key}?", value) for key, value in pairs]


@register_format("fictional-knowledge")
def read_fictional_knowledge(source: Source) -> list[Example]:
    """The first `articles` as documents; as `#mem`, `#gen` or `#hard_gen`, their cloze probes."""
    source.check(options=["articles"], parts=["train", *PROBES])
    with expecting(source.location, "a list of articles with their probes"):
        articles = json_value(Path(source.location))
        articles = articles[: number_in(source, "articles", len(articles))]
        if source.part not in PROBES:
            return [
                Example(text=text) for one in articles for text in (one["train_context"], *one.get("paraphrases", ()))
            ]
        return [
            Example(text=text, answer=answer)
            for one in articles
            for text, answer in zip(one[f"{source.part}_input"], one[f"{source.part}_target"], strict=True)
        ]
