"""Chats with the sizes of a trace's rows, for one model: the requests that `plan` predicts for."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations_with_replacement

import numpy as np
from PIL import Image

from hpu_mm.bench.load import Job
from hpu_mm.engine.frontend import Frontend
from hpu_mm.errors import RequestError
from hpu_mm.planning.traffic.requests import simulated_request
from hpu_mm.qa import synthetic
from hpu_mm.qa.synthetic import Chat
from hpu_mm.request import Request
from hpu_mm.traces.trace_file import Arrival

_SIDES = (28, 56, 112, 168, 224, 336, 448, 560, 672, 896, 1120, 1344, 1680, 2240)
_CORRECTIONS = 3


class Replayer:
    def __init__(self, frontend: Frontend, seed: int) -> None:
        self._frontend = frontend
        self._rng = np.random.default_rng(seed)
        resolved = frontend.resolved
        self._bounds = resolved.bounds(resolved.min_blocks)
        self._max_images = frontend.limits.max_items.get("image", 0)
        self._shared = synthetic.words(self._rng, frontend.limits.max_model_len)
        self._sizes: dict[tuple[int, int], tuple[int, int]] = {}  # the smallest picture, by tokens and tiles
        for size in combinations_with_replacement(_SIDES, 2) if self._max_images else ():
            with suppress(RequestError):
                blank = {"type": "image", "image": Image.new("1", size)}
                (span,) = self._outline(synthetic.user(blank)).spans
                self._sizes.setdefault((len(span.positions) or 1, span.media.num_blocks), size)

    def jobs(self, trace: Sequence[Arrival]) -> list[Job]:
        return [self._job(row, row.arrival_s - trace[0].arrival_s) for row in trace]

    def _job(self, row: Arrival, arrival: float) -> Job:
        """What was cached is text that all share. Its own text makes up the length."""
        wanted = simulated_request(row, self._bounds)
        items = wanted.items[: self._max_images] if self._sizes else ()
        shared = min(wanted.cached, self._frontend.limits.max_model_len * 3 // 4)  # the template needs room
        parts = [self._first_tokens(self._shared, shared)] if shared else []
        images = [synthetic.image_part(self._rng, self._nearest_size(*item)) for item in items]
        words = synthetic.words(self._rng, wanted.prompt)
        chat = synthetic.user(*parts, *images, "a")
        while images and not self._fits(chat):
            images.pop()
            chat = synthetic.user(*parts, *images, "a")
        count = 1 + wanted.prompt - len(self._outline(chat).token_ids)
        for spare in range(min(count - 1, _CORRECTIONS)):  # a cut word may take more tokens than it had
            if self._fits(
                longer := synthetic.user(*parts, *images, self._first_tokens(words, count - spare))
            ):
                return Job(arrival, longer, wanted.output)
        return Job(arrival, chat, wanted.output)

    def _nearest_size(self, tokens: int, tiles: int) -> tuple[int, int]:
        return self._sizes[min(self._sizes, key=lambda own: (abs(own[1] - tiles), abs(own[0] - tokens)))]

    def _first_tokens(self, text: str, count: int) -> str:
        tokenizer = self._frontend.tokenizer
        return tokenizer.decode(tokenizer.encode(text[: 16 * count])[:count])

    def _outline(self, chat: Chat) -> Request:
        requests = self._frontend.requests
        draft = requests.draft_chat(chat, self._frontend.default_params, {"add_generation_prompt": True})
        return requests.outline(draft).request

    def _fits(self, chat: Chat) -> bool:
        with suppress(RequestError):
            return bool(self._outline(chat))
        return False
