"""The one path from a row's fields to its Example.

Whatever its layout, a row first becomes a conversation of typed parts. Options, media, weights and places are applied
to that. Only then is a single exchange given the plain form, with a prompt and an answer.
"""

import re
import sys
from pathlib import Path
from typing import Any

from parsp_mm import Example, ParspError
from parsp_mm.data.conversations import MEDIA, Turn, heading, text_of, untrained
from parsp_mm.errors import require

from .cells import answer_in, numbers_in, objects_in, text_in, texts_in
from .chats import content_from, is_turns, tools_from, turns_from
from .columns import CORNERS
from .leftovers import Leftovers
from .media_parts import file_in, placed
from .parts import Part

PLACES = {"box", "point", "heatmap", *CORNERS}
DETAILS = {"answer_type", "group", "rejected", "answers", *PLACES}
NEEDS_PLACING = {*MEDIA, "messages", "completion", "history", "system", "offset", "end"}
PLAIN_MEDIA = (["image"], ["audio"], ["image", "audio"])


def example_from(row: dict[str, Any], folder: Path, leftovers: Leftovers, **known: Any) -> Example:
    """`row` has no empty field. Its `messages` are what is asked, and its `completion` the turns that answer."""
    if not DETAILS.isdisjoint(row):
        known |= _details(row, folder, leftovers)
    if "text" in row:
        return Example(text=text_in("text", row["text"]), answer=text_in("answer", row.get("answer")), **known)
    turns, asking, reference = _conversation(row, leftovers)
    turns, files = (turns, []) if NEEDS_PLACING.isdisjoint(row) else placed(turns, row, folder)
    instruction = text_in("instruction", row["instruction"]) if "instruction" in row else ""
    choices = row.get("choices", ())
    tools = tools_from(row["tools"]) if "tools" in row else ()
    if not (tools or reference) and _is_plain(turns, row, files):
        prompt, answer = text_of(turns[0]), text_of(turns[1]) if turns[1:] else ""
        answer = answer if "answer" in row else answer_in(answer, prompt)
        prompt = text_in("prompt", prompt) if files or "messages" in row else prompt
        if not (prompt or files):
            prompt, instruction = instruction, ""
        # A label or an instruction recurs in thousands of rows.
        answer, instruction = sys.intern(answer), sys.intern(instruction)
        known.update(files)
        return Example(prompt, answer, instruction=instruction, choices=choices, **known)
    require(
        row.keys().isdisjoint(PLACES),
        "a box, point or heatmap answers one question about one picture, and this row is a conversation. A system "
        "prompt can be the config's `system`; then set ignore_columns: [system].",
    )
    if instruction or choices:
        require(bool(asking), "the conversation has no turn of the user for its instruction or options")
        _put_before(turns[asking[-1]], heading("", choices))
        _put_before(turns[asking[0]], instruction)
    media: dict[str, Any] = {name: [path for own, path in files if own == kind] for kind, name in MEDIA.items()}
    return Example(answer=reference, messages=turns, tools=tools, **media, **known)


def _conversation(row: dict[str, Any], leftovers: Leftovers) -> tuple[list[Turn], list[int], str]:
    """Its turns, those of the user that are not history, and what the last is scored against if not its own text."""
    turns = turns_from("history", row["history"], leftovers) if "history" in row else []
    replies = turns_from("answer", row["completion"], leftovers) if "completion" in row else []
    if "messages" in row:
        asked = turns_from("messages", row["messages"], leftovers)
        require(bool(asked), "the conversation is empty")
    else:
        asked = [{"role": "user", "content": _said(text_in("prompt", row.get("prompt", "")))}]
    # A preferred answer may come as the whole conversation.
    if replies and replies[0]["role"] != "assistant" and ("messages" not in row or replies[0] == asked[0]):
        asked, replies = replies, []
    elif "messages" in row and (replies or "answer" in row) and asked[-1]["role"] != "assistant":
        turns, asked = untrained(turns), untrained(asked)
    if "system" in row:
        _add_system(turns if turns else asked, row["system"], leftovers)
    asking = [at for at, turn in enumerate(asked, start=len(turns)) if turn["role"] == "user"]
    turns += asked + replies
    if "context" in row:
        require(bool(asking), "the conversation has no turn of the user for its context")
        given = row["context"]
        contexts = texts_in("context", given) if isinstance(given, list) else [text_in("context", given)]
        _put_before(turns[asking[0]], "\n".join(contexts))
    answer = answer_in(row["answer"], row.get("prompt")) if "answer" in row else ""
    if answer and turns[-1]["role"] != "assistant":
        turns.append({"role": "assistant", "content": _said(answer)})
        answer = ""
    if "reasoning" in row and turns[-1]["role"] == "assistant":
        turns[-1].setdefault("reasoning_content", text_in("reasoning", row["reasoning"]))
    if row.get("weight", 1) != 1:
        scaled = [{"weight": turn.get("weight", 1) * row["weight"]} for turn in turns]
        turns = [
            turn | weight if turn["role"] == "assistant" else turn for turn, weight in zip(turns, scaled, strict=True)
        ]
    return turns, asking, answer


def _add_system(turns: list[Turn], given: Any, leftovers: Leftovers) -> None:
    if isinstance(given, str) and re.match(r""".{1,2}["'](parts|type|role)["']:""", given):
        given = objects_in(given)
    content = content_from(given, leftovers) if isinstance(given, list | dict) else _said(text_in("system", given))
    system = {"role": "system", "content": content}
    if turns[0]["role"] != "system":
        turns.insert(0, system)
    elif text_of(system).strip() != text_of(turns[0]).strip():
        raise ParspError(
            "its system column and its system turn differ. To keep the turn, set ignore_columns: [system]."
        )


def _details(row: dict[str, Any], folder: Path, leftovers: Leftovers) -> dict[str, Any]:
    """What is the same in every form."""
    found: dict[str, Any] = {name: text_in(name, row[name]) for name in ("answer_type", "group") if name in row}
    if "rejected" in row:
        worse = objects_in(row["rejected"]) if "completion" in row else row["rejected"]
        turns = turns_from("rejected", worse, leftovers) if is_turns(worse) else []
        require(not (turns and "tool_calls" in turns[-1]), "a rejected answer cannot be a call")
        found["rejected"] = text_in("rejected", text_of(turns[-1]) if turns else worse)
    if "answers" in row:
        found["answers"] = texts_in("answers", row["answers"])
    if not row.keys().isdisjoint(PLACES):
        # A decimal comma, unless it could mark thousands.
        corners = [re.sub(r"^(\d+),(?!\d{3}$)(\d+)$", r"\1.\2", text_in(name, row.get(name))) for name in CORNERS]
        found["box"] = numbers_in(row.get("box")) or (corners if any(corners) else None)
        found["point"] = numbers_in(row.get("point"))
        found["heatmap"] = file_in("heatmap", row["heatmap"], folder) if "heatmap" in row else None
    return found


def _is_plain(turns: list[Turn], row: dict[str, Any], files: list[tuple[str, Path]]) -> bool:
    """One question with its media first, and one answer in words or none."""
    if len(turns) > 2 or turns[0]["role"] != "user" or len(turns[0]) > 2:
        return False
    if files:
        kinds = [kind for kind, _ in files]
        if kinds not in PLAIN_MEDIA or kinds != [part["type"] for part in turns[0]["content"][: len(kinds)]]:
            return False
    if len(turns) == 1:
        return "messages" not in row or "answers" in row or not row.keys().isdisjoint(PLACES)
    return bool(turns[1]["role"] == "assistant" and len(turns[1]) == 2)


def _said(text: str) -> list[Part]:
    return [{"type": "text", "text": text}] if text else []


def _put_before(turn: Turn, text: str) -> None:
    """On a line of its own, after the media that open the turn."""
    parts = turn["content"]
    at = next((at for at, part in enumerate(parts) if part["type"] == "text"), len(parts))
    if text and at < len(parts):
        parts[at] = parts[at] | {"text": f"{text}\n{parts[at]['text']}"}
    else:
        parts += _said(text)
