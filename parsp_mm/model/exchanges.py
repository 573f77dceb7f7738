"""One turn of the assistant: the prompt that a server builds for it, and what the model is to write after that.

The prompt is the template's own. The rest comes from the finished conversation, in which each turn's text gets a mark
at its end, since a template may write the history differently once the turn is in it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from parsp_mm.data.conversations import Turn, text_of
from parsp_mm.errors import require
from parsp_mm.model.templates import REASONING, ChatTemplate, Tools, changed_call, text_part
from parsp_mm.model.thoughts import shared_start, spelled_out

MARKS = re.compile(r"PARSP\d+[TC]MARK")
REMEDY = "Set chat_template to a file with one that does."


@dataclass(frozen=True)
class Exchange:
    prompt: str
    given: str
    """An empty thought, which is read and not trained."""
    said: str
    """Up to the end of the turn's text and calls."""
    ending: str


def exchange(template: ChatTemplate, turns: Sequence[Turn], tools: Tools, *, keep_thinking: bool = False) -> Exchange:
    """Of the last turn. With `keep_thinking`, one without reasoning does not teach the model to leave it out."""
    *history, turn = turns
    require(bool(history), "a conversation cannot begin with the assistant")
    require(not tools or template.writes_tools, f"the chat template does not write the tools. {REMEDY}")
    thoughts, prompt = template.thoughts, template.render(history, tools, asking=True)
    reasoning = turn.get("reasoning_content", "").strip() or None
    if reasoning is None and isinstance(turn["content"], str):
        reasoning, content = spelled_out(turn["content"])
        turn = turn | {"content": content}
    if thoughts.is_closed_by(prompt):
        if reasoning:
            template.say("The chat template turns thinking off, so reasoning is not trained. See template_options.")
        reasoning, keep_thinking = None, False
    is_opened, has_thought = thoughts.is_opened_by(prompt), keep_thinking or reasoning is not None
    # Some templates take text before a call for its reasoning, and refuse to have both.
    has_both = bool(turn.get("tool_calls") and text_of(turn)) and thoughts.end != thoughts.closing.strip()
    trial = REASONING if has_thought and not (has_both and reasoning is None) else ""
    written, follows = _written(template, prompt, [*history, turn | {"reasoning_content": trial}], tools)

    follows = follows and (thoughts.end in written or not is_opened)
    before, found, after = written.partition(REASONING)
    if not (found and follows):
        before = "" if is_opened else thoughts.opening
    if not found and (has_thought or not follows):
        after = thoughts.closing + thoughts.without_empty_one(written)
    if reasoning is not None:
        if reasoning and not thoughts.is_native:
            template.say("The chat template has no place for reasoning, so it goes before the answer, in <think>.")
        return _parted(prompt, "", before + reasoning + after)
    if trial:
        closing = shared_start(after, thoughts.closing)
        return _parted(prompt, before + closing, after.removeprefix(closing))
    return _parted(prompt, "", written if follows else after if is_opened else thoughts.without_empty_one(written))


def _written(template: ChatTemplate, prompt: str, turns: Sequence[Turn], tools: Tools) -> tuple[str, bool]:
    """The last turn after its heading, with its marks, and whether that heading is just the end of the prompt."""
    with_marks = [marked(turn, at) for at, turn in enumerate(turns)]
    finished, own = template.render(with_marks, tools), len(turns) - 1
    follows = MARKS.sub("", finished).startswith(prompt)
    asked = finished if follows else template.render(with_marks[:-1], tools, asking=True)
    _require_written(template, turns, {*MARKS.findall(asked), *MARKS.findall(finished)})
    # A tool's name may come again with its result.
    earlier = [one for one in MARKS.finditer(asked) if one[0] not in marks_of(own) and one[0] in finished]
    if follows:
        return finished[_past(finished, len(prompt)) :], True
    asking = MARKS.sub("", asked[earlier[-1].end() :]) if earlier else prompt
    written = finished.rpartition(earlier[-1][0])[2] if earlier else finished
    heading = asking if written.startswith(asking) else shared_start(asking, written)
    return written.removeprefix(heading), heading == asking


def _past(text: str, characters: int) -> int:
    """The place after that many characters, not counting marks."""
    for found in MARKS.finditer(text):
        if found.start() > characters:
            break
        characters += len(found[0])
    return characters


def _require_written(template: ChatTemplate, turns: Sequence[Turn], found: set[str]) -> None:
    for at, turn in enumerate(turns):
        of_text, of_calls = marks_of(at)
        if turn.get("tool_calls"):
            require(of_calls in found, f"the chat template does not write these tool calls. {REMEDY}")
        if of_text in found or not text_of(turn).strip():
            continue
        # A template may keep these for some prompts only, and then does so for a server too.
        is_optional = turn["role"] in ("system", "assistant") and at < len(turns) - 1
        require(is_optional, f"the chat template does not write the text of turn {at + 1} ({turn['role']}). {REMEDY}")
        template.say(f"The chat template leaves the text of an earlier {turn['role']} turn out of some prompts.")


def _parted(prompt: str, given: str, text: str) -> Exchange:
    end = max((found.end() for found in MARKS.finditer(text)), default=0)
    return Exchange(prompt, given, MARKS.sub("", text[:end]), text[end:])


def marks_of(turn: int) -> tuple[str, str]:
    return f"PARSP{turn}TMARK", f"PARSP{turn}CMARK"


def marked(turn: Turn, at: int) -> Turn:
    of_text, of_calls = marks_of(at)

    def ended(text: str) -> str:
        # Before any trailing space, which a template may trim.
        kept = text.rstrip()
        return kept + of_text + text[len(kept) :] if kept else text

    if isinstance(content := turn["content"], list):
        last = max((place for place, part in enumerate(content) if part.get("text", "").strip()), default=None)
        content = [text_part(ended(one["text"])) if place == last else one for place, one in enumerate(content)]
    turn = turn | {"content": content if isinstance(content, list) else ended(content)}
    if calls := turn.get("tool_calls"):
        turn["tool_calls"] = [*calls[:-1], changed_call(calls[-1], name=calls[-1]["function"]["name"] + of_calls)]
    return turn
