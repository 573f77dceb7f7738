"""Check a row that is to be learned or scored, and complete it with what its task says of all rows."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import mode
from unicodedata import normalize

from parsp_mm.console import notice
from parsp_mm.data.conversations import answer_of, heading, is_trained, preceded
from parsp_mm.data.examples import Example
from parsp_mm.data.metric import Metric
from parsp_mm.errors import ParspError, require

MAX_ROW_CHARACTERS = 10_000_000
CHARACTERS_OF_A_LABEL = 30
MOST_LABELS = 1000


def checked(example: Example, metric: Metric, instruction: str, choices: Sequence[str]) -> Example:
    length = sum(map(len, (example.prompt, example.answer, example.instruction, example.text, *example.choices)))
    if example.messages:
        written = json.dumps([example.messages, example.tools], ensure_ascii=False, default=str)
        length += len(written)
        require(written.encode(errors="ignore").decode() == written, "the row holds half of a Unicode character")
    if length > MAX_ROW_CHARACTERS:
        raise ParspError(f"the row has {length:,} characters, and may have {MAX_ROW_CHARACTERS:,}")
    if example.messages:
        example = _with_reply(example)
    elif example.text:
        require(bool(example.text.strip()), "the text is empty")
    else:
        example = _with_answer(example, metric)
    example = instructed(example, instruction, choices)
    if type(metric).check is not Metric.check and not example.is_document:
        for question in example.questions():
            metric.check(question)
    return example


def instructed(example: Example, instruction: str, choices: Sequence[str]) -> Example:
    """With these, unless it has its own. In a conversation they open the user's first turn."""
    if example.text or not (instruction or choices or example.messages):
        return example
    instruction, choices = example.instruction or instruction, example.choices or choices
    if not example.messages:
        return replace(example, instruction=instruction, choices=choices)
    if not (lead := heading(instruction, choices)):
        return example
    turns = list(example.messages)
    if (first := next((at for at, turn in enumerate(turns) if turn["role"] == "user"), None)) is not None:
        turns[first] = preceded(turns[first], f"{lead}\n")
    return replace(example, messages=turns, instruction="", choices=())


def note_spellings(rows: Sequence[Example]) -> None:
    """People type one label in several ways, and each way is taught as an answer of its own."""
    origins = {row.answer: row.origin for row in reversed(rows[: 100 * MOST_LABELS])}
    if len(origins) > MOST_LABELS or any(len(answer) > CHARACTERS_OF_A_LABEL for answer in origins):
        return
    spellings = defaultdict(list)
    for answer in origins:
        spellings[normalize("NFKC", answer).casefold().rstrip(".")].append(answer)
    if alike := next((some for some in spellings.values() if len(some) > 1), None):
        notice(f"{origins[alike[0]]}: {' and '.join(map(repr, alike[:2]))} are taught as different answers")


def _with_answer(example: Example, metric: Metric) -> Example:
    answer = example.answer or (mode(example.answers) if example.answers else "")
    request = example.request or metric.request or ("box" if not answer and example.has_place else "")
    if request in ("box", "affordance"):
        require(example.has_place, "the row has no box, point or heatmap")
        require(bool(example.prompt.strip()), "the prompt is empty; it must say what is to be found")
    else:
        require(bool(answer.strip()), "the answer is empty")
    require(bool(example.prompt.strip() or example.image or example.audio), "the prompt is empty")
    is_same = answer == example.answer and request == example.request
    return example if is_same else replace(example, answer=answer, request=request)


def _with_reply(example: Example) -> Example:
    if (example.answer or example.answers) and example.messages[-1]["role"] != "assistant":
        reply = {"role": "assistant", "content": example.answer or mode(example.answers)}
        example = replace(example, messages=[*example.messages, reply])
    require(any(map(is_trained, example.messages)), "the conversation has no turn of the assistant to train or score")
    replies = (turn for turn in example.messages if turn["role"] == "assistant")
    for number, turn in enumerate(replies, start=1):
        require(not is_trained(turn) or bool(answer_of(turn).strip()), f"reply {number}: the answer is empty")
    return example
