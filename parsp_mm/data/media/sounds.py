"""Any clip as mono samples at the rate that a model wants."""

import io
import math
import re
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from parsp_mm.data.media.cache import FileState, as_file, file_state
from parsp_mm.data.media.videos import opened
from parsp_mm.errors import ParspError, require

MAX_SECONDS = 600
MAX_RATE = 384_000
SHORTEST_SECONDS = 0.1
# libsndfile reads what is left of such a file without a word, except in its log.
CUT_SHORT = r"(?m)^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)"
UNKNOWN_LENGTH = 2**31 - 2**16


def _stream(path: str | Path) -> BinaryIO:
    """The file, or for an MP4 container, which libsndfile does not read, its sound as WAV."""
    import av
    import soundfile

    with Path(path).open("rb") as stream:
        if stream.read(8)[4:] != b"ftyp":
            return Path(path).open("rb")
    with opened(path) as file:
        frames = list(file.decode(audio=0)) if file.streams.audio else []
        require(bool(frames), f"{path} has no sound")
        planar = av.AudioResampler("fltp")
        samples = np.hstack([one.to_ndarray() for frame in frames for one in planar.resample(frame)])
    soundfile.write(content := io.BytesIO(), samples.T, frames[0].sample_rate, "FLOAT", format="WAV")
    return io.BytesIO(content.getvalue())


def _read(path: str | Path) -> tuple[NDArray[np.float32], int]:
    import soundfile

    require(file_state(path)[1] > 0, f"{path} is empty")
    try:
        with _stream(path) as stream, soundfile.SoundFile(stream) as file:
            rate, promised = file.samplerate, file.frames
            # A writer that streams leaves the largest number in place of the length.
            sizes = [(int(stated), int(held)) for stated, held in re.findall(CUT_SHORT, file.extra_info)]
            is_cut = any(held + 8 < stated < UNKNOWN_LENGTH for stated, held in sizes) or promised > 2**62
            is_cut |= "Junk after the last page" in file.extra_info and "lacks an end-of-stream" in file.extra_info
            require(not is_cut, f"{path} is truncated: it holds less sound than its header promises")
            require(rate <= MAX_RATE, f"{path} claims {rate:,} samples a second; the limit is {MAX_RATE:,}")
            require(promised <= MAX_SECONDS * rate, f"{path} is longer than {MAX_SECONDS} s; split it")
            samples = file.read(dtype="float32", always_2d=True).mean(axis=1)
    except soundfile.LibsndfileError as error:
        raise ParspError(f"{path} is damaged, or not in a format that soundfile reads: {error.error_string}") from error
    except OSError as error:
        raise ParspError(f"{path} cannot be read: {error.strerror}") from error
    require(len(samples) >= 0.9 * promised, f"{path} is truncated: it holds less sound than its header promises")
    require(len(samples) > 0, f"{path} is empty")
    require(len(samples) >= SHORTEST_SECONDS * rate, f"{path} is shorter than {SHORTEST_SECONDS} s")
    require(bool(np.isfinite(samples).all()), f"{path} is damaged: some samples are not numbers")
    return samples, rate


def load_sound(path: str | Path, rate: int) -> NDArray[np.float32]:
    samples, own_rate = _read(path)
    if own_rate == rate:
        return samples
    import torch
    from torchaudio.functional import resample

    resampled: NDArray[np.float32] = resample(torch.from_numpy(samples), own_rate, rate).numpy()
    return resampled[: sample_count(path, rate)]


def duration(path: str | Path) -> float:
    """Decodes the whole clip once, so that a damaged one is found early."""
    count, rate = _length(file_state(path))
    return count / rate


def sample_count(path: str | Path, rate: int) -> int:
    count, own_rate = _length(file_state(path))
    return math.floor(count * rate / own_rate)


@lru_cache(maxsize=2**17)
def _length(state: FileState) -> tuple[int, int]:
    samples, rate = _read(state[0])
    return len(samples), rate


def sound_file(samples: NDArray[np.floating], rate: int) -> Path:
    """A 16-bit file in the cache."""
    import soundfile

    content = io.BytesIO()
    soundfile.write(content, samples.clip(-1, 1), rate, "PCM_16", format="WAV")
    return as_file(content.getvalue())


def stretch_file(path: str | Path, start: float, seconds: float | None) -> Path:
    """Part of a recording, which as a whole may be longer than a clip may be."""
    import soundfile

    try:
        with _stream(path) as stream, soundfile.SoundFile(stream) as file:
            rate, length = file.samplerate, file.frames / file.samplerate
            seconds = length - start if seconds is None else seconds
            # Manifests round their durations.
            is_inside = start >= 0 and seconds > 0 and start + seconds <= length + SHORTEST_SECONDS
            require(is_inside, f"{path} lasts {length:g} s, so it has no stretch of {seconds:g} s from {start:g} s")
            if start == 0 and seconds >= length - 0.01:
                return Path(path)
            require(seconds <= MAX_SECONDS, f"the stretch of {path} is longer than {MAX_SECONDS} s; split it")
            file.seek(min(round(start * rate), file.frames))
            return sound_file(file.read(round(seconds * rate), dtype="float32", always_2d=True).mean(axis=1), rate)
    except soundfile.LibsndfileError as error:
        raise ParspError(f"{path} is damaged, or not in a format that soundfile reads: {error.error_string}") from error
