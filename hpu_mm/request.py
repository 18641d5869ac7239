"""A validated request: token ids, preprocessed media and sampling parameters. It never changes."""

import sys
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpu_mm.sampling_params import SamplingParams

UNTIL_THE_END = sys.maxsize


@dataclass(frozen=True, eq=False)
class MediaPiece:
    """The input of one encoder call. Each tile fills one page of the media cache."""

    tiles: NDArray[np.uint8]
    info: tuple[int, ...] = ()  # whatever else the family's encoder needs, such as the tile grid

    def first(self, tiles: int) -> "MediaPiece":
        return MediaPiece(self.tiles[:tiles], self.info)


@dataclass(frozen=True, eq=False)
class Media:
    key: bytes  # equal keys give equal encoder results
    pieces: tuple[MediaPiece, ...]
    placeholder: str = ""  # the text that stands for a spliced item in the prompt

    @property
    def num_pages(self) -> int:
        return sum(len(piece.tiles) for piece in self.pieces)


@dataclass(frozen=True)
class MediaSpan:
    """The tokens `start` to `end` read `media`: by cross-attention, or spliced in at `positions`."""

    media: Media
    start: int
    end: int
    positions: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Request:
    token_ids: tuple[int, ...]
    params: SamplingParams
    spans: tuple[MediaSpan, ...] = ()
    stop_ids: frozenset[int] = frozenset()  # the request's own, and the model's unless it ignores them
    prompt: str | None = None
