"""A user's own rows, from a file or a hub data set: prompts with answers, conversations, or documents."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from parsp_mm import Example, Source, register_format
from parsp_mm.console import notice
from parsp_mm.data.conversations import MEDIA, Turn, checked_turns, heading, text_of, untrained
from parsp_mm.errors import naming, require

from .cells import cells_in, file_in, numbers_in, seconds_in, text_in, texts_in
from .chats import tools_from, turns_from, with_places
from .columns import CORNERS, Leftovers, candidates, check_columns, is_complete, match
from .records import Record, csv_records, ending_of, hub_records, json_records, parquet_records, whole_document

Reader = Callable[[Path, Callable[[list[str]], bool]], list[Record]]
Unused = Callable[[str, Any], None]

READERS: dict[str, Reader] = {
    "jsonl": json_records,
    "ndjson": json_records,
    "json": json_records,
    "csv": csv_records,
    "tsv": csv_records,
    "txt": csv_records,
    "md": whole_document,
    "parquet": parquet_records,
}


@register_format("auto")
def read_own_rows(source: Source) -> list[Example]:
    """By the file's ending, or from the hub."""
    if source.dataset:
        source.check(options=["subset"])
        check_columns(source)
        return _examples(hub_records(source.dataset, source.options.get("subset"), source.location), source, Path())
    path = Path(source.location)
    ending = ending_of(path)
    require(
        ending in READERS or not path.is_file(),
        f"{path}: cannot tell the format from the ending. Save it as JSONL, JSON, CSV or Parquet, or set `format`.",
    )
    return _read_file(READERS.get(ending, json_records), source)


def _read_file(reader: Reader, source: Source) -> list[Example]:
    source.check(options=["media"])
    check_columns(source)
    path = Path(source.location)
    folder = path.resolve().parent / Path(source.options.get("media", "")).expanduser()
    require(not source.options or folder.is_dir(), f"{path}: the option media names {folder}, which is no folder")
    records = reader(path, lambda names: is_complete(candidates(names, source), source.needs_answers))
    return _examples(records, source, folder)


for _name in ("jsonl", "json", "csv", "parquet"):
    register_format(_name)(partial(_read_file, READERS[_name]))
register_format("document")(partial(_read_file, whole_document))


def _examples(records: list[Record], source: Source, folder: Path) -> list[Example]:
    examples, known, leftovers = [], {}, Leftovers(source)
    for where, row in records:
        require(isinstance(row, dict), f"{where}: expected named columns such as `prompt` and `answer`")
        if (names := tuple(row)) not in known:
            known[names] = match(where, names, source)
        for name in (name for name in names if name not in known[names].values()):
            leftovers.add(where, name, row[name])
        with naming(where):
            fields = {field: row[name] for field, name in known[names].items()}
            fields = _as_first_read(fields) if source.reading == 1 else fields
            examples.append(replace(_example(fields, folder, partial(leftovers.add, "")), origin=where))
    leftovers.report()
    return examples if source.reading == 1 else _with_chosen_options(examples)


def _as_first_read(row: dict[str, Any]) -> dict[str, Any]:
    """A conversation is one exchange, whose system turn is the instruction, and no text is indented."""
    if (turns := row.pop("messages", None)) and not row.get("answer"):
        require(_is_turns(turns) and len(turns) in (2, 3), "under reading: 1, messages must be one exchange")
        row |= zip(
            ("instruction", "prompt", "answer")[-len(turns) :], (one.get("content") for one in turns), strict=True
        )
    return {field: value.strip() if isinstance(value, str) else value for field, value in row.items()}


def _example(row: dict[str, Any], folder: Path, unused: Unused) -> Example:
    if "text" in row:
        for field in row.keys() - {"text", "answer"}:
            unused(field, row[field])
        return Example(text=text_in("text", row["text"]), answer=text_in("answer", row.get("answer")))
    row = {field: value for field, value in row.items() if value not in (None, "", [])}
    if "chosen" in row:
        unused("answer", row.pop("answer", None))
        row["answer"] = row.pop("chosen")
    files = {kind: cells_in(row.get(kind)) for kind in MEDIA}
    is_chat = row.keys() & {"messages", "system", "history", "tools", "reasoning", "video"}
    if is_chat or any(map(_is_turns, row.values())) or any(len(some) > 1 for some in files.values()):
        return _conversation(row, files, folder, unused)
    return _plain(row, {kind: file_in(kind, some[0], folder) for kind, some in files.items() if some}, folder)


def _plain(row: dict[str, Any], files: dict[str, Any], folder: Path) -> Example:
    prompt, instruction = _prompt(row), text_in("instruction", row.get("instruction"))
    if not (prompt or files):
        prompt, instruction = instruction, ""
    if "audio" in files and "offset" in row:
        from parsp_mm.data.media.sounds import stretch_file

        seconds = seconds_in("duration", row["duration"]) if "duration" in row else None
        files["audio"] = stretch_file(files["audio"], seconds_in("offset", row["offset"]), seconds)
    # A decimal comma, unless it could mark thousands.
    corners = [re.sub(r"^(\d+),(?!\d{3}$)(\d+)$", r"\1.\2", text_in(name, row.get(name))) for name in CORNERS]
    others: dict[str, Any] = {
        **{name: texts_in(name, row.get(name)) for name in ("choices", "answers")},
        **{name: text_in(name, row.get(name)) for name in ("answer", "rejected", "answer_type", "group")},
        "box": numbers_in(row.get("box")) or (corners if any(corners) else None),
        "point": numbers_in(row.get("point")),
        "heatmap": file_in("heatmap", row["heatmap"], folder) if "heatmap" in row else None,
    }
    return Example(prompt, instruction=instruction, **files, **others)


def _conversation(row: dict[str, Any], files: dict[str, list[Any]], folder: Path, unused: Unused) -> Example:
    turns, answer = _turns(row, unused)
    turns, files = with_places(turns, files)
    turns = list(checked_turns(turns))
    paths: dict[str, Any] = {MEDIA[kind]: [file_in(kind, one, folder) for one in some] for kind, some in files.items()}
    rejected = row.get("rejected")
    rejected = text_of(checked_turns(turns_from("rejected", rejected, unused))[-1]) if _is_turns(rejected) else rejected
    others: dict[str, Any] = {"rejected": text_in("rejected", rejected), "group": text_in("group", row.get("group"))}
    example = Example(answer=answer, messages=turns, tools=tools_from(row.get("tools")), **paths, **others)
    is_exchange = [(turn["role"], len(turn)) for turn in turns] == [("user", 2), ("assistant", 2)]
    is_medium_first = not example.files or (
        len(example.files) == 1 and turns[0]["content"][0]["type"] in ("image", "audio")
    )
    if not (is_exchange and is_medium_first) or example.tools or answer:
        return example
    others |= {name: text_in(name, text_of(turn)) for name, turn in zip(("prompt", "answer"), turns, strict=True)}
    others.update(example.files)
    return Example(**others)


def _turns(row: dict[str, Any], unused: Unused) -> tuple[list[Turn], str]:
    """And the answer that the last of them is scored against, if that is not its own."""
    turns = turns_from("history", row.get("history"), unused)
    if "messages" in row or _is_turns(row.get("prompt")):
        turns += turns_from("messages", row.pop("messages", None) or row.pop("prompt"), unused)
        if not _is_turns(row.get("answer")) and not any(row.get("prompt") == turn["content"] for turn in turns):
            unused("prompt", row.get("prompt"))
        for field in ("instruction", "context", "choices"):
            unused(field, row.get(field))
        if "answer" in row and turns[-1:] and turns[-1]["role"] != "assistant":
            turns = untrained(turns)
    elif not _is_turns(row.get("answer")) or turns_from("answer", row["answer"], unused)[0]["role"] == "assistant":
        lead = heading(text_in("instruction", row.get("instruction")), texts_in("choices", row.get("choices")))
        turns.append({"role": "user", "content": "\n".join(filter(None, (lead, _prompt(row))))})
    answer = ""
    if _is_turns(row.get("answer")):
        turns += turns_from("answer", row["answer"], unused)
    elif turns and turns[-1]["role"] == "assistant":
        answer = text_in("answer", row.get("answer"))
    elif "answer" in row:
        turns.append({"role": "assistant", "content": text_in("answer", row["answer"])})
    require(bool(turns), "the conversation is empty")
    if "reasoning" in row and turns[-1]["role"] == "assistant":
        turns[-1].setdefault("reasoning_content", text_in("reasoning", row["reasoning"]))
    if "system" in row and turns[0]["role"] == "system":
        unused("system", None if row["system"] == turns[0]["content"] else row["system"])
    elif "system" in row:
        turns.insert(0, {"role": "system", "content": text_in("system", row["system"])})
    return turns, answer


def _with_chosen_options(examples: list[Example]) -> list[Example]:
    """An answer that is a number, among options that are not, is an option's index."""
    counted = [row for row in examples if row.choices and row.answer.isascii() and row.answer.isdigit()]
    if not counted or any(
        row.answer not in row.choices and not row.answer.isdigit() for row in examples if row.choices
    ):
        return examples
    if all(any(re.match(rf"\(?{row.answer}\b", choice) for choice in row.choices) for row in counted):
        return examples
    first = int(any(int(row.answer) == len(row.choices) for row in counted))
    for row in counted:
        is_index = first <= int(row.answer) < len(row.choices) + first
        require(is_index, f"{row.origin}: the answer {row.answer} is neither an option nor the number of one")
    notice(f"{counted[0].origin} and others: answers are taken as the numbers of options, counted from {first}.")
    chosen = {id(row): row.choices[int(row.answer) - first] for row in counted}
    return [replace(row, answer=chosen.get(id(row), row.answer)) for row in examples]


def _is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and bool({"role", "from"} & first.keys())


def _prompt(row: dict[str, Any]) -> str:
    context = row.get("context")
    contexts = texts_in("context", context) if isinstance(context, list) else [text_in("context", context)]
    return "\n".join(filter(None, (*contexts, text_in("prompt", row.get("prompt")))))
