"""Write the manual's reference pages from the code: `python docs/reference/generate.py`."""

import ast
import inspect
import json
import textwrap
from collections.abc import Iterable
from dataclasses import MISSING, Field, fields
from itertools import pairwise
from pathlib import Path
from typing import Any

import typer

import parsp_mm
from parsp_mm import Method, Task, registry
from parsp_mm.cli.commands import app
from parsp_mm.eval.probe import Probe
from parsp_mm.eval.probe_result import ProbeResult
from parsp_mm.studies.config import Config, Join
from parsp_mm.studies.grid import Grid
from parsp_mm.training.loop import Training

NOTE = "<!-- Written by generate.py from the code. Change the code, and run it again. -->\n"
PARTS = {
    "Top level": Config,
    "Tasks and anchors": Task,
    "training": Training,
    "grid": Grid,
    "join": Join,
    "probe": Probe,
}
# Only what the manual describes is public, and these classes have more members than that.
ELSEWHERE = {
    **{name: "[its fields](../backbones.md#fields)" for name in parsp_mm.__all__ if name.endswith("Adapter")},
    **dict.fromkeys(["Method", "Lesson"], "[a new method](../python.md#a-new-method)"),
    "Task": "[the keys of a task](config.md#tasks-and-anchors)",
}
ONLY_FIELDS = ("Example", "Convention", "Source", "Section", "Table")


def table(heading: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in [heading, ["---"] * len(heading), *lines]) if lines else ""


def definition(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def meanings(kind: type) -> dict[str, str]:
    """The text under each field, in the class or in its bases."""
    return {
        ast.unparse(field.target): text.value.value
        for base in reversed(kind.__mro__)
        if base.__module__.startswith("parsp_mm")
        for field, text in pairwise(definition(base).body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr) and isinstance(text.value, ast.Constant)
    }


def default(field: Field[Any]) -> str:
    value = field.default if field.default_factory is MISSING else field.default_factory()
    if value is MISSING:
        return "required"
    return "" if value in (None, "", (), [], {}) else "`" + json.dumps(value).replace('"', "") + "`"


def keys(kind: type, beyond: type | None = None) -> str:
    known = {(one.name, default(one)) for one in fields(beyond)} if beyond else set()
    own = [one for one in fields(kind) if one.init and one.repr and (one.name, default(one)) not in known]
    return table(
        ["Key", "Default", "Meaning"], ([f"`{one.name}`", default(one), meanings(kind)[one.name]] for one in own)
    )


def about(thing: Any) -> str:
    return " ".join((ast.get_docstring(definition(thing)) or "").split())


def config_page() -> list[str]:
    page = [
        "# Config keys\n",
        "[Configs](../config.md) explains how one is written. An empty default means none.\n",
    ]
    page += [f"## {title}\n\n{keys(kind)}" for title, kind in PARTS.items()]
    page += [
        "## method\n",
        f"`name` is one of the following, or `my_file.py:MyMethod`. All take these keys.\n\n{keys(Method)}",
    ]
    names = {kind: name for name, kind in registry.methods.entries().items() if kind.__module__.startswith("parsp_mm")}
    for kind, name in sorted(names.items(), key=lambda entry: not entry[1].startswith("parsp")):
        base = next((one for one in kind.__mro__[1:] if one in names), Method)
        inherited = f" It also takes the keys of `{names[base]}`." if base in names else ""
        rate = f" Its rate on a small model is {kind.reference_lr:g}."
        page.append(f"### {name}\n\n{(about(kind) + inherited + rate).strip()}\n\n{keys(kind, base)}")
    metrics = {
        name: kind for name, kind in registry.metrics.entries().items() if kind.__module__.startswith("parsp_mm")
    }
    page += [
        "## Metrics\n",
        table(["`metric`", "Score"], ([f"`{name}`", about(kind)] for name, kind in metrics.items())),
    ]
    return page


def commands_page() -> list[str]:
    page = ["# Commands", "Results go to standard output and progress to standard error. A mistake has exit status 2."]
    group: Any = typer.main.get_command(app)
    for name, command in sorted(group.commands.items()):
        places = [one for one in command.params if one.param_type_name == "argument"]
        rows = [[one.metavar or one.name.upper(), one.help] for one in places]
        usage = " ".join(["parsp", name, *(place for place, _ in rows)])
        rows += [[one.opts[0], "Required. " * one.required + one.help] for one in command.params if one not in places]
        listed = table(["Argument", "Meaning"], ([f"`{argument}`", text] for argument, text in rows))
        page += [f"## {name}", f"`{usage}`", command.help, listed]
    return page


def signature(node: ast.FunctionDef) -> str:
    if any(ast.unparse(one).endswith("property") for one in node.decorator_list):
        return node.name
    for argument in (one for one in ast.walk(node.args) if isinstance(one, ast.arg)):
        argument.annotation = None
    node.args.args = [one for one in node.args.args if one.arg not in ("self", "cls")]
    return f"{node.name}({ast.unparse(node.args)})"


def members(name: str, kind: type) -> list[list[str]]:
    rows, texts = [], meanings(kind)
    for node in definition(kind).body:
        if isinstance(node, ast.AnnAssign):
            rows.append([field := ast.unparse(node.target), texts.get(field, "")])
        elif isinstance(node, ast.FunctionDef) and name not in ONLY_FIELDS:
            rows.append([signature(node).replace("__init__", name), ast.get_docstring(node) or ""])
    return [[f"`{member}`", text] for member, text in rows if member[0] != "_"]


def python_page() -> list[str]:
    page = ["# Python API", "These names come from `parsp_mm`, and `ProbeResult` from `parsp_mm.eval.probe_result`."]
    things = {name: getattr(parsp_mm, name) for name in parsp_mm.__all__} | {"ProbeResult": ProbeResult}
    for name, thing in things.items():
        page += [f"## {name}", about(thing)]
        if name in ELSEWHERE:
            page.append(f"See {ELSEWHERE[name]}.")
        elif inspect.isclass(thing):
            page.append(table(["Member", "Meaning"], members(name, thing)))
        else:
            page.append(f"`{signature(definition(thing)).replace('register(', name + '(')}`")
    return page


def pages() -> dict[str, str]:
    parts = {"commands.md": commands_page(), "config.md": config_page(), "python.md": python_page()}
    return {name: "\n".join([NOTE, *(part.rstrip() + "\n" for part in page if part)]) for name, page in parts.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, "utf-8")
