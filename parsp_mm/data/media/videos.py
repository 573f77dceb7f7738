"""A video as a few evenly spaced frames."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parsp_mm.data.media.cache import FileState, as_file, file_state
from parsp_mm.errors import ParspError, first_line, require

FRAMES_PER_SECOND = 2
MOST_FRAMES = 32
MAX_SECONDS = 600
# Others, such as playlists, would make FFmpeg open what the file names.
CONTAINERS = "mov,mp4,m4a,matroska,webm,avi,gif,ogg,mpegts"


@contextmanager
def opened(path: str | Path, longest: float = MAX_SECONDS) -> Iterator[Any]:
    import av

    try:
        with Path(path).open("rb") as stream, av.open(stream, "r", options={"format_whitelist": CONTAINERS}) as file:
            require((file.duration or 0) <= longest * av.time_base, f"{path} is longer than {longest} s; split it")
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
        wanted = _spaced(total, total / rate)
        found = {at: _upright(frame) for at, frame in enumerate(file.decode(video=0)) if at in wanted}
    about = {"total_num_frames": total, "fps": rate, "duration": total / rate, "frames_indices": wanted}
    return np.stack([found[at] for at in wanted]), about


def stretch_file(path: str | Path, start: float, seconds: float | None) -> Path:
    """The frames that a model would see of part of a video, which as a whole may be longer than one may be."""
    import av

    with opened(path, math.inf) as file:
        require(bool(file.streams.video), f"{path} has no frames")
        length, begin = (file.duration or 0) / av.time_base, (file.start_time or 0) / av.time_base + start
        seconds = length - start if seconds is None else seconds
        is_inside = start < length and seconds > 0 and start + seconds <= length + 1 / FRAMES_PER_SECOND
        require(is_inside, f"{path} lasts {length:g} s, so it has no stretch of {seconds:g} s from {start:g} s")
        require(seconds <= MAX_SECONDS, f"the stretch of {path} is longer than {MAX_SECONDS} s; split it")
        rate = float(file.streams.video[0].guessed_rate or FRAMES_PER_SECOND)
        total = max(1, round(min(seconds, length - start) * rate))
        times, frames = [begin + at / rate for at in _spaced(total, seconds)], list[NDArray[np.uint8]]()
        file.seek(int(begin * av.time_base))
        for frame in file.decode(video=0):
            require(frame.time is not None, f"{path} does not say when its frames are shown")
            while len(frames) < len(times) and frame.time >= times[len(frames)] - 0.5 / rate:
                frames.append(_upright(frame))
            if len(frames) == len(times):
                break
    require(bool(frames), f"{path} has no frames from {start:g} s on")
    return _video_file(frames, seconds)


def frames_file(pictures: Sequence[Path], rate: float) -> Path:
    """A video that is given as a list of pictures."""
    from parsp_mm.data.media.images import load_image

    require(bool(pictures) and rate > 0, "a video needs frames, and an fps above 0")
    seconds = len(pictures) / rate
    frames = [np.asarray(load_image(pictures[at])) for at in _spaced(len(pictures), seconds)]
    require(len({frame.shape for frame in frames}) == 1, "the video's frames differ in size")
    return _video_file(frames, seconds)


def _spaced(total: int, seconds: float) -> list[int]:
    # An even number, since some towers take frames in pairs.
    count = min(MOST_FRAMES, 2 * max(1, round(seconds * FRAMES_PER_SECOND / 2)))
    return list(np.linspace(0, total - 1, count).round().astype(int).tolist())


def _upright(frame: Any) -> NDArray[np.uint8]:
    pixels: NDArray[np.uint8] = frame.to_ndarray(format="rgb24")
    return np.rot90(pixels, round(frame.rotation / 90))


def _video_file(frames: Sequence[NDArray[np.uint8]], seconds: float) -> Path:
    """In the cache. The same frames give the same bytes, since a row's digest counts them."""
    import av

    with av.open(content := io.BytesIO(), "w", format="avi", options={"fflags": "+bitexact"}) as file:
        rate = Fraction(len(frames) / seconds).limit_denominator(1000)
        stream: Any = file.add_stream("mjpeg", rate=rate, options={"flags": "+bitexact", "qmin": "2", "qmax": "2"})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.thread_count = "yuvj444p", 1
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        file.mux(stream.encode())
    return as_file(content.getvalue())
