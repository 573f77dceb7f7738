"""The model card of an export. It holds no row of any task."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from parsp_mm.report.summary import metric_of
from parsp_mm.report.tables import to_markdown
from parsp_mm.section import Cell, Table
from parsp_mm.store.record import Record


def model_card(record: Record, library: str, exported: Mapping[str, float | None], facts: Sequence[str]) -> str:
    setup = record.setup
    is_local = Path(setup.model).is_absolute() or not setup.model
    base = Path(setup.model).name if is_local else setup.model
    front = [f"library_name: {library}", *([] if is_local else [f"base_model: {json.dumps(base)}"]), "tags: [parsp-mm]"]
    rows: list[list[Cell]] = [
        [
            entry.name,
            metric_of(entry),
            *(record.scores[stage].get(entry.name) for stage in (entry.stage, -1)),
            *([exported.get(entry.name)] if exported else []),
        ]
        for entry in record.entries
        if entry in record.tasks or "test" in entry.digests
    ]
    columns = ["task or anchor", "metric", "at first", "in the run", *(["in this export"] if exported else [])]
    drift = record.tasks[-1].drift if record.tasks else None
    lines = [
        f"The base model is `{base or 'not named'}`"
        + (f", at revision `{setup.revision}`." if setup.revision else "."),
        f"parsp-mm taught it {len(record.tasks)} tasks in a row, by the method `{Path(setup.method['name']).name}`.",
        *([] if drift is None else [f"Its general answers have drifted from the base by {drift:.3f} nats a token."]),
        *facts,
    ]
    table = to_markdown(Table("scores", columns, rows))
    return "\n".join(["---", *front, "---", "", "# Model card", "", *(f"- {line}" for line in lines), "", table])
