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
    try:
        text = content.decode(taken)
    except LookupError:
        raise ParspError(f"{name}: unknown encoding '{taken}'") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ParspError(f"{name}, line {line}: not valid {taken}; set the task's `encoding`") from None
    if not encoding and codecs.lookup(taken).name not in ("ascii", "utf-8", "utf-8-sig"):
        notice(f"{name} is not UTF-8, and is read as {taken}. If that is wrong, set the task's `encoding`.")
    return text.removeprefix("\ufeff")
