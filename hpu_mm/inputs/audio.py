"""Sound of any rate and channels, from samples or from a file, and its cuts into windows."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from hpu_mm.checks import is_number
from hpu_mm.config import EngineConfig
from hpu_mm.contents import SAMPLE_RATE, Audio
from hpu_mm.errors import RequestError
from hpu_mm.inputs.containers import open_stream
from hpu_mm.inputs.fetch import file_content

_PAUSE_SAMPLES = SAMPLE_RATE // 5
_MOST_CHANNELS = 8


def load_audio(source: Any, config: EngineConfig) -> Audio:
    """`source` is (samples, rate) or a file."""
    if (content := file_content(source, config)) is None:
        parts = _within_limit(_resampled([_frame_of(source)]), config)
    else:
        with open_stream(content, "audio") as stream:
            parts = _within_limit(_resampled(stream.container.decode(stream)), config)
    if not parts:
        raise RequestError("it has no samples; send a recording")
    samples = np.concatenate(parts)
    if not np.isfinite(samples).all() or np.abs(samples).max() > 2**15:
        raise RequestError("its samples must be finite, and from -1 to 1; scale them")
    return Audio(samples)


def split_at_pauses(audio: Audio, most_samples: int) -> list[Audio]:
    """Each window ends at the quietest moment of its last third, so that no word is cut."""
    windows, start, samples = [], 0, audio.samples
    while len(samples) - start > most_samples:
        first = start + 2 * most_samples // 3
        energy = np.cumsum(np.square(samples[first : start + most_samples], dtype=np.float64))
        end = first + int((energy[_PAUSE_SAMPLES:] - energy[:-_PAUSE_SAMPLES]).argmin()) + _PAUSE_SAMPLES // 2
        windows.append(Audio(samples[start:end], start / SAMPLE_RATE))
        start = end
    return [*windows, Audio(samples[start:], start / SAMPLE_RATE)]


def _frame_of(source: Any) -> av.AudioFrame:
    try:
        given, rate = source
        samples = np.asarray(given)
    except (TypeError, ValueError):
        raise RequestError("it must be (samples, rate), a path, a URL or a file's bytes") from None
    if not (is_number(rate) and 1000 <= rate <= 768_000):
        raise RequestError("its rate must be from 1,000 to 768,000 samples a second")
    if not samples.size:
        raise RequestError("it has no samples; send a recording")
    if samples.dtype.kind not in "fiu" or not (
        samples.ndim == 1 or (samples.ndim == 2 and min(samples.shape) <= _MOST_CHANNELS)
    ):
        raise RequestError("its samples must be numbers, in one row or in a row or column for each channel")
    if samples.dtype.kind != "f":  # 64 bits can only be a Python list, of 16-bit samples
        half = 2.0 ** (15 if samples.itemsize == 8 else 8 * samples.itemsize - 1)
        samples = samples / half - (samples.dtype.kind == "u")
    mono = samples if samples.ndim == 1 else samples.mean(int(np.argmin(samples.shape)))
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(mono[None], np.float32), "fltp", "mono")
    frame.sample_rate = round(rate)
    return frame


def _resampled(frames: Iterable[av.AudioFrame]) -> Iterator[NDArray[np.float32]]:
    """A file may change its rate or channels midway."""
    for _, run in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler("fltp", rate=SAMPLE_RATE)
        for frame in chain(run, [None]):
            yield from (
                np.asarray(part.to_ndarray().mean(0), np.float32) for part in resampler.resample(frame)
            )


def _within_limit(parts: Iterator[NDArray[np.float32]], config: EngineConfig) -> list[NDArray[np.float32]]:
    kept, room = [], config.max_audio_seconds * SAMPLE_RATE
    for part in parts:
        if (room := room - len(part)) < 0:
            raise RequestError(
                f"it is longer than {config.max_audio_seconds} s; cut it, or raise max_audio_seconds"
            )
        kept.append(part)
    return kept
