"""Conversations in the form that chat templates take: a list of turns, each with a role and its content."""

import json
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any
from unicodedata import normalize

from parsp_mm.errors import ParspError, naming, require, unknown

Turn = dict[str, Any]
"""`content` is text, or with media a list of parts. An assistant's may have `tool_calls`, `reasoning_content` and
`weight`."""

ROLES = ("system", "developer", "user", "assistant", "tool")
MEDIA = {"image": "images", "audio": "audios", "video": "videos"}
# Templates and parsers write nested values by recursion.
MAX_DEPTH = 50
NESTING = (Mapping, list, tuple)


def checked_turns(given: object) -> tuple[Turn, ...]:
    if not isinstance(given, list | tuple):
        raise ParspError(f"messages must be a list of turns, not a {type(given).__name__}")
    turns = []
    for number, turn in enumerate(given, start=1):
        with naming(f"turn {number}"):
            turns.append(_checked(turn))
    return tuple(turns)


def _checked(given: object) -> Turn:
    if not isinstance(given, Mapping):
        raise ParspError("a turn has a role and a content")
    turn = {key: value for key, value in given.items() if value is not None}
    if turn.get("role") not in ROLES:
        raise ParspError(unknown("role", turn.get("role"), ROLES))
    if not isinstance(content := turn.get("content", ""), str | list):
        raise ParspError(f"the content must be text or a list of parts, not {content!r}")
    parts = [_part(part) for part in content] if isinstance(content, list) else [_part(content)]
    is_text = all(part["type"] == "text" for part in parts)
    turn["content"] = "".join(part["text"] for part in parts) if is_text else parts
    if calls := turn.pop("tool_calls", None):
        require(isinstance(calls, list | tuple), "tool_calls must be a list")
        turn["tool_calls"] = [_call(call) for call in calls]
    require(isinstance(turn.get("reasoning_content", ""), str), "the reasoning must be text")
    weight = turn.pop("weight", 1)
    require(isinstance(weight, int | float) and 0 <= weight < 1e6, f"a weight is a number from 0 up, not {weight!r}")
    return turn | ({"weight": weight} if weight != 1 and turn["role"] == "assistant" else {})


def _part(part: object) -> dict[str, str]:
    if isinstance(part, Mapping) and part.get("type") in MEDIA:
        return {"type": part["type"]}
    text = part.get("text") if isinstance(part, Mapping) and part.get("type", "text") == "text" else part
    if not isinstance(text, str):
        raise ParspError(f"a part is text, an image, an audio or a video, not {str(part)[:80]}")
    return {"type": "text", "text": normalize("NFC", text)}


def _call(given: object) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(given, Mapping) or not isinstance(function, Mapping) or not function.get("name"):
        raise ParspError("a tool call needs a name")
    arguments, what = function.get("arguments") or {}, f"the arguments of the call to {function['name']}"
    if stray := next((key for key, value in function.items() if isinstance(value, Mapping) and value), None):
        require(bool(arguments), f"{what} must be under `arguments`, not `{stray}`")
    try:
        # Logs often encode them a second time.
        while isinstance(arguments, str):
            arguments = json.loads(arguments, strict=False)
    except ValueError:
        raise ParspError(f"{what} are not valid JSON") from None
    except RecursionError:
        raise ParspError(f"{what}: nested over {MAX_DEPTH} levels deep") from None
    require(isinstance(arguments, Mapping), f"{what} must have names")
    check_depth(arguments, what)
    call = {"type": "function", "function": {"name": str(function["name"]), "arguments": dict(arguments)}}
    return ({"id": given["id"]} if given.get("id") else {}) | call


def check_depth(value: object, what: str) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [one.values() if isinstance(one, Mapping) else one for one in level if isinstance(one, NESTING)]
        if not (level := list(chain.from_iterable(level))):
            return
    raise ParspError(f"{what}: nested over {MAX_DEPTH} levels deep")


def text_of(turn: Turn) -> str:
    content = turn["content"]
    return content if isinstance(content, str) else "".join([part.get("text", "") for part in content])


def media_in(turns: Sequence[Turn]) -> list[str]:
    """The kind of each place for a medium, in order."""
    parts = (part for turn in turns if isinstance(turn["content"], list) for part in turn["content"])
    return [part["type"] for part in parts if part["type"] != "text"]


def is_trained(turn: Turn) -> bool:
    return bool(turn["role"] == "assistant" and turn.get("weight", 1))


def untrained(turns: Sequence[Turn]) -> list[Turn]:
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]


def calls_of(turn: Turn) -> list[dict[str, Any]]:
    return [call["function"] for call in turn.get("tool_calls", ())]


def answer_of(turn: Turn) -> str:
    """What an assistant's turn is scored against: its text, and a line of JSON for each call."""
    calls = (json.dumps(call, ensure_ascii=False) for call in calls_of(turn))
    return "\n".join(filter(None, (text_of(turn), *calls)))


def heading(instruction: str, choices: Sequence[str]) -> str:
    """What stands before a prompt."""
    return "\n".join(filter(None, (instruction, f"Options: {', '.join(choices)}" if choices else "")))


def preceded(turn: Turn, text: str) -> Turn:
    content = turn["content"]
    return turn | {"content": text + content if isinstance(content, str) else [_part(text), *content]}
