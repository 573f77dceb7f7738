"""Conversations as OpenAI, TRL, ShareGPT, LLaVA and Alpaca write them."""

import ast
import base64
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from parsp_mm import ParspError
from parsp_mm.data.conversations import MEDIA, Turn
from parsp_mm.errors import require

from .layouts import plain_name
from .records import with_numbers

ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "bot", "model", "chatgpt", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
KEYS = {
    "from": "role",
    "speaker": "role",
    "value": "content",
    "text": "content",
    "thinking": "reasoning_content",
    "reasoning": "reasoning_content",
    "function_call": "tool_calls",
    **dict.fromkeys(["train", "loss"], "weight"),
}
KEPT = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name", "weight")
PARTS = {
    **{name: kind for kind in MEDIA for name in (kind, f"{kind}_url", f"input_{kind}")},
    **dict.fromkeys(["text", "input_text", "output_text"], "text"),
}
MARKER = re.compile(rf"<({'|'.join(MEDIA)})>\n?")

Files = dict[str, list[Any]]
"""By kind, each file's path or bytes."""


def structured(field: str, value: Any) -> Any:
    """A table's cell holds a list as JSON, or as Python prints it."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return parse(value) if value.strip() else None
    raise ParspError(f"the {field} must be a list, or one written as JSON")


def tools_from(value: Any) -> list[dict[str, Any]]:
    given = structured("tools", value) or []
    tools = [with_numbers(structured("tools", tool)) for tool in (given if isinstance(given, list) else [given])]
    require(all(isinstance(tool, dict) for tool in tools), "each tool must be a JSON schema")
    return [_without_nulls(tool if "function" in tool else {"type": "function", "function": tool}) for tool in tools]


def turns_from(field: str, value: Any, unused: Callable[[str, Any], None]) -> list[Turn]:
    given = structured(field, value) or []
    require(isinstance(given, list), f"the {field} must be a list of turns")
    turns: list[Turn] = []
    for one in given:
        if isinstance(one, list) and len(one) == 2:
            turns += [{"role": role, "content": text} for role, text in zip(("user", "assistant"), one, strict=True)]
        else:
            require(isinstance(one, dict), f"each turn of the {field} needs a role and a content")
            turns.append(_turn(one, unused))
    return turns


def _turn(given: dict[str, Any], unused: Callable[[str, Any], None]) -> Turn:
    turn = {KEYS.get(name := plain_name(key), name): value for key, value in given.items() if value is not None}
    for key in [key for key in turn if key not in KEPT]:
        unused(f"{key} (of a turn)", turn.pop(key))
    role = plain_name(str(turn.get("role")))
    if role in ("function_call", "tool_call"):
        turn["tool_calls"] = turn.pop("content", None)
    if calls := with_numbers(structured("tool calls", turn.get("tool_calls"))):
        turn["tool_calls"] = _without_nulls(calls if isinstance(calls, list) else [calls])
    content = turn.get("content", "")
    if ROLES.get(role, role) == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(with_numbers(content), ensure_ascii=False)
    weight = {"weight": with_numbers(turn["weight"])} if "weight" in turn else {}
    return turn | weight | {"role": ROLES.get(role, role), "content": content}


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(one, dict) and one.get("type") in PARTS for one in content)


def _without_nulls(value: Any) -> Any:
    """A table gives every row the keys of all of them."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def with_places(turns: list[Turn], beside: Files) -> tuple[list[Turn], Files]:
    """Give each file a part: where a part or a typed marker asks for it, or else at the start of the user's turn."""
    waiting, files = {kind: list(beside.get(kind, ())) for kind in MEDIA}, Files({kind: [] for kind in MEDIA})

    def place(kind: str, own: Any = None) -> dict[str, str]:
        require(bool(own or waiting[kind]), f"the conversation has more places for {MEDIA[kind]} than the row has")
        files[kind].append(own or waiting[kind].pop(0))
        return {"type": kind}

    def parts(part: Any) -> list[Any]:
        kind = PARTS.get(part.get("type", "text")) if isinstance(part, dict) else "text"
        if kind in MEDIA:
            return [place(kind, _file_in(part, kind))]
        text = part.get("text") if kind and isinstance(part, dict) else part
        if not isinstance(text, str):
            return [part]
        found, start = [], 0
        for mark in (mark for mark in MARKER.finditer(text) if waiting[mark[1]]):
            found += [text[start : mark.start()], place(mark[1])]
            start = mark.end()
        return [one for one in (*found, text[start:]) if one]

    placed = []
    for turn in turns:
        content = turn["content"] if isinstance(turn["content"], list) else [turn["content"]]
        placed.append(turn | {"content": [one for part in content for one in parts(part)]})
    for kind, left in waiting.items():
        require(not (left and files[kind]), f"the row has more {MEDIA[kind]} than the conversation has places for")
        if left and (first := next((turn for turn in placed if turn["role"] == "user"), None)):
            first["content"], files[kind] = [*({"type": kind} for _ in left), *first["content"]], left
    return placed, files


def _file_in(part: dict[str, Any], kind: str) -> Any:
    found = next(filter(None, (part.get(key) for key in (part["type"], kind, "url", "path"))), None)
    if isinstance(found, dict) and "data" in found:
        return _from_base64(found["data"])
    found = found.get("url", found) if isinstance(found, dict) else found
    if not isinstance(found, str):
        return found
    require(not found.startswith(("http:", "https:")), f"the {kind} is a web address; download it, and give its path")
    return _from_base64(found.partition(",")[2]) if found.startswith("data:") else found.removeprefix("file://")


def _from_base64(text: Any) -> bytes:
    try:
        return base64.b64decode(text)
    except (ValueError, TypeError):
        raise ParspError("a file's data is not valid base64") from None
