"""Give each of a row's files its place in the conversation, and make it a file on disk."""

import base64
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from parsp_mm import ParspError
from parsp_mm.data.conversations import MEDIA, Turn
from parsp_mm.errors import require

from .cells import cells_in, seconds_in
from .layouts import expecting, media_path
from .parts import Part

MARKER = re.compile(rf"<({'|'.join(MEDIA)})>\n?")
STRETCH = ("offset", "duration", "end")


def placed(turns: list[Turn], row: dict[str, Any], folder: Path) -> tuple[list[Turn], list[tuple[str, Path]]]:
    """A file goes where a part or a typed marker asks for it, or else to the start of the user's first turn."""
    waiting = {kind: cells_in(row[kind]) if kind in row else [] for kind in MEDIA}

    def filled(part: Part) -> Part:
        if "file" in part:
            return part
        require(bool(waiting[part["type"]]), f"the conversation has more places for {MEDIA[part['type']]} than files")
        return part | {"file": waiting[part["type"]].pop(0)}

    def divided(part: Part) -> list[Part]:
        if part["type"] != "text":
            return [filled(part)]
        found, start, text = [], 0, part["text"]
        for mark in (mark for mark in MARKER.finditer(text) if waiting[mark[1]]):
            found += [part | {"text": text[start : mark.start()]}, filled({"type": mark[1]})]
            start = mark.end()
        return [one for one in (*found, part | {"text": text[start:]}) if one.get("text") != ""]

    turns = [turn | {"content": [one for part in turn["content"] for one in divided(part)]} for turn in turns]
    kinds = {part["type"] for turn in turns for part in turn["content"]}
    for kind in [kind for kind in reversed(MEDIA) if waiting[kind]]:
        first = next((turn for turn in turns if turn["role"] == "user"), None)
        if first is None or kind in kinds:
            raise ParspError(f"the row has more {MEDIA[kind]} than the conversation has places for")
        first["content"][:0] = [{"type": kind, "file": file} for file in waiting[kind]]
    media = [part for turn in turns for part in turn["content"] if part["type"] != "text"]
    # A duration alone is how long the whole clip is.
    if "offset" in row or "end" in row:
        timed = [part for part in media if part["type"] != "image"]
        require(len(timed) == 1, f"a row's offset or end needs one clip or video, and this one has {len(timed)}")
        timed[0] |= {name: row[name] for name in STRETCH if name in row}
    return turns, [(part["type"], _stretch(part, _file(part, folder))) for part in media]


def file_in(field: str, cell: Any, folder: Path) -> Path:
    if isinstance(cell, str):
        require(not cell.startswith(("http:", "https:", "gs:")), f"the {field} is a web address; download it first")
        if cell.startswith(("data:", "file://")):
            cell = _from_base64(cell.partition(",")[2]) if cell.startswith("data:") else unquote(cell[7:])
    path = media_path(f"the {field}", cell, folder)
    require(len(path.name) < 256 and path.is_file(), f"the {field} {str(path)[:300]} does not exist")
    return path


def _file(part: Part, folder: Path) -> Path:
    kind, cell = part["type"], part["file"]
    if kind == "audio" and isinstance(cell, dict) and cell.get("array") is not None:
        import numpy as np

        from parsp_mm.data.media.sounds import sound_file

        with expecting("the audio's array", "one channel of numbers from -1 to 1, and a `sampling_rate`"):
            samples, rate = np.array(cell["array"], dtype=np.float32), int(cell["sampling_rate"])
            if samples.ndim != 1 or not np.abs(samples).max() < 2 or rate < 1:
                raise ValueError(f"its shape is {samples.shape}, and it reaches {np.abs(samples).max():g}")
        return sound_file(samples, rate)
    if kind == "video" and isinstance(cell, list):
        from parsp_mm.data.media.videos import FRAMES_PER_SECOND, frames_file

        rate_of_frames = seconds_in("fps", part.get("fps", FRAMES_PER_SECOND))
        return frames_file([file_in("frame", one, folder) for one in cell], rate_of_frames)
    return file_in(kind, cell, folder)


def _stretch(part: Part, path: Path) -> Path:
    if "offset" not in part and "end" not in part:
        return path
    require(part["type"] != "image", "a picture has no stretch")
    from parsp_mm.data.media import sounds, videos

    times = {name: seconds_in(name, part[name]) for name in STRETCH if name in part}
    start = times.get("offset", 0.0)
    seconds = times["end"] - start if "end" in times else times.get("duration")
    return (sounds.stretch_file if part["type"] == "audio" else videos.stretch_file)(path, start, seconds)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise ParspError("a file's data is not valid base64") from None
