"""Records that hold their rows further in: an API's logs, SQuAD's articles, and ms-swift's objects."""

from collections.abc import Collection, Iterator
from typing import Any

from parsp_mm.errors import require

from .chats import is_turns
from .layouts import plain_name
from .leftovers import Leftovers
from .records import Record

REQUESTS = ("request", "body", "params", "input", "config")
REQUEST_KEYS = {"messages", "contents", "input", "system_instruction", "systemInstruction", "tools"}
REPLY_KEYS = {"choices", "candidates", "output", "body"}
NESTED = ("paragraphs", "qas")


def unwrapped(where: str, record: Any, leftovers: Leftovers, named: Collection[str]) -> Iterator[Record]:
    """Records whose fields are all at the top. A column that the user has `named` is taken as it is."""
    if isinstance(record, list) and is_turns(record):
        record = {"messages": record}
    require(isinstance(record, dict), "expected named columns such as `prompt` and `answer`")
    if key := next((key for key in NESTED if _is_objects(record.get(key))), None):
        for number, inner in enumerate(record[key], start=1):
            place = f"{where}, {'question' if key == 'qas' else 'paragraph'} {number}"
            yield from unwrapped(place, _without(record, key) | inner, leftovers, named)
    elif any(plain_name(name) in (*REQUESTS, "response") for name in named):
        yield where, record
    else:
        yield where, _with_objects(_from_log(_from_squad(record), leftovers))


def _from_squad(row: dict[str, Any]) -> dict[str, Any]:
    if "is_impossible" not in row:
        return row
    return _without(row, "is_impossible", "plausible_answers") | ({"answers": []} if row["is_impossible"] else {})


def _from_log(row: dict[str, Any], leftovers: Leftovers) -> dict[str, Any]:
    for key in REQUESTS:
        if isinstance(row.get(key), dict) and not REQUEST_KEYS.isdisjoint(row[key]):
            row = _without(row, key) | row[key]
    reply = row["response"].get("output") if isinstance(row.get("response"), dict) else None
    has_turns = any(isinstance(row.get(key), list) for key in ("messages", "contents"))
    if not (has_turns or any(map(is_turns, (row.get("input"), row.get("output"), reply)))):
        return row
    for key in ("response", "body"):
        if isinstance(row.get(key), dict) and not REPLY_KEYS.isdisjoint(row[key]):
            row = row[key] | _without(row, key)
    for key in ("choices", "candidates"):
        if _is_objects(row.get(key)) and is_turns(row[key][0].get("message") or row[key][0].get("content")):
            require(len(row[key]) == 1, f"the log has {len(row[key])} {key} for one request; keep the one to learn")
            with leftovers.within(row[key][0], "the reply") as fields:
                row = _without(row, key) | {"completion": fields.take("message", "content")}
    # The Responses API has settings under names that are fields elsewhere.
    row = _without(row, *(key for key in ("text", "reasoning", "thinking") if isinstance(row.get(key), dict)))
    is_whole = not has_turns and is_turns(row.get("input")) and "output" not in row
    return _without(row, "input") | {"messages": row["input"]} if is_whole else row


def _with_objects(row: dict[str, Any]) -> dict[str, Any]:
    """`<ref-object>` in the question stands for a name, and `<bbox>` as the answer for its box."""
    objects, turns = row.get("objects"), row.get("messages", [])
    if not (isinstance(objects, dict) and "bbox" in objects and _is_objects(turns)):
        return row
    names, boxes = objects.get("ref") or [""], objects["bbox"]
    require(
        isinstance(boxes, list)
        and isinstance(names, list)
        and len(boxes) == len(names) == 1
        and turns[-1].get("content") == "<bbox>"
        and _without(objects, "ref", "bbox", "image_id") in ({}, {"bbox_type": "real"}),
        "`objects` is read only as one name with one box in pixels, and an answer that is <bbox> alone",
    )
    asked = [turn | {"content": str(turn.get("content")).replace("<ref-object>", str(names[0]))} for turn in turns[:-1]]
    return _without(row, "objects") | {"messages": asked, "box": boxes[0]}


def _is_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(one, dict) for one in value)


def _without(row: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key not in keys}
