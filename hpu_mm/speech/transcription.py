"""Transcribes a recording of any length, by running a few of its windows at a time and joining their text."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hpu_mm.errors import ComputeError, RequestError
from hpu_mm.inputs.processor import Processor, ReserveBytes, no_budget
from hpu_mm.media import Audio
from hpu_mm.models.speech import Answer
from hpu_mm.multimodal.audio import WINDOW_COST, Recording
from hpu_mm.multimodal.download import download_all
from hpu_mm.multimodal.sources import naming
from hpu_mm.outputs import CompletionOutput, Segment, Transcript
from hpu_mm.request import Adapter, Request, RequestOptions
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.utils.validation import brief

WINDOWS_AT_ONCE = 8  # A server runs this many windows of one recording at a time.
_ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


class Transcription:
    """A transcription turns one recording into text. Await `open`, and then iterate over `run`.

    Each of the two decodes one window of audio at a time, so the samples are never all in memory.
    """

    def __init__(
        self,
        processor: Processor,
        params: SamplingParams,
        language: str | None = None,
        task: str = "transcribe",
        timestamps: bool = False,
        prompt: str = "",
        adapter: Adapter | None = None,
        word_timestamps: bool = False,
        **thresholds: float | None,
    ) -> None:
        if not (isinstance(language, str | None) and isinstance(prompt, str)):
            raise RequestError(f"language and prompt must be strings, not {brief((language, prompt))}")
        if params.n > 1:
            raise RequestError(f"n is {params.n}, and a recording gets one transcript; leave it out")
        self._processor = processor
        self._request_options = RequestOptions(adapter)
        self._speech = processor.speech
        self._params = params.clone()
        self._transcribe = self._speech.window_transcriber(word_timestamps, **thresholds)
        self._language = self._speech.language_code(language) if language else None
        self._header_options = (task, timestamps or word_timestamps, prompt)
        # Building a header now refuses a wrong task or prompt before the recording is read.
        self._speech.header(self._language or self._speech.detected([]), *self._header_options)
        self._segments: list[Segment] = []
        self._attention_bytes = 0  # One window's cross-attention weights take at most this many bytes.
        if word_timestamps and (spec := processor.spec).media:
            token_bytes = 4 * len(spec.alignment_heads) * spec.media.block_size
            self._attention_bytes = processor.limits.max_model_len * token_bytes

    async def open(self, source: Any, reserve_bytes: ReserveBytes = no_budget) -> None:
        """Decodes the whole recording once, to validate it and to find its length and its loudest window.

        It first downloads a URL, and ends by reserving host memory for the windows that will run at once.
        """
        processor = self._processor
        pools = self._processor.pools
        (source,) = (await download_all({"audio": [source]}, processor.config, reserve_bytes))["audio"]
        with naming("audio", 0):
            self._recording = await pools.run(WINDOW_COST, Recording, source, processor.config)
            await pools.run(self._recording.cost, self._scan)
        reserve_bytes(WINDOWS_AT_ONCE * (2 * self._loudest.samples.nbytes + self._attention_bytes))

    async def run(
        self, answer: Answer, windows_at_once: int = WINDOWS_AT_ONCE
    ) -> AsyncGenerator[Transcript, None]:
        """Yields the transcript so far after each window of audio. `answer` runs one request on the engine.

        If no language was given, it is first detected from the loudest window. Raises `ComputeError` if the
        engine fails any of the requests.
        """
        answer = partial(_answer_or_raise, answer)
        if not self._language:
            self._language = self._speech.detected(await self._detect(answer))
        header = self._speech.header(self._language, *self._header_options)
        windows = self._windows()
        running: deque[asyncio.Task[list[Segment]]] = deque()
        try:
            for index in range(self.num_windows):
                window, request = await self._in_worker(self._next_request, header, windows)
                running.append(asyncio.create_task(self._transcribe(answer, window, request)))
                while running and (len(running) == windows_at_once or index + 1 == self.num_windows):
                    for segment in await running.popleft():
                        self._segments.append(replace(segment, id=len(self._segments)))
                    yield self._transcript()
        finally:
            for task in running:
                task.cancel()

    def _windows(self) -> Iterator[Audio]:
        return self._recording.windows(self._speech.window)

    def _scan(self) -> None:
        self.num_windows = 0
        highest_energy = -1.0
        for window in self._windows():
            self.num_windows += 1
            self._duration = window.start + window.seconds
            if (energy := float((window.samples**2).sum())) > highest_energy:
                self._loudest = window
                highest_energy = energy

    async def _detect(self, answer: Answer) -> Sequence[int]:
        """Runs the model's language detection on the loudest window, and returns the detected tokens."""
        if not self._speech.detection:
            return []
        request = await self._in_worker(self._request, self._speech.detection, self._loudest, _ONE_TOKEN)
        return (await answer(replace(request, is_probe=True))).token_ids

    def _transcript(self) -> Transcript:
        text = "".join(segment.text for segment in self._segments).strip()
        return Transcript(text, str(self._language), self._duration, list(self._segments))

    def _in_worker(self, job: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        return self._processor.pools.run(WINDOW_COST, job, *args)

    def _next_request(self, header: list[int], windows: Iterator[Audio]) -> tuple[Audio, Request]:
        if (window := next(windows, None)) is None:
            raise RequestError("the recording changed while it was read; send it again")
        return window, self._request(header, window, self._params)

    def _request(self, token_ids: list[int], window: Audio, params: SamplingParams) -> Request:
        prompt = {"prompt_token_ids": token_ids, "multi_modal_data": {"audio": window}}
        return self._processor.from_prompt(prompt, params, self._request_options)


async def _answer_or_raise(answer: Answer, request: Request) -> CompletionOutput:
    """Runs a request, and raises if it fails, because its empty output would otherwise pass for a result."""
    output = await answer(request)
    if output.finish_reason == "error":
        raise ComputeError(str(output.stop_reason))
    return output
