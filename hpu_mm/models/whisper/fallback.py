"""This module transcribes a window as OpenAI's code does, with a no-speech test and temperature fallback."""

import asyncio
import logging
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np

from hpu_mm.errors import RequestError
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import SAMPLE_RATE, Audio
from hpu_mm.models.speech import Answer
from hpu_mm.models.whisper.alignment import Alignment
from hpu_mm.models.whisper.tokens import TIMESTAMP_SECONDS, LogitsArguments, SpecialTokens
from hpu_mm.models.whisper.words import UNSPACED_LANGUAGES, timed_words, without_pause
from hpu_mm.outputs import CompletionOutput, Segment
from hpu_mm.request import ForcedTokens, Request
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.utils.validation import Number, validate_fields

logger = logging.getLogger(__name__)

_FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_STEADY_POWER_RATIO = 4  # Steady noise varies in power by less than this (6 dB); speech by far more.


@dataclass(frozen=True)
class Thresholds:
    """Thresholds decide when a window is silent, and when to decode it again at a higher temperature.

    The names and defaults are OpenAI's. None turns a check off.
    """

    compression_ratio_threshold: Number | None = 2.4
    logprob_threshold: Number | None = -1.0
    no_speech_threshold: Number | None = 0.6

    def __post_init__(self) -> None:
        validate_fields(self, RequestError)

    def is_silence(self, window: Audio, no_speech_prob: float, avg_logprob: float) -> bool:
        """Returns whether a window holds no speech, so that its transcript should be dropped.

        As in OpenAI's code, a confident transcript overrules a high no-speech probability. It does not if the
        audio is steady noise, for which Whisper confidently writes "you".
        """
        if self.no_speech_threshold is None or no_speech_prob <= self.no_speech_threshold:
            return False
        return self.logprob_threshold is None or self.is_unlikely(avg_logprob) or _is_steady(window)

    def is_unlikely(self, avg_logprob: float) -> bool:
        return self.logprob_threshold is not None and avg_logprob < self.logprob_threshold

    def needs_fallback(self, compression_ratio: float, avg_logprob: float) -> bool:
        """Returns whether a transcript is so repetitive or unlikely that it should be decoded again."""
        limit = self.compression_ratio_threshold
        return (limit is not None and compression_ratio > limit) or self.is_unlikely(avg_logprob)


class FallbackDecoder(NamedTuple):
    """A fallback decoder transcribes windows, and retries a poor transcript at higher temperatures."""

    tokenizer: Tokenizer
    tokens: SpecialTokens
    thresholds: Thresholds
    alignment: Alignment | None  # This is None if no word timestamps are wanted.

    async def transcribe(self, answer: Answer, window: Audio, request: Request) -> list[Segment]:
        """Returns the timed segments of text in one window of audio, or an empty list if it has no speech.

        `answer` runs a request on the engine, and raises if it fails. Only a greedy request falls back to
        higher temperatures.
        """
        params = replace(request.params, logprobs=0)
        arguments = LogitsArguments(*request.logits_processor_args)._replace(scores_after_rules=1)
        request = replace(
            request,
            params=params,
            logits_processor_args=arguments,
            returns_cross_attention=bool(self.alignment),
        )
        seek = round(100 * window.start)
        # Both requests are submitted together, so that they share one run of the encoder.
        probe, output = await asyncio.gather(answer(self._no_speech_probe(request)), answer(request))
        no_speech_prob = math.exp(probe.cumulative_logprob or 0.0)
        if self.thresholds.is_silence(window, no_speech_prob, _average_logprob(output)):
            return []

        temperature = params.temperature
        hotter = [] if temperature else list(_FALLBACK_TEMPERATURES)
        while True:
            segments = self._segments(output.token_ids, window)
            utf8 = "".join(segment.text for segment in segments).strip().encode()
            ratio = len(utf8) / len(zlib.compress(utf8))
            if not (hotter and self.thresholds.needs_fallback(ratio, _average_logprob(output))):
                break
            temperature = hotter.pop(0)
            # The seed is fixed, so that a greedy run stays reproducible when it falls back to sampling.
            seed = hash((params.seed or 0, seek, temperature))
            output = await answer(
                replace(request, params=replace(params, temperature=temperature, seed=seed))
            )
        if output.finish_reason == "length":
            logger.warning(
                "The text from %.0f s on is cut short; raise --max-tokens if it is set", window.start
            )
        if self.alignment:
            edges = await asyncio.to_thread(self.alignment.token_edges, output.cross_attention, window)
            segments = self._with_words(segments, output.token_ids, edges, window, request)
        figures: dict[str, Any] = {"avg_logprob": _average_logprob(output), "no_speech_prob": no_speech_prob}
        return [
            replace(x, seek=seek, temperature=temperature, compression_ratio=ratio, **figures)
            for x in segments
        ]

    def _no_speech_probe(self, request: Request) -> Request:
        """Returns a request that scores the token <|nospeech|> right after <|startoftranscript|>."""
        return replace(
            request,
            token_ids=request.token_ids[: request.token_ids.index(self.tokens.start) + 1],
            params=SamplingParams(temperature=0, max_tokens=1, logprobs=0, detokenize=False),
            constraint=ForcedTokens((self.tokens.no_timestamps - 1,), self.tokens.vocab_size),
            logits_processor_args=(),
            is_probe=True,
            returns_cross_attention=False,
        )

    def _with_words(
        self,
        segments: list[Segment],
        token_ids: list[int],
        edges: list[float],
        window: Audio,
        request: Request,
    ) -> list[Segment]:
        """Returns the segments with their timed words.

        `edges` holds the start of each answer token and the end of the last, in seconds into the window.
        """
        is_unspaced = any(self.tokens.languages.get(code) in request.token_ids for code in UNSPACED_LANGUAGES)
        text_indices = (index for index, token in enumerate(token_ids) if token < self.tokens.end)
        timed = []
        for segment in segments:
            spoken = [token for token in segment.tokens if token < self.tokens.end]
            indices = list(islice(text_indices, len(spoken)))
            seconds = [round(window.start + edges[index], 2) for index in (*indices, indices[-1] + 1)]
            words = timed_words(spoken, seconds, self.tokenizer, is_unspaced)
            timed.append(replace(segment, words=[without_pause(word, window) for word in words]))
        return timed

    def _segments(self, token_ids: Sequence[int], window: Audio) -> list[Segment]:
        """Splits an answer at its timestamp tokens into segments, timed from the start of the recording.

        A segment that lacks a timestamp on one side starts or ends with the window.
        """
        first_timestamp = self.tokens.no_timestamps + 1

        def time_of(timestamps: list[int], default: float) -> float:
            seconds = (timestamps[0] - first_timestamp) * TIMESTAMP_SECONDS if timestamps else default
            return round(window.start + min(window.seconds, seconds), 2)

        runs = [list(run) for _, run in groupby(token_ids, lambda token: token >= first_timestamp)]
        segments = []
        for before, run, after in zip([[], *runs], runs, [*runs[1:], []], strict=False):
            if words := [token for token in run if token < self.tokens.end]:
                start = time_of(before[-1:], 0.0)
                end = time_of(after[:1], window.seconds)
                text = self.tokenizer.decode(words)
                segments.append(Segment(start, end, text, tokens=[*before[-1:], *words, *after[:1]]))
        return segments


def _average_logprob(output: CompletionOutput) -> float:
    """Returns the answer's mean logprob. As in OpenAI's code, the divisor always counts an end token."""
    return (output.cumulative_logprob or 0.0) / (len(output.token_ids) + (output.finish_reason != "stop"))


def _is_steady(window: Audio) -> bool:
    """Returns whether a window is steady noise: no tenth of a second is much louder than the quiet ones."""
    tenths = np.array_split(window.samples, max(1, 10 * len(window.samples) // SAMPLE_RATE))
    powers = [float(np.square(tenth).mean()) for tenth in tenths]
    return len(powers) >= 10 and max(powers) <= _STEADY_POWER_RATIO * float(np.percentile(powers, 10))
