"""What a reader is given, and what it returns."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any
from unicodedata import normalize

from parsp_mm.data.conversations import (
    MEDIA,
    Turn,
    answer_of,
    check_depth,
    checked_turns,
    is_trained,
    media_in,
    text_of,
    untrained,
)
from parsp_mm.data.media.boxes import Box
from parsp_mm.errors import ParspError, require, unknown

REQUESTS = ("short-answer", "box", "affordance")
FILES = ("image", "audio", "heatmap")
CONTENT = (
    *("messages", "tools", *MEDIA.values(), "text", "prompt", "answer", "rejected", "instruction", "choices", *FILES),
    *("answers", "answer_type", "box", "point", "request"),
)
_content_of = attrgetter(*CONTENT)


def composed(text: str) -> str:
    """macOS stores an accent as a character of its own, which would make two labels of one."""
    return normalize("NFC", text)


@dataclass(frozen=True, slots=True)
class Example:
    """A prompt and its answer, a conversation, or a document. Media are paths, opened only when they are needed."""

    prompt: str = ""
    answer: str = ""
    instruction: str = field(default="", kw_only=True)
    """Stands before the prompt, and is never cut."""
    choices: Sequence[str] = field(default=(), kw_only=True)
    """Listed after the instruction. Decoding stays free."""
    image: str | Path | None = field(default=None, kw_only=True)
    audio: str | Path | None = field(default=None, kw_only=True)
    answers: Sequence[str] = field(default=(), kw_only=True)
    """What several people answered."""
    answer_type: str = field(default="", kw_only=True)
    box: Box | None = field(default=None, kw_only=True)
    """Stands for the answer, as `point` and `heatmap` do."""
    point: tuple[float, float] | None = field(default=None, kw_only=True)
    heatmap: str | Path | None = field(default=None, kw_only=True)
    request: str = field(default="", kw_only=True)
    """The kind of answer that the adapter asks for, in its model's words. A task's metric sets it."""
    messages: Sequence[Turn] = field(default=(), kw_only=True, hash=False)
    """A conversation, in place of the prompt. With an `answer`, its last turn is scored against that."""
    tools: Sequence[Mapping[str, Any]] = field(default=(), kw_only=True, hash=False)
    images: Sequence[str | Path] = field(default=(), kw_only=True)
    """For a conversation's parts of that type, in order; likewise `audios` and `videos`."""
    audios: Sequence[str | Path] = field(default=(), kw_only=True)
    videos: Sequence[str | Path] = field(default=(), kw_only=True)
    text: str = field(default="", kw_only=True)
    """A document. With an `answer` it is a cloze probe, which the answer continues."""
    rejected: str = field(default="", kw_only=True)
    """A worse answer, for a trainer that learns from preferences."""
    group: str = field(default="", kw_only=True, compare=False)
    """Rows of one group, such as a speaker, stay together when a file is split."""
    origin: str = field(default="", kw_only=True, compare=False)
    """File and row, for messages."""
    record: Mapping[str, Any] | None = field(default=None, kw_only=True, compare=False, repr=False)
    """Of a row that is only to be answered: its own columns, as JSON."""

    def __post_init__(self) -> None:
        # A file can hold millions of rows, so nothing is done for a field that has its default.
        for name in ("prompt", "answer", "instruction", "text", "rejected"):
            if not isinstance(value := getattr(self, name), str):
                raise ParspError(f"an Example's {name} must be text, not {value!r}")
            if type(value) is not str or not value.isascii():
                object.__setattr__(self, name, composed(str(value)))
        if self.request and self.request not in REQUESTS:
            raise ParspError(unknown("request", self.request, REQUESTS))
        if self.box is not None or self.point is not None:
            for name, count in (("box", 4), ("point", 2)):
                if (value := getattr(self, name)) is not None:
                    object.__setattr__(self, name, _numbers(name, value, count))
        for name in ("choices", "answers"):
            if type(value := getattr(self, name)) is not tuple or value:
                require(not isinstance(value, str), f"{name} must be a list, not text")
                object.__setattr__(self, name, tuple(composed(str(one)) for one in value))
        if (self.messages, self.tools, self.images, self.audios, self.videos) != ((), (), (), (), ()):
            self._check_conversation()

    def _check_conversation(self) -> None:
        object.__setattr__(self, "messages", checked_turns(self.messages))
        for name in ("tools", *MEDIA.values()):
            require(isinstance(getattr(self, name), list | tuple), f"{name} must be a list")
            object.__setattr__(self, name, tuple(getattr(self, name)))
        for tool in self.tools:
            check_depth(tool, "a tool's parameters")
        for kind, name in MEDIA.items():
            places, files = media_in(self.messages).count(kind), len(getattr(self, name))
            require(places == files, f"the conversation has {places} places for {name}, and the row has {files}")

    @property
    def files(self) -> list[tuple[str, str | Path]]:
        """Each medium's kind and path, in the order in which the model meets them."""
        waiting = {kind: iter(getattr(self, name)) for kind, name in MEDIA.items()}
        single = [(kind, path) for kind in ("image", "audio") if (path := getattr(self, kind))]
        return single + [(kind, next(waiting[kind])) for kind in media_in(self.messages)]

    @property
    def is_document(self) -> bool:
        return bool(self.text) and not self.answer

    @property
    def is_blank(self) -> bool:
        return not (self.prompt or self.text or self.messages or self.image or self.audio)

    def part(self, start: int, end: int, *, trained_from: int) -> "Example":
        """Some turns of a conversation, after its system turn, with only the media that they use."""
        turns = [*untrained(self.messages[:trained_from]), *self.messages[trained_from:]]
        kept = [at for at in range(end) if at >= start or (at == 0 and turns[0]["role"] in ("system", "developer"))]
        files = iter(self.files)
        used = [file for at, turn in enumerate(turns) for file in islice(files, len(media_in([turn]))) if at in kept]
        media: dict[str, Any] = {name: [path for own, path in used if own == kind] for kind, name in MEDIA.items()}
        return replace(self, messages=[turns[at] for at in kept], **media)

    def questions(self) -> list["Example"]:
        """What is scored: each of the assistant's turns, given the true history."""
        trained = [at for at, turn in enumerate(self.messages) if is_trained(turn)]
        return [
            replace(
                self.part(0, at + 1, trained_from=at),
                prompt=text_of(self.messages[max(0, at - 1)]),
                answer=self.answer or answer_of(self.messages[at]),
            )
            for at in (trained[-1:] if self.answer or self.answers else trained)
        ] or [self]

    @property
    def has_place(self) -> bool:
        return bool(self.box or self.point or self.heatmap)

    def to_dict(self) -> dict[str, Any]:
        """The content, in the form of a user's own row."""
        is_plain = not (self.messages or self.text)
        row: dict[str, Any] = {"prompt": self.prompt, "answer": self.answer} if is_plain else {}
        for name, value in zip(CONTENT, _content_of(self), strict=True):
            if value and name in MEDIA.values():
                row[name] = [os.fspath(path) for path in value]
            elif value:
                row[name] = list(value) if isinstance(value, tuple) else os.fspath(value) if name in FILES else value
        return row


def _numbers(name: str, given: Any, count: int) -> tuple[float, ...]:
    try:
        values = () if isinstance(given, str) else tuple(float(value) for value in given)
    except (TypeError, ValueError):
        values = ()
    require(len(values) == count and all(map(math.isfinite, values)), f"a {name} is {count} numbers, not {given!r}")
    return values


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where one split's rows are."""

    location: str
    """A file or folder; with `dataset`, the name of a split."""
    part: str = ""
    """What followed a `#` in the location, for formats that hold several splits in one place."""
    dataset: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    """Field of `Example` -> the column that holds it."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Settings that only one format knows."""
    needs_answers: bool = True
    """False if the rows are only to be answered."""
    asks: bool = True
    """Whether a field that may change a row's meaning stops the read. Otherwise it is left out, and named."""
    ignore_columns: Sequence[str] = ()

    def check(self, *, options: Collection[str] = (), parts: Collection[str] = ()) -> None:
        """Refuse what the format does not know."""
        for name in self.options:
            require(name in options, f"{self.location}: {unknown('option', name, options)}")
        require(not self.part or self.part in parts, f"{self.location}: {unknown('part', self.part, parts)}")
