"""Facts to edit, and passages to study: CounterFact, and sets in SQuAD's layout."""

import random
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Any, TypeVar

from parsp_mm import Example, Source, register_format
from parsp_mm.errors import require

from .layouts import expecting, is_on, json_value, number_in

T = TypeVar("T")


@register_format("counterfact")
def read_counterfact(source: Source) -> list[Example]:
    """The `task`-th group of `edits`, or `tasks` groups from there on, in the file's order.

    A scored row's `rejected` is the answer that must not be given: the old one, and for a neighbour the new one.
    """
    source.check(options=["task", "tasks", "edits", "cloze"], parts=["train", "prompts", "rewordings", "neighbours"])
    path, part, examples = Path(source.location), source.part or "train", []
    with expecting(path, "a list of CounterFact's edits"):
        edits = list(enumerate(json_value(path), start=1))
    for number, edit in _groups(source, edits, "edits"):
        with expecting(where := f"{path}, row {number}", "an edit with its prompts and both answers"):
            old, new, prompts = _edit(edit)
            answer, rejected = (old, new) if part == "neighbours" else (new, "" if part == "train" else old)
            row = Example(answer=answer.strip(), rejected=rejected.strip(), group=str(number), origin=where)
            examples += [
                replace(row, text=text) if is_on(source, "cloze") else replace(row, prompt=text)
                for text in map(str.strip, prompts["prompts" if part == "train" else part])
            ]
    return examples


def _edit(edit: Any) -> tuple[str, str, dict[str, list[str]]]:
    """From the original's layout, or from EasyEdit's, which has one rewording and one neighbour."""
    if (rewrite := edit.get("requested_rewrite")) is None:
        keys = {"prompts": "prompt", "rewordings": "rephrase_prompt", "neighbours": "locality_prompt"}
        require(
            edit["locality_ground_truth"] == edit["ground_truth"],
            f"the neighbour of '{edit['prompt']}' has another answer than the edit's old one",
        )
        return edit["ground_truth"], edit["target_new"], {part: [edit[key]] for part, key in keys.items()}
    prompts = {
        "prompts": [rewrite["prompt"].replace("{}", rewrite["subject"])],
        "rewordings": edit["paraphrase_prompts"],
        "neighbours": edit["neighborhood_prompts"],
    }
    return rewrite["target_true"]["str"], rewrite["target_new"]["str"], prompts


@register_format("squad")
def read_squad(source: Source) -> list[Example]:
    """The `task`-th group of `passages`, or `tasks` groups from there on, in the order of a `seed`.

    The article's title stands before each passage and question, since many questions make no sense without it.
    """
    source.check(options=["task", "tasks", "passages", "seed"], parts=["passages", "questions", "in-view"])
    path, examples = Path(source.location), []
    with expecting(path, "SQuAD's articles, with their paragraphs"):
        passages = [
            (f"{path}, article {number}, paragraph {at}", article["title"].replace("_", " ").strip(), paragraph)
            for number, article in enumerate(json_value(path)["data"], start=1)
            for at, paragraph in enumerate(article["paragraphs"], start=1)
        ]
    random.Random(number_in(source, "seed", 0)).shuffle(passages)
    for where, title, paragraph in _groups(source, passages, "passages"):
        with expecting(where, "a context, and questions with their answers"):
            passage = f"{title}\n{paragraph['context'].strip()}"
            row, lead = Example(group=passage, origin=where), passage if source.part == "in-view" else title
            if source.part in ("", "passages"):
                examples.append(replace(row, text=passage))
                continue
            # SQuAD 2 has questions that their passage does not answer, and so does not teach.
            for question in (one for one in paragraph["qas"] if one["answers"]):
                answers = [one["text"].strip() for one in question["answers"]]
                prompt = f"{lead}\n{question['question'].strip()}"
                examples.append(replace(row, prompt=prompt, answer=mode(answers), answers=answers))
    return examples


def _groups(source: Source, items: list[T], option: str) -> list[T]:
    size, first = number_in(source, option, len(items)), number_in(source, "task", 1)
    last = first + number_in(source, "tasks", 1) - 1
    is_possible = size > 0 and 0 < first <= last <= len(items) // size
    require(is_possible, f"{source.location}: {len(items)} {option} do not make {last} tasks of {size}")
    return items[(first - 1) * size : last * size]
