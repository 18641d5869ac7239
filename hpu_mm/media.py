"""Media as the families get it, decoded, and as they return it, cut into tiles for the encoder."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

SAMPLE_RATE = 16_000


class Extent(NamedTuple):
    """What the header of an image or a video shows. A window of audio has the empty one."""

    width: int = 0
    height: int = 0
    frames: int = 1
    fps: float | None = None  # None for an image
    times: tuple[float, ...] = ()  # of the frames in their file, in seconds, where that is known
    duration: float | None = None  # of that file

    @property
    def frame_times(self) -> tuple[float, ...]:
        return self.times or tuple(index / (self.fps or 1) for index in range(self.frames))


class FrameSampling(NamedTuple):
    """How a video file is sampled: at `fps` within the two bounds, unless `nframes` gives the count."""

    fps: float
    min_frames: int
    max_frames: int
    nframes: int | None = None

    def wanted(self, seconds: float, available: int) -> float:
        """Returns the frames that these settings ask of a file, before a family rounds them."""
        count = self.nframes or max(self.min_frames, seconds * self.fps + 1e-6)
        return min(count, self.max_frames, available)


EVEN_SAMPLING = FrameSampling(fps=2, min_frames=1, max_frames=32)  # without a family to say otherwise


def evenly_spaced(seconds: float, available: int, sampling: FrameSampling, most: int) -> list[int]:
    """Returns the indices of the frames that `sampling` asks for, from the first frame to the last."""
    count = int(min(sampling.wanted(seconds, available), most))
    return np.linspace(0, available - 1, count).round().astype(int).tolist()


class Video(NamedTuple):
    extent: Extent
    frames: Iterator[Image]  # RGB, decoded one at a time


class Audio(NamedTuple):
    samples: NDArray[np.float32]  # mono, at SAMPLE_RATE
    start: float = 0.0  # seconds into the recording

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE


Content = Image | Video | Audio


def extent_of(content: Content) -> Extent:
    if isinstance(content, Image):
        return Extent(*content.size)
    return content.extent if isinstance(content, Video) else Extent()


TILES_AT_ONCE = 4


@dataclass(frozen=True, eq=False)
class MediaPiece:
    """The input of one encoder call. Each tile fills one block of the media cache."""

    tiles: NDArray[Any]
    info: tuple[int, ...] = ()  # whatever else the family's encoder needs, such as the tile grid
    labels: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))  # more, for each tile

    def first(self, tiles: int) -> "MediaPiece":
        return MediaPiece(self.tiles[:tiles], self.info, self.labels[:tiles])


def blank_tiles(*shape: int, dtype: Any = np.uint8) -> NDArray[Any]:
    """For a layout. They take no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def independent_pieces(tiles: NDArray[Any]) -> list[NDArray[Any]]:
    """For tiles that do not attend to each other. Short pieces bound the encoder's memory and buckets."""
    return [tiles[i : i + TILES_AT_ONCE] for i in range(0, len(tiles), TILES_AT_ONCE)]


@dataclass(frozen=True, eq=False)
class Media:
    pieces: tuple[MediaPiece, ...]
    kind: str = "image"
    slots: Sequence[int] = ()  # for each token that it splices in: the slot, counted through its blocks
    grid: tuple[Any, ...] = ()  # whatever else the family needs to write it into a prompt
    seen: tuple[int, int, int] = (0, 0, 0)  # the width, height and frames in the tiles, without padding
    is_resized: bool = False  # so `seen` is not the size that the user sent
    key: bytes = b""  # equal keys give equal encoder results

    @property
    def num_blocks(self) -> int:
        return sum(len(piece.tiles) for piece in self.pieces)

    @property
    def nbytes(self) -> int:
        return sum(piece.tiles.nbytes + piece.labels.nbytes for piece in self.pieces)

    def with_tiles(self, tiles: Iterable[NDArray[Any]]) -> "Media":
        """A layout with its content, which is given piece by piece."""
        pieces = []
        for blank, own in zip(self.pieces, tiles, strict=True):
            assert (own.shape, own.dtype) == (blank.tiles.shape, blank.tiles.dtype)
            pieces.append(replace(blank, tiles=np.ascontiguousarray(own)))
        return replace(self, pieces=tuple(pieces))
