"""Notices and progress. Both go to standard error, which leaves standard output to results."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from parsp_mm import ranks

T = TypeVar("T")

SECONDS_BETWEEN_LOG_LINES = 30
LONGEST_QUOTE = 80
# A terminal obeys these, and XML forbids most of them.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")

# Task names and file names are users' text, never markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """With control characters spelt out, other than tabs and line ends."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def quoted(text: str | None) -> str:
    """On one line, and short."""
    words = " ".join((text or "").split())
    return f'"{words[:LONGEST_QUOTE]}{"…" * (len(words) > LONGEST_QUOTE)}"'


def notice(message: str) -> None:
    if ranks.index() == 0:
        console.print(printable(message))


@contextmanager
def without_library_bars() -> Iterator[None]:
    """In a log, transformers' bar is a line of noise."""
    import transformers

    hide = (ranks.index() > 0 or not console.is_terminal) and transformers.logging.is_progress_bar_enabled()
    if hide:
        transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if hide:
            transformers.logging.enable_progress_bar()


def progress(items: Sequence[T], label: str) -> Iterator[T]:
    """Iterate with a bar on a terminal, and with an occasional line in a log."""
    if console.is_terminal and ranks.index() == 0:
        columns = TextColumn("  {task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        with Progress(*columns, TimeRemainingColumn(), console=console, transient=True, redirect_stdout=False) as bar:
            yield from bar.track(items, description=printable(label))
        return
    started = last_line = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        now = time.monotonic()
        if now - last_line >= SECONDS_BETWEEN_LOG_LINES and done < len(items):
            left = timedelta(seconds=round((now - started) / done * (len(items) - done)))
            notice(f"  {label}: {done}/{len(items)}, {left} left")
            last_line = now
