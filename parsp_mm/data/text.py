"""Bytes to text."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from parsp_mm.console import notice
from parsp_mm.errors import ParspError

task_encoding: ContextVar[str | None] = ContextVar("task_encoding", default=None)
"""It holds for every file that a reader opens for the task."""


@contextmanager
def encoded_as(encoding: str | None) -> Iterator[None]:
    token = task_encoding.set(encoding)
    try:
        yield
    finally:
        task_encoding.reset(token)


def decoded(content: bytes, name: object, encoding: str | None) -> str:
    import chardet

    taken = encoding or chardet.detect(content, max_bytes=len(content) or 1)["encoding"] or "utf-8"
    if not encoding and not taken.lower().startswith(("ascii", "utf")) and _is_mostly_utf8(content):
        taken = "utf-8"
    try:
        text = content.decode(taken)
    except LookupError:
        raise ParspError(f"{name}: unknown encoding '{taken}'") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        advice = f"mend the byte 0x{content[error.start]:02X}, or set the task's `encoding`"
        raise ParspError(f"{name}, line {line}: not valid {taken}; {advice}") from None
    if not encoding and codecs.lookup(taken).name not in ("ascii", "utf-8", "utf-8-sig"):
        notice(f"{name} is not UTF-8, and is read as {taken}. If that is wrong, set the task's `encoding`.")
    return text.removeprefix("\ufeff")


def _is_mostly_utf8(content: bytes) -> bool:
    """One stray byte must not make another encoding of a whole file."""
    text = content.decode("utf-8", "replace")
    return len(text) - len(text.encode("ascii", "ignore")) >= 2 * text.count("\ufffd")
