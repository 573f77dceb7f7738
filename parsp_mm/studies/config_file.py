"""Find a config, read its YAML, and apply `--set`."""

import os
import re
from collections.abc import Sequence
from copy import deepcopy
from importlib import resources
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from parsp_mm.data.task import SPLITS
from parsp_mm.data.text import decoded
from parsp_mm.errors import ParspError, first_line, require, unknown

VARIABLE = re.compile(r"\$\{(\w+)\}")
# Passed on to other libraries, so no field's type can say what their values are.
UNTYPED_KEYS = ("processor", "template_options")
MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 40


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, so that `no` and `007` stay what was typed and `3e-6` can become a number."""

    def construct_document(self, node: yaml.Node) -> Any:
        # Before anything is built: a few lines of aliases can stand for billions of values.
        waiting, count = [(node, 0)], 0
        while waiting:
            inner, depth = waiting.pop()
            require(depth <= MAX_DEPTH, f"line {inner.start_mark.line + 1}: nested more than {MAX_DEPTH} levels deep")
            if isinstance(inner, yaml.CollectionNode):
                children = inner.value if isinstance(inner, yaml.SequenceNode) else chain.from_iterable(inner.value)
                waiting += [(child, depth + 1) for child in children]
            count += 1
            require(count + len(waiting) <= MAX_VALUES, f"with its aliases, it has more than {MAX_VALUES:,} values")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                require(key.value not in seen, f"line {key.start_mark.line + 1}: the key '{key.value}' appears twice")
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> list[Any]:
        items = super().construct_sequence(node, deep)
        return [child.value if item is None else item for item, child in zip(items, node.value, strict=True)]


_TextLoader.yaml_implicit_resolvers = {
    start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def packaged_configs() -> dict[str, Path]:
    folder = Path(str(resources.files("parsp_mm.configs")))
    return {path.stem: path for path in folder.glob("*.yaml")}


def find_config(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    packaged = packaged_configs()
    require(name in packaged, f"{name}: no such file; {unknown('packaged config', name, packaged)}")
    return packaged[name]


def read_config(path: Path, assignments: Sequence[str] = ()) -> dict[str, Any]:
    return with_assignments(_read_extending(path.resolve(), ()), assignments)


def with_assignments(raw: dict[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    pairs = [parse_assignment(assignment) for assignment in assignments]
    # A new method drops the old one's keys, but not those given beside it.
    for key, value in sorted(pairs, key=lambda pair: pair[0] not in ("method", "method.name")):
        raw = assign(raw, key, value)
    for key in UNTYPED_KEYS:
        if isinstance(raw.get(key), dict):
            raw[key] = {name: _guess_type(value) for name, value in raw[key].items()}
    return raw


def _read_extending(path: Path, waiting: tuple[Path, ...]) -> dict[str, Any]:
    require(path not in waiting, f"extends: {path.name} extends itself")
    require(path.stat().st_size <= MAX_BYTES, f"{path.name} is over {MAX_BYTES // 2**20} MiB; is it a data file?")
    text = decoded(path.read_bytes(), path.name, None)
    # YAML takes a no-break space, as web pages paste it, for part of a value.
    text = re.sub(r"(?m)^[ \xa0]*(?:-\xa0)?|:\xa0", lambda found: found[0].replace("\xa0", " "), text)
    raw: dict[str, Any] = _expand(_parse(text))
    require(isinstance(raw, dict), "expected keys such as `model` and `tasks`")
    if isinstance(raw.get("method"), str):
        raw["method"] = {"name": raw["method"]}
    if (name := raw.pop("extends", None)) is None:
        return raw
    beside = path.parent / str(name)
    base_path = (beside if beside.is_file() else find_config(str(name))).resolve()
    is_packaged = base_path in {one.resolve() for one in packaged_configs().values()}
    require(
        base_path.parent == path.parent or is_packaged,
        f"extends: {name} must be a packaged config or a file in the same folder, since paths are relative to this one",
    )
    base = _read_extending(base_path, (*waiting, path))
    if base_path.parent != path.parent:
        for task in base.get("tasks", ()):
            task |= {split: str(base_path.parent / task[split]) for split in SPLITS if isinstance(task.get(split), str)}
    if isinstance(raw.get("method"), dict) and "name" in raw["method"]:
        base = assign(base, "method.name", raw["method"]["name"])
    both = [key for key in raw if isinstance(raw[key], dict) and isinstance(base.get(key), dict)]
    return base | raw | {key: base[key] | raw[key] for key in both}


def parse_assignment(assignment: str) -> tuple[str, Any]:
    key, equals, value = assignment.partition("=")
    require(bool(key and equals), f"--set takes key=value, not '{assignment}'")
    is_yaml = value.startswith(("[", "{", '"', "'")) or value == "null"
    return key.strip(), _expand(_parse(value) if is_yaml else value)


def assign(raw: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy with one dotted key set. List entries go by index or by name."""
    raw = deepcopy(raw)
    if key == "method.name" or (key == "method" and isinstance(value, str)):
        current = raw.get("method") or {}
        is_same = isinstance(current, dict) and current.get("name", "parsp") == value
        key, value = "method", current if is_same else {"name": value}
    place: Any = raw
    *parents, last = key.split(".")
    for part in parents:
        slot = _slot(place, part, key)
        if isinstance(place, dict) and place.get(slot) is None:
            place[slot] = {}
        place = place[slot]
    place[_slot(place, last, key)] = value
    return raw


def _slot(place: Any, part: str, key: str) -> Any:
    if isinstance(place, dict):
        return part
    require(isinstance(place, list), f"cannot set {key}: there are no keys under what comes before '{part}'")
    slots = {str(index): index for index in range(len(place))}
    slots |= {str(item.get("name")): index for index, item in enumerate(place) if isinstance(item, dict)}
    require(part in slots, f"cannot set {key}: {unknown('entry', part, slots)}")
    return slots[part]


def _parse(text: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        advice = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise ParspError(f"{line}not valid YAML: {error.problem}{advice}") from None
    except RecursionError:
        raise ParspError(f"nested more than {MAX_DEPTH} levels deep") from None
    except yaml.YAMLError as error:
        raise ParspError(f"not valid YAML: {first_line(error)}") from None


def _guess_type(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _guess_type(inner) for key, inner in value.items()}
    is_scalar = isinstance(value, str) and re.fullmatch(r"true|false|-?\d+(\.\d+)?", value, re.IGNORECASE)
    return yaml.safe_load(value) if is_scalar else value


def _expand(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _expand(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_expand(inner) for inner in value]
    return VARIABLE.sub(_variable, value) if isinstance(value, str) else value


def _variable(match: re.Match[str]) -> str:
    require(match[1] in os.environ, f"{match[0]} is used, but the environment variable {match[1]} is not set")
    return os.environ[match[1]]
