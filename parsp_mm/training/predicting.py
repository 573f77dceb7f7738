"""Answer many rows, or one turn of a conversation."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import torch
from filelock import lock_descriptor
from transformers import TextStreamer

from parsp_mm.console import notice, progress
from parsp_mm.data.conversations import Turn
from parsp_mm.data.examples import Example
from parsp_mm.data.media.cache import content_key
from parsp_mm.data.metric import Prediction
from parsp_mm.data.task import Task
from parsp_mm.errors import ParspError, require
from parsp_mm.hashing import digest
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import POSITIONS_PER_PASS, Encoded, common_start
from parsp_mm.model.decoding import answer_with_confidence
from parsp_mm.model.thinking import thinks
from parsp_mm.store.record import apart_file, heads_file
from parsp_mm.training.course import Course

# Enough for rows that begin alike or are as long to meet in a pass, and few enough that a kill loses little.
ROWS_AT_ONCE = 256
MOST_ROWS_DECODED = 128
MOST_TOKENS_DECODED = 2**14
JOB = "_job"


def answered(
    course: Course, examples: Sequence[Example], rows: Sequence[Encoded], limit: int
) -> list[tuple[Prediction, float]]:
    """For each row, the answer and its confidence: the model's probability of writing just that, and stopping."""
    backbone = course.backbone
    found: dict[int, tuple[str, float]] = {}
    backbone.prepare(rows)
    with course.answering():
        for group in _passes(backbone, rows, limit):
            found |= zip(group, answer_with_confidence(backbone, [rows[at] for at in group], limit), strict=True)
    return [(backbone.read(example, found[at][0]), found[at][1]) for at, example in enumerate(examples)]


def _passes(backbone: Backbone, rows: Sequence[Encoded], limit: int) -> list[list[int]]:
    """Those of short rows are joined, since each step of decoding reads all the weights, for however few rows."""
    # Reasoning may run far past the limit.
    if any(row.media for row in rows) or ((thoughts := backbone.prompter.thoughts) and thoughts.is_native):
        return backbone.passes(rows, limit)
    joined: list[list[int]] = []
    for group in backbone.passes(rows, limit):
        inputs = [rows[at].inputs for at in chain(*joined[-1:], group)]
        longest = max(map(len, inputs))
        shared = common_start(inputs) if backbone.can_share(longest + limit + 1) else 0
        has_room = len(inputs) <= min(MOST_ROWS_DECODED, MOST_TOKENS_DECODED // (shared + limit))
        if joined and has_room and shared + len(inputs) * (longest - shared) <= POSITIONS_PER_PASS:
            joined[-1] += group
        else:
            joined.append(list(group))
    return joined


def encoded(course: Course, task: Task, examples: Sequence[Example]) -> list[Encoded]:
    rows = [course.backbone.encode(example, task.max_text_tokens, task.cut) for example in examples]
    if cut := [example.origin for example, row in zip(examples, rows, strict=True) if row.was_cut]:
        which = f"{len(cut)} of {len(rows)} prompts, first {cut[0]}, are" if len(rows) > 1 else "The prompt is"
        notice(f"{which} over the limit of tokens, and shortened.")
    return rows


def predictions(
    course: Course, task: Task, requests: Sequence[Example], limit: int, done: int = 0
) -> Iterator[dict[str, Any]]:
    """A line for each row after the first `done`, in order. A blank row has no prediction."""
    # From the start of a group, since a confidence's last digits depend on the rows beside it.
    starts = range(done - done % ROWS_AT_ONCE, len(requests), ROWS_AT_ONCE) if done < len(requests) else range(0)
    asked = {
        at: task.as_asked(row) for at, row in enumerate(requests) if starts and at >= starts[0] and not row.is_blank
    }
    rows = dict(zip(asked, encoded(course, task, list(asked.values())), strict=True))
    for start in progress(starts, "predicting"):
        group = range(start, min(start + ROWS_AT_ONCE, len(requests)))
        some = [at for at in group if at in asked]
        found = answered(course, [asked[at] for at in some], [rows[at] for at in some], limit) if some else []
        answers = dict(zip(some, found, strict=True))
        yield from (_row(requests[at], *answers.get(at, (None, None))) for at in group if at >= done)


def _row(request: Example, prediction: Prediction | None, confidence: float | None) -> dict[str, Any]:
    added: dict[str, Any] = {
        "prediction": prediction and prediction.text.strip(),
        "confidence": confidence and float(f"{confidence:.4g}"),
        **({"predicted_box": prediction.box} if prediction and prediction.box else {}),
    }
    own = (
        {key: value for key, value in request.to_dict().items() if value} if request.record is None else request.record
    )
    line = {}
    for name, value in own.items():
        # The input may be an earlier output.
        while name in added or name == JOB or name in line:
            name = f"input_{name}"
        line[name] = value
    return line | added


def as_line(row: dict[str, Any]) -> str:
    """Half of a character, which a column that is only passed on may hold, stays an escape."""
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace").decode()


def write_predictions(course: Course, task: Task, requests: Sequence[Example], limit: int, file: Path) -> None:
    """Each line names its job, so that only the same job goes on with the file."""
    job = {JOB: _job(course, task, requests, limit)}
    start, done, size = json.dumps(job)[:-1].encode(), 0, 0
    with _alone_with(file) as lines:
        for line in lines:
            is_whole = line.endswith(b"\n")
            require(
                line.startswith(start) or (not is_whole and start.startswith(line)),
                f"{file} holds something other than these predictions; choose another file",
            )
            done, size = done + is_whole, size + is_whole * len(line)
        lines.truncate(size)
        for row in predictions(course, task, requests, limit, done):
            lines.write(f"{as_line(job | row)}\n".encode())
            lines.flush()


def _job(course: Course, task: Task, requests: Sequence[Example], limit: int) -> str:
    """A digest of all that the lines depend on."""
    setup, stage = course.record.setup, course.stage
    apart = [course.record.files.get(name) for name in (apart_file(stage), heads_file(stage))]
    model = (
        course.fingerprint,
        stage,
        apart,
        setup.prompting,
        setup.wording,
        setup.processor,
        course.backbone.dtype_name,
    )
    rows = [
        digest(row.record, task.as_asked(row).to_dict(), [content_key(path) for _, path in row.files])
        for row in requests
    ]
    return digest(model, rows, task.max_text_tokens, task.cut, limit)[:12]


@contextmanager
def _alone_with(file: Path) -> Iterator[BinaryIO]:
    """Open to be read from its start and added to. The lock goes with the process, however that ends."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a+b") as lines:
            is_locked = lock_descriptor(lines.fileno(), blocking=False)
            require(is_locked, f"another process is writing to {file}; wait for it or stop it")
            lines.seek(0)
            yield lines
    except OSError as error:
        raise ParspError(f"cannot write {file}: {error.strerror}") from error


def streamed_reply(course: Course, turns: Sequence[Turn], limit: int) -> str:
    """Printed as it is written. What is returned, for the history, is without its reasoning."""
    backbone = course.backbone
    last = Example(turns[-1]["content"])
    if (row := backbone.encode(last)).was_cut:
        notice("That is over the limit of tokens, so the model reads it without its middle and without earlier turns.")
    elif backbone.prompter.template and (row := backbone.encode(Example(messages=turns))).was_cut:
        notice("The conversation is over the limit of tokens, so the model no longer reads its earliest turns.")
    prompt, tokenizer = torch.tensor([row.prompt], device=backbone.device), backbone.prompter.tokenizer
    backbone.model.generation_config = backbone.greedy_config
    with course.answering():
        thoughts = backbone.prompter.thoughts
        if thoughts and thoughts.is_native and (thoughts.is_prompted or thinks(backbone, [last])):
            limit += backbone.prompter.limit
        tokens = backbone.model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(limit, backbone.context - len(row.prompt) + 1),
            streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        )
    written = [token for token in tokens[0, len(row.prompt) :].tolist() if token not in backbone.prompter.stop_tokens]
    return backbone.read(last, backbone.prompter.decode(written)).text
