"""Values as chat templates write them. One call may mix JSON with Python, so neither's own parser reads it."""

import json
import re
from contextlib import suppress
from typing import Any

CONSTANTS = {"True": True, "False": False, "None": None}
CLOSERS = {"{": "}", "(": ")", "[": "]"}
SPACE, KEY, BARE = re.compile(r"\s*"), re.compile(r"([^:=,{}()\[\]]+)(?=[:=])"), re.compile(r"[\w.+\-]+")
ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|.)|\"", re.DOTALL)


class Literals:
    def __init__(self, quote: str = "", *, escapes: bool = True) -> None:
        """`quote`: a token that stands around text. Without `escapes`, an argument's own text is written as it is."""
        self._quote, self._escapes = quote, escapes

    def read(self, text: str, at: int, *, is_call: bool = False, is_raw: bool = False) -> tuple[Any, int]:
        """The value that begins there, and where it ends. Raises `ValueError` or `IndexError` if there is none."""
        at = _next(text, at)
        if self._quote and text.startswith(self._quote, at):
            end = text.index(self._quote, at + len(self._quote))
            return text[at + len(self._quote) : end], end + len(self._quote)
        if text[at] in "\"'":
            return _quoted(text, at, is_raw=is_raw)
        if text[at] in CLOSERS:
            return self._several(text, at, is_raw=is_call and not self._escapes)
        word = _matched(BARE, text, at)
        return CONSTANTS[word[0]] if word[0] in CONSTANTS else json.loads(word[0]), word.end()

    def or_text(self, text: str) -> Any:
        with suppress(ValueError, IndexError):
            value, end = self.read(text, 0)
            if not text[end:].strip():
                return value
        return text

    def _several(self, text: str, at: int, *, is_raw: bool) -> tuple[Any, int]:
        closer, keys, values = CLOSERS[text[at]], [], []
        at = _next(text, at + 1)
        while text[at] != closer:
            if closer != "]":
                key, at = self._key(text, at)
                keys.append(key)
            value, at = self.read(text, at, is_raw=is_raw)
            values.append(value)
            at = _next(text, at)
            if text[at] != closer:
                at = _next(text, _matched(re.compile(","), text, at).end())
        return values if closer == "]" else dict(zip(keys, values, strict=True)), at + 1

    def _key(self, text: str, at: int) -> tuple[str, int]:
        if text.startswith(('"', "'", self._quote or '"'), at):
            key, at = self.read(text, at)
        else:
            found = _matched(KEY, text, at)
            key, at = found[1].strip(), found.end()
        return key, _matched(re.compile(r"\s*[:=]"), text, at).end()


def _quoted(text: str, at: int, *, is_raw: bool) -> tuple[str, int]:
    quote = text[at]
    if is_raw:
        found = _matched(re.compile(rf"{quote}(.*?){quote}(?=,\s*[\w\-]+=|\)[\],])", re.DOTALL), text, at)
        return found[1], found.end()
    found = _matched(re.compile(rf"{quote}((?:\\.|[^\\{quote}])*+){quote}", re.DOTALL), text, at)
    return json.loads(f'"{ESCAPE.sub(_as_in_json, found[1])}"', strict=False), found.end()


def _as_in_json(escape: re.Match[str]) -> str:
    return {"\\'": "'", '"': '\\"'}.get(escape[0], escape[0].replace("\\x", "\\u00"))


def _next(text: str, at: int) -> int:
    return _matched(SPACE, text, at).end()


def _matched(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if found := pattern.match(text, at):
        return found
    raise ValueError(f"no value at {at}")
