"""Every way of writing a part of a turn: text, reasoning, a call, its result, or a medium.

A medium's part still holds its `file`, and any `offset`, `duration` or `end`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from parsp_mm import ParspError
from parsp_mm.data.conversations import MEDIA, check_depth
from parsp_mm.errors import require

from .cells import is_empty, json_text, whole_text
from .layouts import snake_case
from .leftovers import Fields, Leftovers
from .records import with_numbers

Part = dict[str, Any]

CALL_ID = ("call_id", "tool_call_id", "tool_use_id")
# A part's kind, by its `type`, or where it has none by the key that holds its content.
KIND_OF = {
    **{name: kind for kind in MEDIA for name in (kind, f"{kind}_url", f"input_{kind}")},
    **dict.fromkeys(["inline_data", "file_data"], "file"),
    **dict.fromkeys(["tool_use", "tool_call", "function_call"], "call"),
    **dict.fromkeys(["tool_result", "function_response", "function_call_output"], "result"),
    **dict.fromkeys(["thinking", "reasoning", "redacted_thinking"], "reasoning"),
    **dict.fromkeys(["text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"], "text"),
}


def _kind(part: Mapping[str, Any]) -> str | None:
    if part.get("type") is not None:
        return KIND_OF.get(snake_case(str(part["type"])))
    keys = {snake_case(str(key)) for key, value in part.items() if value is not None}
    return next((kind for key, kind in KIND_OF.items() if key in keys), None)


def is_parts(content: Any) -> bool:
    """And not data, such as a tool's rows, which may have a `text` of their own."""
    parts = content if isinstance(content, list) else [content]
    return isinstance(content, str) or all(
        isinstance(part, dict) and _kind(part) and ("type" in part or _kind(part) == "result") for part in parts
    )


def parts_from(content: Any, leftovers: Leftovers) -> list[Part]:
    parts = [part_from(part, leftovers) for part in (content if isinstance(content, list) else [content])]
    return [part for part in parts if part.get("text") != ""]


def part_from(given: Any, leftovers: Leftovers) -> Part:
    if isinstance(given, str):
        return {"type": "text", "text": whole_text("text", given)}
    if not isinstance(given, dict) or (kind := _kind(given)) is None:
        raise ParspError(f"a part is text, a medium, reasoning, a call or its result, not {str(given)[:80]}")
    with leftovers.within(given, "a call" if kind == "call" else "a part") as fields:
        fields.take("type")
        return READERS.get(kind, _medium)(kind, fields, leftovers)


def _text(_: str, fields: Fields, leftovers: Leftovers) -> Part:
    text = fields.take("text", "value", "content", "refusal", default="")
    if isinstance(text, dict):
        return part_from({"type": "text", **text}, leftovers)
    require(isinstance(text, str), f"a part's text must be text, not {str(text)[:80]}")
    return {"type": "reasoning" if fields.take("thought") else "text", "text": whole_text("text", text)}


def _reasoning(_: str, fields: Fields, leftovers: Leftovers) -> Part:
    said = fields.take("thinking", "text", "content", "reasoning", "summary", default="")
    # A summary of what is there in full, and reasoning that is encrypted.
    for name in ("summary", "data"):
        fields.take(name)
    parts = parts_from(said, leftovers)
    require(all("text" in part for part in parts), "the reasoning must be text")
    return {"type": "reasoning", "text": "\n\n".join(part["text"] for part in parts)}


def _call(kind: str, fields: Fields, leftovers: Leftovers) -> Part:
    identity = fields.take(*CALL_ID, "id")
    if isinstance(inner := fields.take("function", "function_call", "tool_use", "tool_call"), dict):
        return part_from(present({"id": identity}) | inner | {"type": "tool_call"}, leftovers)
    name, arguments = fields.take("name", "tool_name") or inner, fields.take("arguments", "args", "parameters", "input")
    require(bool(name), "a tool call needs a name")
    check_depth(arguments, f"the arguments of the call to {name}")
    call = {"id": identity, "name": name, "arguments": arguments}
    return {"type": kind, "call": with_numbers(present(call))}


def _result(kind: str, fields: Fields, leftovers: Leftovers) -> Part:
    if isinstance(inner := fields.take("function_response", "tool_result"), dict):
        return part_from(inner | {"type": "tool_result"}, leftovers)
    content = fields.take("content", "output", "response", "result", default="")
    parts = parts_from(content if is_parts(content) else json_text(content), leftovers)
    require(all(part["type"] in ("text", *MEDIA) for part in parts), "a tool's result holds only text and media")
    turn = {
        "role": "tool",
        "content": parts,
        "tool_call_id": fields.take(*CALL_ID, "id"),
        "name": fields.take("name", "tool_name"),
    }
    return {"type": kind, "turn": turn}


def _medium(kind: str, fields: Fields, leftovers: Leftovers) -> Part:
    names = [name for name, own in KIND_OF.items() if own == kind]
    file = fields.take(*names, "source", "url", "path", "file_uri", "value", f"{kind}_path")
    if (data := fields.take("data")) is not None:
        file = f"data:,{data}"
    if kind == "file" and (media_type := fields.take("mime_type")) is not None:
        kind = str(media_type).partition("/")[0]
        require(kind in MEDIA, f"a file of the type {media_type} cannot be part of a turn")
    with leftovers.within(fields.take("video_metadata", default={}), "a video") as about:
        part = {
            "type": kind,
            "offset": fields.take("offset", f"{kind}_start", default=about.take("start_offset")),
            "end": fields.take(f"{kind}_end", default=about.take("end_offset")),
            "duration": fields.take("duration"),
            "fps": fields.take("fps"),
        }
    # A data set's own cell has one of these keys.
    if isinstance(file, dict) and not any(file.get(key) for key in ("bytes", "path", "array")):
        with leftovers.within(file, "a file") as inner:
            return present(part) | _medium(kind, inner, leftovers)
    require(kind in MEDIA, "a file needs its mimeType")
    return present(part | {"file": None if is_empty(file) else file})


READERS: dict[str, Callable[[str, Fields, Leftovers], Part]] = {
    "text": _text,
    "reasoning": _reasoning,
    "call": _call,
    "result": _result,
}


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
