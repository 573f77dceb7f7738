"""Answer many rows, or one turn of a conversation."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import TextStreamer

from parsp_mm.console import notice, progress
from parsp_mm.data.conversations import Turn
from parsp_mm.data.examples import Example
from parsp_mm.data.task import Task
from parsp_mm.errors import ParspError, require
from parsp_mm.hashing import digest
from parsp_mm.model.batches import ROWS_PER_PASS, Encoded
from parsp_mm.model.decoding import answer
from parsp_mm.training.course import Course


def predictions(course: Course, task: Task, examples: Sequence[Example], limit: int) -> Iterator[dict[str, Any]]:
    """In the rows' order."""
    backbone = course.backbone
    rows = [backbone.encode(example, task.max_text_tokens, task.cut) for example in examples]
    if cut := sum(row.was_cut for row in rows):
        notice(f"{cut} of {len(rows)} prompts are over their limit and are shortened")
    for start in progress(range(0, len(rows), ROWS_PER_PASS), "predicting"):
        some = rows[start : start + ROWS_PER_PASS]
        texts: dict[int, str] = {}
        with course.answering():
            for group in backbone.passes(some, limit):
                texts |= dict(zip(group, answer(backbone, [some[at] for at in group], limit), strict=True))
        for at, example in enumerate(examples[start : start + ROWS_PER_PASS]):
            found = backbone.read(example, texts[at])
            place = {"predicted_box": found.box} if found.box else {}
            yield {key: value for key, value in example.to_dict().items() if value} | {
                "prediction": found.text.strip(),
                **place,
            }


def write_predictions(course: Course, task: Task, examples: Sequence[Example], limit: int, file: Path) -> None:
    """Each line says which model, rows and limit it is from, so that only the same job goes on with the file."""
    job = digest(course.fingerprint, course.stage, [one.to_dict() for one in examples], limit)[:12]
    try:
        *done, unfinished = (file.read_bytes() if file.exists() else b"").split(b"\n")
        start = json.dumps({"job": job})[:-1].encode()
        is_ours = all(line.startswith(start) for line in done) and start.startswith(unfinished[: len(start)])
        require(is_ours, f"{file} holds something other than these predictions; choose another file")
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as lines:
            lines.truncate(sum(map(len, done)) + len(done))
            for row in predictions(course, task, examples[len(done) :], limit):
                lines.write(json.dumps({"job": job} | row, ensure_ascii=False).encode() + b"\n")
                lines.flush()
    except OSError as error:
        raise ParspError(f"cannot write {file}: {error.strerror}") from error


def streamed_reply(course: Course, turns: Sequence[Turn], limit: int) -> str:
    """Printed as it is written. A long conversation loses its earliest turns."""
    backbone = course.backbone
    require(not backbone.task_heads, "a classifier cannot chat")
    row: Encoded = backbone.encode(
        Example(messages=turns) if backbone.prompter.template else Example(turns[-1]["content"])
    )
    prompt, tokenizer = torch.tensor([row.prompt], device=backbone.device), backbone.prompter.tokenizer
    backbone.model.generation_config = backbone.greedy_config
    with course.answering():
        tokens = backbone.model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(limit, backbone.context - len(row.prompt) + 1),
            streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        )
    return str(tokenizer.decode(tokens[0, len(row.prompt) :], skip_special_tokens=True))
