"""Turns what users pass into `Media`: first its layout, from the header, and then its tiles."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

from PIL import Image

from hpu_mm.config import EngineConfig
from hpu_mm.config.setting_types import video_sampling
from hpu_mm.errors import RequestError
from hpu_mm.inputs.messages import split_options
from hpu_mm.media import Audio, Content, Extent, Media
from hpu_mm.models.protocol import MediaInput
from hpu_mm.multimodal.audio import WINDOW_COST, Recording
from hpu_mm.multimodal.documents import Page
from hpu_mm.multimodal.images import ImageSource
from hpu_mm.multimodal.pools import JobCost
from hpu_mm.multimodal.video_files import VideoFile
from hpu_mm.multimodal.videos import SAMPLING_OPTIONS, open_video, without_video_options
from hpu_mm.utils.validation import brief, is_number

_PIXEL_LIMITS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_MAX_RESIZED_PIXELS = 2**27
_LOW_DETAIL_SIDE = 512  # OpenAI's, for an image with the detail "low"


class Encoded(Protocol):
    """An item of which only the header has been read."""

    @property
    def extent(self) -> Extent: ...

    @property
    def cost(self) -> JobCost: ...

    def identity(self) -> Iterator[bytes]:
        """With the extent and the settings, these bytes decide the tiles."""

    def decode(self) -> Content: ...


class Window(NamedTuple):
    """Of a recording."""

    audio: Audio
    extent: Extent = Extent()
    cost: JobCost = WINDOW_COST

    def identity(self) -> Iterator[bytes]:
        yield self.audio.samples.tobytes()

    def decode(self) -> Audio:
        return self.audio


class Resized:
    """An image within a part's own pixel limits, for a family that has no such setting."""

    def __init__(self, image: ImageSource | Page, options: Mapping[str, Any]) -> None:
        for name, value in options.items():
            if not (is_number(value) and 1 <= value < 2**53):
                raise RequestError(f"{name} must be a positive number, not {brief(value)}")
        width = options.get("resized_width", image.extent.width)
        height = options.get("resized_height", image.extent.height)
        pixels = min(max(width * height, options.get("min_pixels", 1)), options.get("max_pixels", math.inf))
        scale = math.sqrt(pixels / (width * height))
        self.extent = Extent(max(1, int(width * scale)), max(1, int(height * scale)))
        if self.extent != image.extent and max(pixels, max(self.extent[:2]) ** 2 / 64) > _MAX_RESIZED_PIXELS:
            raise RequestError(
                f"it cannot be resized to {self.extent.width} x {self.extent.height}; ask for less"
            )
        self.cost = JobCost(image.cost.memory + int(pixels))
        self.identity = image.identity
        self._image = image

    def decode(self) -> Image.Image:
        return self._image.decode().resize(self.extent[:2], Image.Resampling.BICUBIC)


class Item(NamedTuple):
    kind: str
    encoded: Encoded | Recording
    settings: Mapping[str, Any]
    max_tokens: int


class MediaLoader:
    def __init__(self, inputs: Mapping[str, MediaInput], max_tokens: int, config: EngineConfig) -> None:
        self._inputs = inputs
        self._max_tokens = max_tokens
        self._config = config
        # Requests that are alive together share an item's tiles. The last one to go frees them.
        self._alive: WeakValueDictionary[bytes, Media] = WeakValueDictionary()

    def open(self, kind: str, index: int, source: Any, settings: Mapping[str, Any]) -> Item:
        """`settings` are the request's, and the item is its `index`th of that kind."""
        family = self._inputs[kind]
        config = self._config
        source, options = split_options(source)
        options = {name: value for name, value in options.items() if value is not None}
        is_coarse = options.pop("detail", None) == "low"
        own = {name: value for name, value in {**settings, **options}.items() if value is not None}
        encoded: Encoded | Recording
        if kind != "video" and (names := options.keys() & SAMPLING_OPTIONS):
            raise RequestError(f"it has {min(names)}, which only a video takes; leave it out")
        if kind != "image" and is_coarse:
            raise RequestError('it has the detail "low", which only an image takes; leave it out')
        if kind == "video":
            sampling = {
                **video_sampling(config.media_io_kwargs, RequestError),
                **(config.mm_processor_kwargs or {}),
                **settings,
            }
            if isinstance(rates := sampling.get("fps"), list | tuple):  # qwen-vl-utils has one for each video
                sampling["fps"] = rates[min(index, len(rates) - 1)] if rates else None
            encoded = open_video(source, options, sampling, config, family)
        elif kind == "audio":
            encoded = Window(source) if isinstance(source, Audio) else Recording(source, config)
        else:
            encoded = image = source if isinstance(source, Page) else ImageSource(source, config)
            names = set() if family.takes_pixel_limits else options.keys() & _PIXEL_LIMITS
            limits = {name: options[name] for name in names}
            if is_coarse and (scale := _LOW_DETAIL_SIDE / max(image.extent[:2])) < 1:
                limits.setdefault("max_pixels", max(1, scale**2 * math.prod(image.extent[:2])))
            if limits:
                encoded = Resized(image, limits)
                own = {name: own[name] for name in own.keys() - names}
        return Item(
            kind, encoded, without_video_options(own) if "video" in self._inputs else own, self._max_tokens
        )

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """Checks the `mm_processor_kwargs` of a request without media, which no item will."""
        given = {name: value for name, value in settings.items() if value is not None}
        given = without_video_options(given) if "video" in self._inputs else given
        if given and not self._inputs:
            raise RequestError("this model takes no media; leave out mm_processor_kwargs")
        if given:
            next(iter(self._inputs.values())).check_settings(given)

    def can_scale(self, item: Item) -> bool:
        """Tells whether the item's size is ours to choose."""
        encoded = item.encoded
        family = self._inputs[item.kind]
        return not isinstance(encoded, Recording) and bool(
            family.fewest_tokens(encoded.extent, item.settings)
        )

    def within(self, item: Item, max_tokens: int) -> Item:
        """Returns the item with its frames and size cut towards `max_tokens`, as far as they may be."""
        family = self._inputs[item.kind]
        encoded = item.encoded
        if isinstance(encoded, Recording):
            return item
        with _explained(encoded.extent):
            if isinstance(encoded, VideoFile):
                encoded = encoded.with_at_most(
                    family.frames_within(encoded.extent, item.settings, max_tokens)
                )
            fewest = family.fewest_tokens(encoded.extent, item.settings) or self._max_tokens
        return item._replace(encoded=encoded, max_tokens=min(max(max_tokens, fewest), self._max_tokens))

    def layout(self, item: Item) -> Media:
        """For a recording, that of one window."""
        extent = Extent() if isinstance(item.encoded, Recording) else item.encoded.extent
        with _explained(extent):
            return self._inputs[item.kind].layout(extent, item.settings, item.max_tokens)

    def load(self, item: Item, cache_scope: bytes) -> Media:
        """An adapter may change the encoder's results, and a hit would tell a tenant of another's media."""
        kind, encoded, settings, max_tokens = item
        assert not isinstance(encoded, Recording)
        description = [
            kind,
            type(encoded).__name__,
            encoded.extent,
            sorted(settings.items(), key=str),
            max_tokens,
        ]
        digest = hashlib.sha256(cache_scope + json.dumps(description, default=repr).encode())
        for chunk in encoded.identity():
            digest.update(chunk)
        if media := self._alive.get(digest.digest()):
            return media
        content = encoded.decode()
        with _explained(encoded.extent):
            media = self._inputs[kind].prepare(content, settings, max_tokens)
        is_chosen = isinstance(encoded, Page | Resized | VideoFile)  # its extent is not the user's
        is_resized = kind != "audio" and (is_chosen or media.seen != encoded.extent[:3])
        media = replace(media, key=_key_of(media, cache_scope), is_resized=is_resized)
        return self._alive.setdefault(digest.digest(), media)


def _key_of(media: Media, cache_scope: bytes) -> bytes:
    """Of what the encoder reads, so that one picture is one entry of the caches in any file format."""
    shapes = [(piece.tiles.shape, piece.info) for piece in media.pieces]
    digest = hashlib.sha256(cache_scope + repr((media.kind, media.grid, shapes)).encode())
    for piece in media.pieces:
        digest.update(piece.tiles.data)
    return digest.digest()


@contextmanager
def _explained(extent: Extent) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except (ArithmeticError, ValueError, OSError) as error:  # from extreme sizes and settings
        size = f"its {extent.width} x {extent.height} pixels" if extent.width else "it"
        raise RequestError(f"{size} cannot be prepared ({error}); crop or resize it") from error
