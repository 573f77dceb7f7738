"""One mechanism for everything that plugs in: by decorator, by `file.py:Name`, or by entry point."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from parsp_mm.console import notice
from parsp_mm.errors import ParspError, first_line, require, unknown
from parsp_mm.hashing import digest

Entry = TypeVar("Entry")


def split_file_reference(name: str) -> tuple[Path, str] | None:
    """The file and the class of a `file.py:Name`; None for a registered name."""
    path, _, attribute = name.rpartition(":")
    return (Path(path), attribute) if path.endswith(".py") else None


def anchor_reference(name: str, folder: Path) -> str:
    """Make a `file.py:Name` independent of the working directory."""
    reference = split_file_reference(name)
    return f"{(folder / reference[0].expanduser()).resolve()}:{reference[1]}" if reference else name


class Registry:
    def __init__(self, kind: str, plural: str = "") -> None:
        self.kind = kind
        self._group = f"parsp_mm.{plural or kind + 's'}"
        self.failures: dict[str, str] = {}
        self._entries: dict[str, Any] = {}
        self._discovered = False

    def register(self, *names: str) -> Callable[[Entry], Entry]:
        """Decorate a class or function. It replaces an earlier entry of that name, unless it is a built-in one."""
        require(
            bool(names) and all(isinstance(name, str) for name in names),
            f'register_{self.kind} needs a name: @register_{self.kind}("name")',
        )

        def add(entry: Any) -> Any:
            self._entries |= {name: entry for name in names if not (_is_built_in(entry) and name in self._entries)}
            return entry

        return add

    def entries(self) -> dict[str, Any]:
        self._discover()
        return dict(sorted(self._entries.items()))

    def get(self, name: str) -> Any:
        """Look up a registered name. This never runs a file."""
        entries = self.entries()
        if name in self.failures and name not in entries:
            raise ParspError(f"the plug-in for {self.kind} '{name}' failed to import: {self.failures[name]}")
        require(name in entries, unknown(self.kind, name, entries))
        return entries[name]

    def load(self, name: str) -> Any:
        """As `get`, but `file.py:Name` runs that file. For names that the user gave or has agreed to trust."""
        reference = split_file_reference(name)
        if reference is None:
            return self.get(name)
        path, attribute = reference
        defined = vars(_run_file(path))
        classes = [key for key, value in defined.items() if isinstance(value, type)]
        require(attribute in classes, f"{path}: {unknown('class', attribute, classes)}")
        return defined[attribute]

    def name_of(self, entry: type) -> str:
        """The name under which a stored run finds this class again."""
        module = sys.modules.get(entry.__module__)
        registered = next((name for name, known in self.entries().items() if known is entry), None)
        if registered is None and (file := getattr(module, "__file__", None)):
            return f"{file}:{entry.__name__}"
        return registered or entry.__name__

    def _discover(self) -> None:
        if self._discovered:
            return
        self._discovered = True
        users_own = {name: entry for name, entry in self._entries.items() if not _is_built_in(entry)}
        for point in sorted(entry_points(group=self._group), key=lambda point: point.name):
            try:
                loaded = point.load()
            except (Exception, SystemExit) as error:
                self.failures[point.name] = f"{type(error).__name__}: {first_line(error)}"
                notice(f"Skipping the {self.kind} plug-in '{point.name}' ({point.value}): {self.failures[point.name]}")
                continue
            # A module has registered its entries by being imported.
            if not isinstance(loaded, ModuleType):
                self._entries[point.name] = loaded
        self._entries |= users_own


def _is_built_in(entry: object) -> bool:
    return str(getattr(entry, "__module__", "")).startswith("parsp_mm.")


def _run_file(path: Path) -> ModuleType:
    require(path.is_file(), f"{path}: no such file")
    name = f"_parsp_file_{digest(path.resolve(), path.read_bytes())}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path.resolve())
        assert spec is not None and spec.loader is not None
        notice(f"Running {path}")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except Exception as error:
            del sys.modules[name]
            raise ParspError(f"{path} failed to import: {type(error).__name__}: {first_line(error)}") from error
    return sys.modules[name]


adapters = Registry("adapter")
methods = Registry("method")
formats = Registry("format")
metrics = Registry("metric")
sections = Registry("section")
joiners = Registry("encoder")
"""By an encoder's model type. Gives the joined model with a live projector, and what readies that for some features."""
converters = Registry("converter")
"""By a file format. Making one fails if it lacks a tool. It has `usage` for the card, and `convert`."""
objectives = Registry("objective")
"""What a kind of row adds to its training."""
studies = Registry("study", "studies")
"""From a config's name, `--set` and a folder to a report's sections and the config's notes."""

register_adapter = adapters.register
register_method = methods.register
register_format = formats.register
register_metric = metrics.register
register_section = sections.register
