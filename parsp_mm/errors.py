"""The one error that users are meant to see, and helpers that word it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec
from inspect import signature
from typing import Any, TypeVar

T = TypeVar("T")


class ParspError(Exception):
    """Something the user can put right. The command line prints it alone and exits with status 2."""


class ModelError(ParspError):
    """A model cannot be served, or its adapter does not fit it. For `parsp check` this is a result: exit status 1."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Word an unknown name, with the nearest known one or else all of them."""
    names = sorted(known)
    if close := get_close_matches(str(name).lower(), names, n=1):
        return f"unknown {kind} '{name}'. Did you mean '{close[0]}'?"
    return f"unknown {kind} '{name}'. Known: {', '.join(names) or 'none'}."


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ParspError(message)


def require_installed(package: str, user: str) -> None:
    require(
        find_spec(package) is not None, f"{user} needs {package}, which is not installed; run `pip install {package}`"
    )


@contextmanager
def naming(where: object) -> Iterator[None]:
    """Say where an error inside the block arose."""
    try:
        yield
    except ParspError as error:
        if not where:
            raise
        raise ParspError(f"{where}: {error}") from None


def require_positive(settings: object, *names: str) -> None:
    """Check numeric settings; one that is unset passes."""
    for name in names:
        value = getattr(settings, name)
        require(value is None or 0 < value < float("inf"), f"{name} must be above 0, not {value}")


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def from_settings(kind: type[T], given: Mapping[str, Any], noun: str) -> T:
    """Build a settings class, answering a wrong key with a suggestion."""
    known = signature(kind).parameters
    for key in given:
        require(key in known, unknown(f"{noun} key", key, known))
    return kind(**given)
