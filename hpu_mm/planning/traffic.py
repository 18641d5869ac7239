"""From a trace's rows to requests that the scheduler can take: their sizes, with no content."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.media import Media, MediaPiece, blank_tiles
from hpu_mm.request import UNTIL_THE_END, MediaSpan, Request
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.traces.trace_file import Arrival
from hpu_mm.utils.numbers import cdiv

Span = tuple[int, int]  # the least and the most

_STRETCH_ROWS = 250  # long enough to keep a trace's bursts
_MIN_ENDLESS_ROWS = 1000
_PARAMS = SamplingParams(temperature=0, ignore_eos=True)


class Job(NamedTuple):
    """A row, cut to the limits."""

    arrival: float
    prompt: int
    cached: int
    output: int
    items: tuple[tuple[int, int], ...]  # for each media item: its tokens in the prompt, and its tiles
    cross_tiles: int  # that the answer attends to

    def as_request(self, number: int, bounds: StepBounds) -> Request:
        """Its cached tokens are the same in every request, and all others its own. Media follows them."""
        spans = []
        start = self.cached
        tiles_left = sum(tiles for _, tiles in self.items)
        for index, (tokens, tiles) in enumerate(self.items):
            pieces = [min(bounds.piece_tiles, tiles - done) for done in range(0, tiles, bounds.piece_tiles)]
            key = b"%d/%d" % (number, index)
            media = Media(
                tuple(MediaPiece(blank_tiles(count)) for count in pieces), slots=range(tokens), key=key
            )
            if bounds.attends_to_media:
                spans.append(
                    MediaSpan(media, start, UNTIL_THE_END if tiles_left <= self.cross_tiles else self.prompt)
                )
                tiles_left -= tiles
            else:
                spans.append(MediaSpan(media, start, start + tokens, tuple(range(start, start + tokens))))
                start += tokens
        return Request(
            (1,) * self.cached + (2 + number,) * (self.prompt - self.cached), _PARAMS, tuple(spans)
        )


def _prompt_tokens(row: Arrival, bounds: StepBounds, scale: float = 1.0) -> int:
    """Without tiles, the image tokens are another model's. Cross-attention adds one token an image."""
    is_foreign = bounds.attends_to_media and not row.image_tiles
    return round(row.text_tokens * scale) + (len(row.image_tokens) if is_foreign else sum(row.image_tokens))


def job_of(row: Arrival, bounds: StepBounds, scale: float = 1.0) -> Job:
    """`scale` stretches its text and its answer."""
    limits = bounds.limits
    prompt = min(max(_prompt_tokens(row, bounds, scale), 1), limits.max_model_len - 1)
    output = min(max(round(row.output_tokens * scale), 1), limits.max_model_len - prompt)
    cached = min(row.cached_tokens, prompt - 1) // limits.block_size * limits.block_size

    items = []
    tokens_left = prompt - cached
    tiles_left = bounds.cross_tiles_per_sequence or bounds.media_blocks
    for index, tokens in reversed(list(enumerate(row.image_tokens if bounds.item_tiles else ()))):
        tiles = row.image_tiles[index] if row.image_tiles else cdiv(tokens, bounds.media_block_size)
        tiles = min(max(tiles, 1), bounds.item_tiles, tiles_left)
        tokens = 1 if bounds.attends_to_media else min(max(tokens, 1), tiles * bounds.media_block_size)
        if not tiles or not (tokens := min(tokens, tokens_left)):  # the earlier ones are cached, or cut off
            break
        items.append((tokens, tiles))
        tokens_left -= tokens
        tiles_left -= tiles
    all_tiles = sum(tiles for _, tiles in items) * bounds.attends_to_media
    cross_tiles = all_tiles if row.cross_pages is None else min(row.cross_pages, all_tiles)
    return Job(row.arrival_s, prompt, cached, output, tuple(reversed(items)), cross_tiles)


class Traffic:
    def __init__(self, rows: Sequence[Arrival], rate: float | None = None, is_endless: bool = False) -> None:
        """`rate` replaces the rows' own requests a second. Endless traffic goes on as its rows do."""
        span = rows[-1].arrival_s - rows[0].arrival_s
        if rate and not span:
            times = _poisson_times(np.random.default_rng(0), len(rows))
            rows = [row._replace(arrival_s=time) for row, time in zip(rows, times, strict=True)]
            span = times[-1]
        self.rows = rows
        self.is_endless = is_endless
        self.rate = (rate or (len(rows) - 1) / span) if span else None  # None for an offline batch

    @classmethod
    def sustained(cls, rows: Sequence[Arrival], rate: float) -> "Traffic":
        """A short trace is repeated, or else its queue would have no time to grow."""
        period = (rows[-1].arrival_s - rows[0].arrival_s) * len(rows) / max(len(rows) - 1, 1)
        if len(rows) < _MIN_ENDLESS_ROWS:
            turns = range(cdiv(_MIN_ENDLESS_ROWS, len(rows)))
            rows = [row._replace(arrival_s=row.arrival_s + turn * period) for turn in turns for row in rows]
        return cls(rows, rate, is_endless=True)

    @classmethod
    def typical(
        cls, rate: float | None, text: Span, output: Span, images: Span, bounds: StepBounds
    ) -> "Traffic":
        """Poisson arrivals, with sizes drawn evenly. Each image has from one tile to the most."""
        rng = np.random.default_rng(0)

        def draw(span: Span) -> int:
            return int(rng.integers(span[0], span[1] + 1))

        rows = []
        for _ in range(_MIN_ENDLESS_ROWS):
            tiles = tuple(draw((1, bounds.item_tiles)) for _ in range(draw(images)))
            tokens = tuple(1 if bounds.attends_to_media else n * bounds.media_block_size for n in tiles)
            rows.append(Arrival(0.0, draw(text), tokens, draw(output), tiles))
        return cls(rows, rate, is_endless=rate is not None)

    def share_of(self, replicas: int) -> "Traffic":
        return Traffic(self.rows, self.rate and self.rate / replicas, self.is_endless)

    def notices(self, bounds: StepBounds) -> list[str]:
        limit = bounds.limits.max_model_len
        count = sum(_prompt_tokens(row, bounds) + row.output_tokens > limit for row in self.rows)
        notice = (
            f"{100 * count / len(self.rows):.3g}% of the requests pass {limit:,} tokens, and are simulated "
            "as cut to that, but a server refuses them. Raise --max-model-len."
        )
        return [notice] if count else []

    def timed_rows(self) -> list[Arrival]:
        """All of them, from time 0, at `rate`."""
        first = self.rows[0].arrival_s
        stretch = (len(self.rows) - 1) / self.rate / (self.rows[-1].arrival_s - first) if self.rate else 0
        return [row._replace(arrival_s=(row.arrival_s - first) * stretch) for row in self.rows]

    def sample(self, bounds: StepBounds, max_rows: int, offset: float = 0.0, scale: float = 1.0) -> list[Job]:
        """Evenly spaced stretches, joined, at one request a second. An `offset` up to 1 takes others."""
        rows = self.rows
        indices: Sequence[int] = range(len(rows))
        if len(rows) > max_rows:
            stretches = max(1, max_rows // _STRETCH_ROWS)
            length = max_rows // stretches
            stride = len(rows) // stretches
            starts = (number * stride + int(offset * (stride - length)) for number in range(stretches))
            indices = [index for start in starts for index in range(start, start + length)]
        gaps = [rows[index].arrival_s - rows[index - 1].arrival_s for index in indices[1:]]
        times = np.cumsum([0.0, *gaps])
        times *= (len(times) - 1) / times[-1] if times[-1] else 0
        return [
            job_of(rows[i], bounds, scale)._replace(arrival=float(x))
            for i, x in zip(indices, times, strict=True)
        ]


def _poisson_times(rng: np.random.Generator, count: int) -> list[float]:
    return np.cumsum([0.0, *rng.exponential(1, count - 1)]).tolist()
