"""Which of a table's columns holds which field."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from string import ascii_lowercase

from parsp_mm import Source
from parsp_mm.errors import require, unknown

from .layouts import plain_name
from .leftovers import ALL_OTHERS

CORNERS = ("x1", "y1", "x2", "y2")
# A field's own name, then the names that stand for it when that is absent.
NAMES = {
    "prompt": ("prompt", "question", "input", "text", "sentence"),
    "answer": ("answer", "label", "output", "target", "completion", "response"),
    "instruction": ("instruction",),
    "context": ("context", "passage", "body", "story", "article", "paragraph"),
    "choices": ("choices", "options"),
    "system": ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "history": ("history",),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response"),
    "text": ("document",),
    "image": ("image", "images", "image_path", "image_file", "img", "img_path", "image_name", "picture", "photo"),
    "audio": ("audio", "audios", "audio_path", "audio_file", "audio_filepath", "wav"),
    "video": ("video", "videos", "video_path"),
    "offset": ("offset", "audio_start", "video_start"),
    "end": ("audio_end", "video_end"),
    **{name: (name,) for name in ("duration", "answers", "answer_type", "box", "point", "heatmap", *CORNERS)},
    # Only if `columns` names them.
    **dict.fromkeys(["group", "weight"], ("",)),
}
# Used only if the row would be incomplete without them.
LAST_RESORTS = {
    "messages": ("contents",),
    "prompt": ("query", "problem"),
    "answer": ("solution", "transcript", "transcription", "caption", "correct_answer", "answer_key", "answerkey"),
}
# Without such a medium, a column of one of these names is something else.
WITH_MEDIA = {
    **dict.fromkeys(["answer_type", "box", "point", "heatmap", *CORNERS], ("image",)),
    **dict.fromkeys(["offset", "duration", "end"], ("audio", "video")),
}
INPUTS = ("prompt", "instruction", "context", "image", "audio", "video")
ANSWERS = ("answer", "chosen", "answers", "box", "point", "heatmap", "x1")
OPTION = re.compile(r"(|op|option_?|choice_?|answer_?|ending_?)([a-z]|\d{1,2})")


@dataclass(frozen=True)
class Columns:
    of_field: dict[str, str]
    other_answers: list[str]
    """They may hold the answer of a row that has none in its own column."""
    options: list[str]
    """Those that hold one option each, in order."""
    others: list[str]


def check_columns(source: Source) -> None:
    for name in source.columns:
        require(name in NAMES, f"{source.location}: columns: {unknown('field', name, NAMES)}")


def is_header(names: Iterable[str], source: Source) -> bool:
    return _is_complete(_candidates(names, source), source.needs_answers)


def match(names: tuple[str, ...], source: Source) -> Columns:
    found = _candidates(names, source)
    listed = ", ".join(repr(name[:40]) for name in names)
    for field, column in source.columns.items():
        require(bool(found[field]), f"no column '{column}' (found {listed})")
    for field, some in found.items():
        advice = f"; set columns: {{{field}: {some[0]}}}, or the other" if some else ""
        require(len(some) < 2 or field == "answer", f"{' and '.join(some)} could each be the {field}{advice}")
    missing = "answer" if any(found[field] for field in INPUTS) else "prompt"
    headless = " If the header is missing, name them by position, as in columns: {prompt: '#1', answer: '#2'}."
    require(
        _is_complete(found, source.needs_answers),
        f"no column '{missing}' (found {listed}). Name yours, as in columns: {{{missing}: NAME}}, or a layout with "
        "`format`." + ("" if any(found.values()) else headless),
    )
    taken = {name for some in found.values() for name in some}
    options = [] if found["choices"] else _options([name for name in _free(names, source) if name not in taken])
    others = [name for name in names if name not in taken and name not in options]
    return Columns({field: some[0] for field, some in found.items() if some}, found["answer"][1:], options, others)


def _free(names: Iterable[str], source: Source) -> list[str]:
    """Those that `columns` and `ignore_columns` leave to be found by their names."""
    settled = {*map(plain_name, source.ignore_columns), *map(plain_name, source.columns.values())}
    return [] if ALL_OTHERS in settled else [name for name in names if plain_name(name) not in {"", *settled}]


def _candidates(names: Iterable[str], source: Source) -> dict[str, list[str]]:
    """For each field, the columns that could hold it."""
    columns, ignored = source.columns, set(map(plain_name, source.ignore_columns))
    names = [name for name in names if plain_name(name) not in ignored]
    free = _free(names, source)

    def among(some: list[str], wanted: Iterable[str]) -> list[str]:
        return [name for one in wanted for name in some if plain_name(name) == one]

    found = {field: among(free, [own]) or among(free, others) for field, (own, *others) in NAMES.items()}
    found["answer"] = among(free, NAMES["answer"])
    found |= {field: among(names, [plain_name(column)]) for field, column in columns.items()}
    for field, media in WITH_MEDIA.items():
        if field not in columns and not any(found[medium] for medium in (*media, "messages")):
            found[field] = []
    # Beside an answer, they could as well be its options.
    if found["answer"] and not found["image"] and "answers" not in columns:
        found["answers"] = []
    if found["prompt"] and "text" not in columns and not found["context"]:
        found["context"], found["text"] = found["text"], []
    if not _is_complete(found):
        found |= {field: found[field] or among(free, others) for field, others in LAST_RESORTS.items()}
    if (
        source.needs_answers
        and not _is_complete(found)
        and among(found["prompt"], ["text", "sentence"])
        and "prompt" not in columns
    ):
        # Beside a clip, or a picture that `columns` names, that is what it says; and alone a document.
        if found["audio"] or (found["image"] and "image" in columns):
            found["answer"], found["prompt"] = found["prompt"], []
        elif among(found["prompt"], ["text"]) and not found["image"]:
            found["text"], found["prompt"] = found["prompt"], []
    return found


def _is_complete(found: Mapping[str, list[str]], needs_answers: bool = True) -> bool:
    has_both = all(any(found[field] for field in fields) for fields in (INPUTS, ANSWERS)[: 1 + needs_answers])
    return has_both or any(found[field] for field in ("messages", "text", "chosen"))


def _options(names: list[str]) -> list[str]:
    """Columns such as A, B, C or option_1, option_2, without a gap."""
    families: dict[str, dict[str, str]] = {}
    for name in names:
        if found := OPTION.fullmatch(plain_name(name)):
            families.setdefault(found[1], {})[found[2]] = name
    for family in families.values():
        for labels in (ascii_lowercase, range(100), range(1, 100)):
            wanted = [str(label) for label in labels[: len(family)]]
            if len(family) > 1 and family.keys() == set(wanted):
                return [family[label] for label in wanted]
    return []
