"""Which of a table's columns holds which field, and which are left over."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from parsp_mm import Source
from parsp_mm.console import notice
from parsp_mm.errors import require, unknown

from .layouts import plain_name

CORNERS = ("x1", "y1", "x2", "y2")
# A field's own name, then the names that stand for it when that is absent.
NAMES = {
    "prompt": ("prompt", "question", "input", "text", "sentence"),
    "answer": ("answer", "label", "output", "target", "completion", "response"),
    "instruction": ("instruction",),
    "context": ("context", "passage", "body", "story", "article", "paragraph"),
    "choices": ("choices", "options"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "text": ("document",),
    "image": ("image", "images", "image_path", "image_file", "img", "img_path", "image_name", "picture", "photo"),
    "audio": ("audio", "audios", "audio_path", "audio_file", "audio_filepath", "wav"),
    "video": ("video", "videos", "video_path"),
    **{name: (name,) for name in ("offset", "duration", "answers", "answer_type", "box", "point", "heatmap", *CORNERS)},
    "group": ("group",),
}
# Used only if the row would be incomplete without them.
LAST_RESORTS = {"prompt": ("query", "problem"), "answer": ("solution", "transcript", "transcription", "caption")}
# Beside text alone, a column of one of these names is something else.
WITH_MEDIA = {"image": ("answers", "answer_type", "box", "point", "heatmap", *CORNERS), "audio": ("offset", "duration")}
INPUTS = ("prompt", "instruction", "context", "image", "audio", "video")
ANSWERS = ("answer", "chosen", "answers", "box", "point", "heatmap", "x1")
MEDIA_FILE = re.compile(r"[^\n]+\.(png|jpe?g|gif|webp|bmp|tiff?|wav|flac|mp3|ogg|m4a|mp4|webm|mov|avi)", re.IGNORECASE)
FIRST_READING = {*NAMES["prompt"], *NAMES["answer"], *WITH_MEDIA["image"]}
FIRST_READING |= {"instruction", "choices", "image", "audio", "messages"}
ALL_OTHERS = "*"


def check_columns(source: Source) -> None:
    for name in source.columns:
        require(name in NAMES, f"{source.location}: columns: {unknown('field', name, NAMES)}")


def candidates(names: Iterable[str], source: Source) -> dict[str, list[str]]:
    """For each field, the columns that could hold it."""
    columns, ignored = source.columns, set(map(plain_name, source.ignore_columns))
    names = [name for name in names if plain_name(name) not in ignored]
    claimed = set(map(plain_name, columns.values()))
    free = [] if ALL_OTHERS in ignored else [name for name in names if plain_name(name) not in claimed]

    if source.reading == 1:
        free = [name for name in free if plain_name(name) in FIRST_READING]

    def among(some: list[str], wanted: Iterable[str]) -> list[str]:
        return [name for name in some if plain_name(name) in wanted]

    found = {field: among(free, [own]) or among(free, others) for field, (own, *others) in NAMES.items()}
    found["group"] = []
    found |= {field: among(names, [plain_name(column)]) for field, column in columns.items()}
    for medium, fields in WITH_MEDIA.items():
        found |= {field: [] for field in fields if not found[medium] and field not in columns}
    if not is_complete(found):
        found |= {field: found[field] or among(free, others) for field, others in LAST_RESORTS.items()}
    if (
        source.needs_answers
        and not is_complete(found)
        and among(found["prompt"], ["text", "sentence"])
        and "prompt" not in columns
    ):
        # Beside a clip, or a picture that `columns` names, that is what it says; and alone a document.
        if found["audio"] or (found["image"] and "image" in columns):
            found["answer"], found["prompt"] = found["prompt"], []
        elif among(found["prompt"], ["text"]) and not found["image"]:
            found["text"], found["prompt"] = found["prompt"], []
    return found


def is_complete(found: Mapping[str, list[str]], needs_answers: bool = True) -> bool:
    has_both = all(any(found[field] for field in fields) for fields in (INPUTS, ANSWERS)[: 1 + needs_answers])
    return has_both or any(found[field] for field in ("messages", "text", "chosen"))


def match(where: str, names: tuple[str, ...], source: Source) -> dict[str, str]:
    found = candidates(names, source)
    listed = ", ".join(repr(name[:40]) for name in names)
    for field, column in source.columns.items():
        require(bool(found[field]), f"{where}: no column '{column}' (found {listed})")
    for field, some in found.items():
        require(len(some) < 2, f"{where}: {' and '.join(some)} could each be the {field}; set `columns`")
    missing = "answer" if any(found[field] for field in INPUTS) else "prompt"
    headless = " If the header is missing, name them by position, as in columns: {prompt: '#1', answer: '#2'}."
    require(
        is_complete(found, source.needs_answers),
        f"{where}: no column '{missing}' (found {listed}). Name yours with `columns`, or a layout with `format`."
        + ("" if any(found.values()) else headless),
    )
    return {field: some[0] for field, some in found.items() if some}


class Leftovers:
    """What a file holds that no field takes."""

    def __init__(self, source: Source) -> None:
        self._source, self._ignored = source, set(map(plain_name, source.ignore_columns))
        self._names: dict[str, None] = {}

    def add(self, where: str, name: str, value: Any) -> None:
        if value in (None, "", [], {}) or {plain_name(name), ALL_OTHERS} & self._ignored:
            return
        require(
            self._source.reading == 1 or not _is_medium(value),
            f"{where}: the column '{name}' holds media that would not be used. "
            f"Use it, as in columns: {{image: {name}}}, or set ignore_columns: [{name}].",
        )
        self._names[name] = None

    def report(self) -> None:
        if self._names:
            first = next(iter(self._names))
            notice(
                f"{self._source.location}: not used: {', '.join(map(repr, self._names))}. To put a column into the "
                f"prompt, set columns: {{context: {first}}}; `ignore_columns` silences this."
            )


def _is_medium(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_medium, value[:1]))
    if isinstance(value, dict):
        return isinstance(value.get("bytes"), bytes) or _is_medium(value.get("path"))
    return isinstance(value, bytes) or (
        isinstance(value, str) and len(value) < 1000 and bool(MEDIA_FILE.fullmatch(value))
    )
