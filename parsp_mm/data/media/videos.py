"""A video as a few evenly spaced frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parsp_mm.data.media.cache import FileState, file_state
from parsp_mm.errors import ParspError, first_line, require

FRAMES_PER_SECOND = 2
MOST_FRAMES = 32
MAX_SECONDS = 600
# Others, such as playlists, would make FFmpeg open what the file names.
CONTAINERS = "mov,mp4,m4a,matroska,webm,avi,gif,ogg,mpegts"


@contextmanager
def opened(path: str | Path) -> Iterator[Any]:
    import av

    try:
        with Path(path).open("rb") as stream, av.open(stream, "r", options={"format_whitelist": CONTAINERS}) as file:
            require(
                (file.duration or 0) <= MAX_SECONDS * av.time_base, f"{path} is longer than {MAX_SECONDS} s; split it"
            )
            yield file
    except (av.FFmpegError, OSError) as error:
        raise ParspError(f"{path} is damaged, or not in a format that we read: {first_line(error)}") from error


def frame_count(path: str | Path) -> int:
    """Decodes the whole video once, so that a damaged one is found early."""
    return _frame_count(file_state(path))


@lru_cache(maxsize=2**17)
def _frame_count(state: FileState) -> int:
    with opened(state[0]) as file:
        count = sum(1 for _ in file.decode(video=0)) if file.streams.video else 0
    require(count > 0, f"{state[0]} has no frames")
    return count


def load_video(path: str | Path) -> tuple[NDArray[np.uint8], dict[str, Any]]:
    """[frames, height, width, 3], upright, and what a processor needs to know of their times."""
    total = frame_count(path)
    with opened(path) as file:
        rate = float(file.streams.video[0].guessed_rate or FRAMES_PER_SECOND)
        # An even number, since some towers take frames in pairs.
        count = min(MOST_FRAMES, 2 * max(1, round(total / rate * FRAMES_PER_SECOND / 2)))
        wanted = np.linspace(0, total - 1, count).round().astype(int).tolist()
        found = {
            at: np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
            for at, frame in enumerate(file.decode(video=0))
            if at in wanted
        }
    about = {"total_num_frames": total, "fps": rate, "duration": total / rate, "frames_indices": wanted}
    return np.stack([found[at] for at in wanted]), about
