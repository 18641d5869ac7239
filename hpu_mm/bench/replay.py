"""This module turns a trace's rows into chats of the same sizes for a given model.

A benchmark of these chats runs the same requests that `hpu-mm plan` simulates for the trace.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations_with_replacement

import numpy as np
from PIL import Image

from hpu_mm.bench.load import Job
from hpu_mm.errors import RequestError
from hpu_mm.inputs.processor import Processor
from hpu_mm.planning.traffic.requests import simulated_request
from hpu_mm.qa import synthetic
from hpu_mm.qa.synthetic import Chat
from hpu_mm.request import Request
from hpu_mm.traces.trace_file import Arrival

# An image's width and height are chosen from these lengths, in pixels.
_SIDES = (28, 56, 112, 168, 224, 336, 448, 560, 672, 896, 1120, 1344, 1680, 2240)
_CORRECTIONS = 3  # The filler text is tried at up to this many lengths, each one token shorter.


class Replayer:
    """A replayer builds synthetic chats that match a trace's token counts, image sizes and cache hits."""

    def __init__(self, processor: Processor, seed: int) -> None:
        self._processor = processor
        self._rng = np.random.default_rng(seed)
        resolved = processor.resolved
        self._bounds = resolved.bounds(resolved.min_blocks)
        self._max_images = processor.limits.max_items.get("image", 0)
        self._shared = synthetic.words(self._rng, processor.limits.max_model_len)
        # This maps a count of tokens and tiles to a small image size that gives that count.
        self._sizes: dict[tuple[int, int], tuple[int, int]] = {}
        for size in combinations_with_replacement(_SIDES, 2) if self._max_images else ():
            with suppress(RequestError):
                blank = {"type": "image", "image": Image.new("1", size)}
                (span,) = self._outline(synthetic.user(blank)).spans
                self._sizes.setdefault((len(span.positions) or 1, span.media.num_blocks), size)

    def jobs(self, trace: Sequence[Arrival]) -> list[Job]:
        """Returns a job for each row of the trace, with arrival times counted from the first row."""
        return [self._job(row, row.arrival_s - trace[0].arrival_s) for row in trace]

    def _job(self, row: Arrival, arrival: float) -> Job:
        """Returns a job with the sizes of one row of the trace.

        The row's cached tokens become a prefix that all jobs share. Images come next, and random text fills
        the rest of the prompt's length.
        """
        wanted = simulated_request(row, self._bounds)
        items = wanted.items[: self._max_images] if self._sizes else ()
        # A quarter of the context is left for the chat template and the rest of the prompt.
        shared = min(wanted.cached, self._processor.limits.max_model_len * 3 // 4)
        parts = [self._first_tokens(self._shared, shared)] if shared else []
        images = [synthetic.image_part(self._rng, self._nearest_size(*item)) for item in items]
        words = synthetic.words(self._rng, wanted.prompt)
        chat = synthetic.user(*parts, *images, "a")
        while images and not self._fits(chat):
            images.pop()
            chat = synthetic.user(*parts, *images, "a")
        count = 1 + wanted.prompt - len(self._outline(chat).token_ids)
        # A word that is cut short may take more tokens than before, so shorter texts are tried too.
        for spare in range(min(count - 1, _CORRECTIONS)):
            if self._fits(
                longer := synthetic.user(*parts, *images, self._first_tokens(words, count - spare))
            ):
                return Job(arrival, longer, wanted.output)
        return Job(arrival, chat, wanted.output)

    def _nearest_size(self, tokens: int, tiles: int) -> tuple[int, int]:
        """Returns the image size whose tiles, and then whose tokens, come closest to those given."""
        return self._sizes[min(self._sizes, key=lambda key: (abs(key[1] - tiles), abs(key[0] - tokens)))]

    def _first_tokens(self, text: str, count: int) -> str:
        """Returns the start of `text` that makes up its first `count` tokens."""
        tokenizer = self._processor.tokenizer
        return tokenizer.decode(tokenizer.encode(text[: 16 * count])[:count])

    def _outline(self, chat: Chat) -> Request:
        """Returns a chat's request with its exact tokens and media layout, without preparing any pixels."""
        draft = self._processor.draft_chat(
            chat, self._processor.default_params, {"add_generation_prompt": True}
        )
        return self._processor.outline_local(draft).request

    def _fits(self, chat: Chat) -> bool:
        with suppress(RequestError):
            return bool(self._outline(chat))
        return False
