"""Each task's strongest neurons, with the rows that excite them."""

import base64
import io
from contextlib import suppress
from typing import Any

from parsp_mm import ParspError, Section
from parsp_mm.data.conversations import text_of
from parsp_mm.section import Card

from .probe_result import ProbeResult

NEURONS_PER_TASK, ROWS_PER_NEURON, MOST_CARDS = 3, 3, 24
# With these, a page stays under 10 MB.
SIDE, RATE, SECONDS, MOST_FILES = 112, 16_000, 5, 1
LONGEST_CAPTION = 160


def gallery(result: ProbeResult) -> Section | None:
    units, cards = result.units, []
    for task in result.summary["tasks"]:
        for _, layer, neuron, _ in units[units["task"] == task].head(NEURONS_PER_TASK).itertuples(index=False):
            rows = result.top_rows(layer, neuron, ROWS_PER_NEURON).fillna("").to_dict("records")
            text = f"For {task}. It promotes {', '.join(map(repr, result.promoted(layer, neuron)))}."
            cards.append(Card(f"Layer {layer}, neuron {neuron}", text, list(map(_item, rows))))
    text = "Each task's top neurons, and the rows of any task on which they fire most strongly."
    return Section("Neurons", text, cards=cards[:MOST_CARDS]) if cards else None


def _item(row: Any) -> tuple[str, list[str]]:
    said = row.get("prompt") or row.get("text") or " ".join(map(text_of, row.get("messages") or ()))
    texts = " → ".join(text[:LONGEST_CAPTION] for text in (said, row.get("answer")) if text)
    caption = f"{row['activation']:+.3g} in {row['task']}: {texts}"
    return caption, [uri for kind, path in row["files"][:MOST_FILES] if (uri := _inline(kind, path))]


def _inline(kind: str, path: str) -> str | None:
    import soundfile

    from parsp_mm.data.media.images import load_image
    from parsp_mm.data.media.sounds import load_sound

    content = io.BytesIO()
    with suppress(ParspError):
        if kind == "image":
            (picture := load_image(path).copy()).thumbnail((SIDE, SIDE))
            picture.save(content, "JPEG")
        elif kind == "audio":
            soundfile.write(content, load_sound(path, RATE)[: RATE * SECONDS].clip(-1, 1), RATE, format="MP3")
    form = "image/jpeg" if kind == "image" else "audio/mpeg"
    return f"data:{form};base64,{base64.b64encode(content.getvalue()).decode()}" if content.getvalue() else None
