"""From a record's columns to a row's fields. Here it is settled what is asked, what answers it, and what is left."""

import re
from typing import Any

from parsp_mm import ParspError, Source
from parsp_mm.data.conversations import MEDIA, media_in, text_of
from parsp_mm.errors import require

from .cells import is_empty, json_text, objects_in, text_in, texts_in, truth_in, weight_in
from .chats import is_turns, turns_from
from .columns import WITH_MEDIA, Columns
from .layouts import plain_name
from .leftovers import Leftovers

SIMPLE = ("prompt", "answer")
OF_A_DOCUMENT = ("text", "answer", "rejected", "group", "weight")
VERDICTS = re.compile(r"-?[01](\.0)?|good|bad|(un)?desirable|(thumbs.?)?(up|down)|accepted|rejected|(un)?helpful")


def fields_of(record: dict[str, Any], columns: Columns, source: Source, leftovers: Leftovers) -> dict[str, Any]:
    """Without those that are empty."""
    row, is_simple = {}, not (columns.other_answers or columns.options)
    for field, name in columns.of_field.items():
        if not is_empty(value := record[name]):
            row[field] = value
            is_simple = is_simple and field in SIMPLE and isinstance(value, str) and value[0] != "["
    names, unused = columns.of_field, {name: record[name] for name in columns.others}
    if not is_simple:
        names = dict(names)
        for field in _settle(row, names, record, columns, source, leftovers, unused):
            unused[names.pop(field)] = row.pop(field)
    if unused:
        leftovers.add_columns(unused, row, names)
    return row


def _settle(
    row: dict[str, Any],
    names: dict[str, str],
    record: dict[str, Any],
    columns: Columns,
    source: Source,
    leftovers: Leftovers,
    unused: dict[str, Any],
) -> list[str]:
    """Gives the fields that such a row has no use for."""
    answers = {name: record[name] for name in (names.get("answer"), *columns.other_answers) if name}
    answers = {name: value for name, value in answers.items() if not is_empty(value)}
    row.pop("answer", None)
    if "chosen" in row:
        unused |= answers
        answers = {names["chosen"]: row.pop("chosen")}
    if "messages" not in row and _holds_turns(row.get("prompt")):
        row["messages"], names["messages"] = row.pop("prompt"), names["prompt"]
    if reply := next((name for name, value in answers.items() if _holds_turns(value)), None):
        row["completion"] = answers.pop(reply)
    if "instructions" in unused and "system" not in row and ("completion" in row or "messages" in row):
        row |= {} if is_empty(system := unused.pop("instructions")) else {"system": system}
    if "weight" in row:
        row["weight"] = _weight(row["weight"])
    elif "answer" not in source.columns and (label := _verdict(row, answers, source, leftovers)):
        row["weight"] = _weight(answers.pop(label))
    if answers:
        names["answer"] = next(iter(answers))
        row["answer"] = _answer(names["answer"], answers.pop(names["answer"]), source)
        unused |= answers
    if columns.options:
        row["options"] = {name: text_in("option", record[name]) for name in columns.options}
        row["choices"] = list(filter(None, row["options"].values()))
    elif "choices" in row:
        row["choices"] = texts_in("choices", row["choices"])
    if "text" in row:
        return [field for field in row if field not in OF_A_DOCUMENT and field in names]
    if "messages" not in row:
        return []
    said = str(row["messages"])
    repeated = [one for one in ("instruction", "context") if one in row and repr(str(row[one]).strip())[1:-1] in said]
    of_media = [field for field in WITH_MEDIA if field in row and field not in source.columns]
    if of_media and _has_media(row, leftovers):
        of_media = []
    return [*repeated, *of_media, *(["prompt"] if "prompt" in row else [])]


def _has_media(row: dict[str, Any], leftovers: Leftovers) -> bool:
    return not row.keys().isdisjoint(MEDIA) or bool(media_in(turns_from("messages", row["messages"], leftovers)))


def _holds_turns(value: Any) -> bool:
    """One turn alone that is written as text may be an answer in JSON."""
    return is_turns(objects_in(value) if isinstance(value, str) and value.startswith("[") else value)


def _verdict(row: dict[str, Any], answers: dict[str, Any], source: Source, leftovers: Leftovers) -> str | None:
    """The column `label`, if it says whether a reply is good, as in KTO's data."""
    label = next((name for name in answers if plain_name(name) == "label"), None)
    if label is None or isinstance(answers[label], list | dict):
        return None
    value = text_in("label", answers[label]).lower()
    if truth_in(value) is None and not VERDICTS.fullmatch(value):
        return None
    turns = turns_from("messages", row.get("completion") or row.get("messages"), leftovers)
    has_reply = bool(turns) and turns[-1]["role"] == "assistant"
    others = {name: one for name, one in answers.items() if name != label}
    if not (has_reply or others) or not source.needs_answers:
        return None
    reply = (text_of(turns[-1]) if has_reply else str(next(iter(others.values())))).strip().lower()
    is_about_reply = "answer" not in map(plain_name, others) and not re.match(r"(true|false|yes|no)\W*$", reply)
    if truth_in(value) is not None and is_about_reply:
        return label
    require(
        not source.asks or reply == value,
        f"the column '{label}' ({value}) may be the answer, or say whether the reply is good. Set "
        f"columns: {{answer: {label}}} if it is the answer, or columns: {{weight: {label}}} to leave out bad rows.",
    )
    return None


def _weight(value: Any) -> float:
    weight = weight_in(value)
    if not isinstance(weight, int | float) or not 0 <= weight < 1e6:
        raise ParspError(f"a weight is true, false or a number from 0 up, not {value!r}")
    return weight + 0


def _answer(name: str, value: Any, source: Source) -> Any:
    if not isinstance(value, list | dict):
        return value
    is_ambiguous = isinstance(value, list) and not all(isinstance(one, dict) for one in value)
    require(
        not is_ambiguous or source.options.get("lists") == "json" or not source.needs_answers,
        f"the answer must be text or an object, not a list. If it lists answers that are each right, set "
        f"columns: {{answers: {name}}}; to teach it as JSON, set options: {{lists: json}}.",
    )
    return json_text(value)
