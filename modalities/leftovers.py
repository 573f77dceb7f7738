"""Account for every field that no layout takes: it is harmless, or it is named, or it stops the read."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from parsp_mm import ParspError, Source
from parsp_mm.console import notice

from .cells import Unreadable, is_empty, truth_in
from .layouts import plain_name, snake_case

ALL_OTHERS = "*"
MEDIA_FILE = re.compile(r"[^\n]+\.(png|jpe?g|gif|webp|bmp|tiff?|wav|flac|mp3|ogg|m4a|mp4|webm|mov|avi)", re.IGNORECASE)
WORDS_OF_A_TAG = 5
CHARACTERS_OF_A_TAG = 60


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({'|'.join(words.split())})s?\d*(_|$)")


def _last_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({'|'.join(words.split())})$")


HARMLESS = _last_word(
    "q?ids? idx index [ug]?uid hash date time timestamp datetime at created updated modified year source dataset "
    "origin url uri link licen[cs]e version lang language locale author annotator tokens length count canary"
)
# What an API was told or reported, which is no part of what was said.
SETTINGS = _last_word(
    "model object type temperature top_[pk] penalty seed n stop stop_sequences? stream stream_options store user "
    "method tool_choice parallel_tool_calls response_format (generation|tool)_config safety_(settings|ratings) "
    "service_tier usage usage_metadata fingerprint logprobs annotations citations cache_control signature "
    "encrypted_content effort truncation background status_code detail format mime_type media_type fps nframes "
    "(min|max|total)_pixels resized_(width|height)"
)
ENDINGS = _last_word("status finish_reason stop_reason")
UNFINISHED = ("length", "max_tokens", "content_filter", "safety", "incomplete", "failed", "in_progress")
CONTAINERS = _last_word("meta metadata extra info additional_kwargs")
DESCRIPTIVE = _last_word("title notes? comments? remarks? tags split")
KINDS = _last_word("type category name")
SUSPECTS = {
    "an option": _any_word("option choice distractor candidate ending op[a-e] incorrect wrong"),
    "a verdict on the row": _any_word(
        "weight loss mask(ed)? train(able|ing)? rating score reward feedback thumb verdict quality helpful(ness)? good "
        "bad (un)?desirable approved accepted rejected preferred flag(ged)? skip exclude ignore keep previous_response"
    ),
    "the answer": _any_word(
        "answer label output target completion response reply solution gold correct truth expected"
    ),
    "part of the question": _any_word(
        "prompt question input instruction context passage text sentence query premise hypothesis evidence"
    ),
}
TIMING = _any_word("start end begin offset")
INPUTS = ("prompt", "instruction", "context", "image", "audio", "video", "messages", "text")


class Leftovers:
    """Those of one split."""

    def __init__(self, source: Source) -> None:
        self._source, self._ignored = source, set(map(plain_name, source.ignore_columns))
        self._named: dict[str, None] = {}

    def add_columns(self, unused: Mapping[str, Any], used: Mapping[str, Any], columns: Mapping[str, str]) -> None:
        """Of one row. `used` has its fields, and `columns` says where they are from."""
        doubts = {}
        for name, value in unused.items():
            if self._is_nothing(name, value):
                continue
            if _is_medium(value) and (self._source.asks or not self._source.needs_answers):
                raise ParspError(
                    f"the column '{name}' holds media that would not be used. "
                    f"Use it, as in columns: {{image: {_typed(name)}}}, or set ignore_columns: [{_typed(name)}]."
                )
            doubt = self._doubt(name, value, used)
            if doubt is None or (doubt and _repeats(value, used)):
                continue
            if doubt and self._source.asks:
                doubts[name] = doubt
            else:
                self._named[name] = None
        if doubts:
            name, doubt = next(iter(doubts.items()))
            raise ParspError(
                f"the column '{name}' may be {doubt}. {_advice(name, doubt, columns)}"
                f"To leave it out, set ignore_columns: [{', '.join(map(_typed, doubts))}]."
            )

    @contextmanager
    def within(self, given: Mapping[str, Any], owner: str) -> Iterator["Fields"]:
        """The fields of a turn, a part or a call. One that is not taken stops the read, unless it is harmless."""
        yield (fields := Fields(given))
        for name, value in fields.left.values():
            if not self._is_nothing(name, value) and not _is_harmless_within(name, value):
                if self._source.asks:
                    raise ParspError(
                        f"{owner} has the field '{name}' ({str(value)[:40]}), whose meaning is not known. "
                        f"To leave it out, set ignore_columns: [{_typed(name)}]."
                    )
                self._named[name] = None

    def report(self) -> None:
        if self._named:
            notice(f"{self._source.location}: not used: {', '.join(map(repr, self._named))}")

    def _is_nothing(self, name: str, value: Any) -> bool:
        return is_empty(value) or plain_name(name) in self._ignored or ALL_OTHERS in self._ignored

    def _doubt(self, name: str, value: Any, used: Mapping[str, Any]) -> str | None:
        """What the column may be. Empty if it only describes the row, and None if it is known to be harmless."""
        key, named = snake_case(name), self._source.columns
        is_chat = "messages" in used or "completion" in used
        if TIMING.search(key) and ("audio" in used or "video" in used or is_chat) and _is_seconds(value):
            return "the start or end of a stretch"
        if (is_chat and _is_setting(key, value)) or (key in ("#1", "unnamed:_0") and str(value).isdigit()):
            return None
        if CONTAINERS.search(key) and isinstance(value, dict):
            return next((f"{doubt}, as it holds '{inner}'" for inner, doubt in _suspects_in(value)), None)
        suspect = _suspect(key)
        is_document = "text" in used and "answer" not in used
        if HARMLESS.search(key) and not (is_document and suspect == "the answer") and key != "previous_response_id":
            return None
        if DESCRIPTIVE.search(key):
            return ""
        if is_document:
            return "" if "text" in named else "the answer"
        # What `columns` names is settled.
        settled = {"the answer": "answer" in named, "part of the question": any(one in named for one in INPUTS)}
        if suspect and not settled.get(suspect) and not KINDS.search(key):
            return suspect
        if truth_in(value) is not None:
            return "a verdict on the row"
        return "" if _is_tag(value) or all(settled.values()) else "part of the question or of the answer"


class Fields:
    """An object's fields, each of which can be taken once, by any of its names in any spelling."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.left = {snake_case(str(name)): (str(name), value) for name, value in given.items() if value is not None}

    def take(self, *names: str, default: Any = None) -> Any:
        """The first that is not empty, or else the first."""
        if not (present := [name for name in names if name in self.left]):
            return default
        return self.left.pop(next((name for name in present if not is_empty(self.left[name][1])), present[0]))[1]


@lru_cache(maxsize=4096)
def _suspect(key: str) -> str:
    return next((doubt for doubt, pattern in SUSPECTS.items() if pattern.search(key)), "")


def _suspects_in(value: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, inner in value.items():
        key = snake_case(str(name))
        if is_empty(inner) or HARMLESS.search(key) or KINDS.search(key) or _is_setting(key, inner):
            continue
        if doubt := _suspect(key) or ("a call" if key.endswith(("call", "calls")) else ""):
            yield name, doubt
        elif isinstance(inner, dict):
            yield from _suspects_in(inner)


def _is_setting(key: str, value: Any) -> bool:
    return bool(str(value).lower() not in UNFINISHED if ENDINGS.search(key) else SETTINGS.search(key))


def _is_harmless_within(name: str, value: Any) -> bool:
    key = snake_case(name)
    if CONTAINERS.search(key) and isinstance(value, dict):
        return not any(_suspects_in(value))
    if _is_setting(key, value) or (key == "is_error" and not value):
        return True
    return bool(HARMLESS.search(key)) and not (TIMING.search(key) and _is_seconds(value)) and not _is_medium(value)


def _is_seconds(value: Any) -> bool:
    """And not a date."""
    return bool(re.fullmatch(r"\d{1,7}([.,:]\d+)*s?", str(value).strip()))


def _is_tag(value: Any) -> bool:
    """A number or a few words, such as a priority or an agent's name."""
    if isinstance(value, str) and not isinstance(value, Unreadable):
        return len(value.encode(errors="replace")) <= CHARACTERS_OF_A_TAG and len(value.split()) <= WORDS_OF_A_TAG
    return not isinstance(value, list | dict)


def _repeats(value: Any, used: Any) -> bool:
    """Whether the row says it already."""
    if value == used:
        return True
    if isinstance(used, list | dict):
        return any(_repeats(value, inner) for inner in (used.values() if isinstance(used, dict) else used))
    return isinstance(used, str) and isinstance(value, str) and not _is_tag(value) and value.strip() in used


def _is_medium(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_medium, value[:1]))
    if isinstance(value, dict):
        return isinstance(value.get("bytes"), bytes) or "array" in value or _is_medium(value.get("path"))
    return isinstance(value, bytes) or (
        isinstance(value, str) and len(value) < 1000 and bool(MEDIA_FILE.fullmatch(value))
    )


def _advice(name: str, doubt: str, columns: Mapping[str, str]) -> str:
    def keys(**fields: str) -> str:
        return f"columns: {{{', '.join(f'{field}: {_typed(column)}' for field, column in fields.items())}}}"

    if doubt == "the answer" and "text" in columns:
        return f"If it is, set {keys(prompt=columns['text'], answer=name)}; otherwise the rows are documents. "
    if doubt == "the answer":
        kept = f"If '{columns['answer']}' is, set {keys(answer=columns['answer'])}. " if "answer" in columns else ""
        field = "answers" if plain_name(name) == "answers" else "answer"
        return f"If it is, set {keys(**{field: name})}. {kept}"
    into_prompt = keys(**{_first_free(("context", "instruction"), columns): name})
    return {
        "an option": f"If it lists them all, set {keys(choices=name)}; columns of one option each are named A, B, C. ",
        "a verdict on the row": f"If rows with false or 0 in it are not to be learned, set {keys(weight=name)}. ",
        "the start or end of a stretch": "If it is, name the columns of `offset` and `end` under `columns`. ",
        "part of the question": f"If it is, set {into_prompt}. ",
        "part of the question or of the answer": f"Set {into_prompt} to put it before the prompt, or "
        f"{keys(reasoning=name)} to teach it before the answer. ",
    }.get(doubt, "")


def _first_free(fields: Collection[str], columns: Mapping[str, str]) -> str:
    return next((field for field in fields if field not in columns), "context")


def _typed(name: str) -> str:
    """As YAML takes it."""
    return name if re.fullmatch(r"\w[\w .-]*", name) else json.dumps(name, ensure_ascii=False)
