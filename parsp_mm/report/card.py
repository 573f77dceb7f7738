"""The model card of an export. It holds no row of any task."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parsp_mm.console import CONTROLS
from parsp_mm.report.summary import metric_of
from parsp_mm.report.tables import to_markdown
from parsp_mm.section import Cell, Table
from parsp_mm.store.record import Record

SETTINGS_ARE_INSIDE = (
    "The chat template holds the run's system text, template options and date, so a request needs none."
)
REQUESTS = "Send each task what it was taught with. Words in capitals stand for your own."


@dataclass(kw_only=True)
class Card:
    library: str
    facts: list[str] = field(default_factory=list)
    scores: Mapping[str, float | None] = field(default_factory=dict)
    """Where they need not be the run's."""
    usage: Sequence[tuple[str, str]] = ()
    """Blocks of code, each with its language."""
    requests: Mapping[str, Any] = field(default_factory=dict)
    """By task."""

    def text(self, record: Record) -> str:
        setup = record.setup
        is_local = Path(setup.model).is_absolute() or not setup.model
        base = Path(setup.model).name if is_local else setup.model
        front = [f"library_name: {self.library}", *([] if is_local else [f"base_model: {json.dumps(base)}"])]
        drift = record.tasks[-1].shown_drift if record.tasks else None
        method = Path(setup.method["name"]).name
        lines = [
            f"The base model is {_code(base or 'not named')}"
            + (f", at revision {_code(setup.revision)}." if setup.revision else "."),
            f"parsp-mm taught it {len(record.tasks)} tasks, by the method {_code(method)}.",
            *([f"Its general answers have drifted from the base by {drift} nats a token."] if drift else []),
            *self.facts,
        ]
        parts = [
            "\n".join(["---", *front, "tags: [parsp-mm]", "---"]),
            "# Model card",
            "\n".join(f"- {line}" for line in lines),
            self._scores(record).rstrip(),
            *(["## Use", *(_block(*one) for one in self.usage), SETTINGS_ARE_INSIDE] if self.usage else []),
            *self._requests(),
        ]
        # In the one spelling that JSON and Python both read.
        return CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", "\n\n".join(parts) + "\n")

    def _scores(self, record: Record) -> str:
        rows: list[list[Cell]] = [
            [
                entry.name,
                Path(metric_of(entry)).name,
                record.first_score(entry),
                record.scores[-1].get(entry.name),
                *([self.scores.get(entry.name)] if self.scores else []),
            ]
            for entry in record.entries
            if entry in record.tasks or "test" in entry.digests
        ]
        columns = ["task or anchor", "metric", "at first", "in the run", *(["in this export"] if self.scores else [])]
        return to_markdown(Table("scores", columns, rows))

    def _requests(self) -> list[str]:
        tasks: dict[str, list[str]] = {}
        for name, request in self.requests.items():
            tasks.setdefault(_laid_out(request), []).append(_code(name))
        each = [part for text, names in tasks.items() for part in (f"For {', '.join(names)}:", _block("json", text))]
        return ["## Requests", REQUESTS, *each] if each else []


def _laid_out(request: Mapping[str, Sequence[Any]]) -> str:
    """A line for each turn and each tool."""
    lists = {key: ",\n  ".join(json.dumps(one, ensure_ascii=False) for one in some) for key, some in request.items()}
    return "{" + ", ".join(f'"{key}": [\n  {lines}\n]' for key, lines in lists.items()) + "}"


def _code(text: str) -> str:
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"`{text}`" if len(fence) == 1 else f"{fence} {text} {fence}"


def _block(language: str, code: str) -> str:
    return f"```{language}\n{code.rstrip()}\n```"
