"""A prompt's positions in time, row and column. Text has the same on all three."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpu_mm.config import Limits
from hpu_mm.errors import RequestError
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.models.prompts import Items
from hpu_mm.models.qwen2 import QwenPrompter
from hpu_mm.request import MediaSpan, Request

_VIDEO_POSITIONS = 8192  # over an hour, at the published two a second


def spare_positions(limits: Limits) -> int:
    """Frames far apart in time take more positions than they have tokens."""
    return _VIDEO_POSITIONS if limits.max_items["video"] else 0


class MRopePositions:
    """The prompt's are given, as [3, tokens]. The answer's count up from the largest of those."""

    def __init__(self, prompt: NDArray[np.int64]) -> None:
        self._prompt = prompt
        self._delta = int(prompt.max()) + 1 - prompt.shape[1]

    def get(self, start: int, end: int, length: int) -> Sequence[Sequence[int]]:
        answer = range(max(start, self._prompt.shape[1]) + self._delta, end + self._delta)
        return [[*axis, *answer] for axis in self._prompt[:, start:end].tolist()]

    def version(self, length: int) -> int:
        return 0


class MRopePrompter(QwenPrompter, ABC):
    def __init__(self, tokenizer: Tokenizer, config: Any) -> None:
        super().__init__(tokenizer, {"image": config.image_token_id, "video": config.video_token_id})

    @abstractmethod
    def grids(self, span: MediaSpan) -> Iterator[tuple[int, NDArray[np.int64]]]:
        """Each run of its tokens: where it starts in the prompt, and its [3, tokens] positions from 0."""

    def media_text(self, kind: str, number: int, options: Mapping[str, Any]) -> str:
        label = (
            f"{'Picture' if kind == 'image' else 'Video'} {number}: " if options.get("add_vision_id") else ""
        )
        return f"{label}<|vision_start|>{super().media_text(kind, number, options)}<|vision_end|>"

    def place(self, bare: Request, items: Items) -> Request:
        request = super().place(bare, items)
        if not request.spans:
            return request
        positions = np.tile(np.arange(len(request.token_ids)), (3, 1))
        for span in request.spans:
            for start, grid in self.grids(span):
                end = start + grid.shape[1]
                positions[:, start:end] = positions[0, start] + grid
                positions[:, end:] += grid.max() + 1 - grid.shape[1]
        return replace(request, positions=MRopePositions(positions))


class Qwen25VlPrompter(MRopePrompter):
    def __init__(self, tokenizer: Tokenizer, config: Any, spare: int) -> None:
        super().__init__(tokenizer, config)
        self._per_second = config.vision_config.tokens_per_second
        self._spare = spare

    def grids(self, span: MediaSpan) -> Iterator[tuple[int, NDArray[np.int64]]]:
        steps, rows, columns, step_seconds = span.media.grid
        grid = np.indices((steps, rows, columns)).reshape(3, -1)
        # In float32, as the reference rounds.
        grid[0] = grid[0].astype(np.float32) * (np.float32(step_seconds) * np.float32(self._per_second))
        yield span.start, grid

    def place(self, bare: Request, items: Items) -> Request:
        request = super().place(bare, items)
        length = len(request.token_ids)
        if (
            request.positions
            and request.positions.get(length, length + 1, length)[0][0] > length + self._spare
        ):
            raise RequestError(f"its video spans over {self._spare / self._per_second:.0f} s; cut it")
        return request
