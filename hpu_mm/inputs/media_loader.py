"""This module turns a request's images, videos and recordings into `Media`, in two stages.

`MediaLoader.plan` reads only headers, which give the prompt's exact length and the memory that the request
needs. `MediaLoader.load` then decodes the items and cuts them into tiles. A chat model's short recordings are
decoded in the first stage already, because no header gives their exact length.
"""

import copy
import hashlib
import json
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from hpu_mm.config import EngineConfig
from hpu_mm.config.setting_types import video_sampling
from hpu_mm.errors import RequestError, prompt_too_long
from hpu_mm.inputs.answer_room import AnswerRoom
from hpu_mm.media import SAMPLE_RATE, Audio, Extent, Media
from hpu_mm.models.prompts import Items, Prompter
from hpu_mm.models.protocol import MediaInput
from hpu_mm.models.speech import SpeechPrompter
from hpu_mm.multimodal.audio import AudioWindow, Recording
from hpu_mm.multimodal.documents import FEWER_PAGES, Page
from hpu_mm.multimodal.images import OpenedImage, ResizedImage
from hpu_mm.multimodal.opened import DecodableMedia, OpenedMedia
from hpu_mm.multimodal.pools import JobCost
from hpu_mm.multimodal.sources import Sources, can_be_read_twice, leaves, naming, split_options
from hpu_mm.multimodal.video_files import VideoFile
from hpu_mm.multimodal.videos import SAMPLING_OPTIONS, open_video, without_video_options
from hpu_mm.request import Request

T = TypeVar("T")
OpenedByKind = Mapping[str, Sequence[OpenedMedia]]

_PIXEL_LIMITS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_LOW_DETAIL_SIDE = 512  # This is the longer side, in pixels, of an image with OpenAI's detail "low".


class MediaPlan(NamedTuple):
    """A media plan holds a request's opened items and their layouts, before anything is decoded."""

    items: OpenedByKind
    # `layouts` holds each item's `Media` with blank tiles; a recording's layout is that of one window.
    layouts: Items
    is_shrunk: bool  # This is true if items were scaled down to leave room for the answer.

    @property
    def tile_bytes(self) -> list[int]:
        """Returns the bytes that each item's tiles take once they are loaded."""
        return [layout.nbytes for listed in self.layouts.values() for layout in listed]

    @property
    def cost(self) -> JobCost:
        """Estimates the cost of loading. Items are decoded one by one, so the largest sets the memory."""
        costs = [item.cost for listed in self.items.values() for item in listed]
        # `JobCost` counts memory in pixels, and every 4 bytes of tiles count as one. A pixel stands for 4 to
        # 16 bytes of memory, which covers the few copies that tiling makes.
        memory = max([max(self.tile_bytes, default=0) // 4, *(cost.memory for cost in costs)])
        return JobCost(memory, sum(max(cost.memory, cost.work) for cost in costs))


class MediaLoader:
    """A media loader opens, sizes and preprocesses the media of requests for one model."""

    def __init__(
        self, inputs: Mapping[str, MediaInput], prompter: Prompter, max_model_len: int, config: EngineConfig
    ) -> None:
        self._inputs = inputs
        self._prompter = prompter
        self._max_model_len = max_model_len
        self._max_item_tokens = max_model_len - 1
        self._config = config
        # Requests that are alive together share the tiles of equal items. The last one to end frees them.
        self._loaded: WeakValueDictionary[bytes, Media] = WeakValueDictionary()

    def open(self, sources: Sources, settings: Mapping[str, Any]) -> OpenedByKind:
        """Reads the header of every item. `settings` are the request's mm_processor_kwargs.

        The http: and https: URLs in `sources` must have been downloaded.
        """
        return {
            kind: [self._open(kind, index, source, settings) for index, source in enumerate(listed)]
            for kind, listed in sources.items()
        }

    def prompt_length(self, request: Request, items: OpenedByKind, max_tokens: int) -> int:
        """Returns the length of the prompt, if each item is scaled towards a budget of `max_tokens`."""
        layouts = self._plan_within(items, max_tokens, is_shrunk=True).layouts
        return len(self._prompter.place(request, layouts).token_ids)

    def plan(self, request: Request, sources: Sources, items: OpenedByKind) -> MediaPlan:
        """Lays the opened items out, and shrinks them where the prompt would leave no room to answer.

        `request` has one placeholder token for each item.
        """
        context = self._max_model_len
        plan = self._plan_within(items, context, is_shrunk=False)
        room = AnswerRoom.of(request, context)
        has_answer = request.pooling is None
        if (length := len(self._prompter.place(request, plan.layouts).token_ids)) + room.wanted <= context:
            return plan
        has_pages = sum(isinstance(split_options(x)[0], Page) for x in sources.get("image", ())) > 1
        budget = self._largest_fitting_budget(request, items, room, FEWER_PAGES if has_pages else "send less")
        if has_pages and budget is None and length + has_answer > context:
            raise prompt_too_long(f"the prompt has {length} tokens", length, context, FEWER_PAGES, has_answer)
        return plan if budget is None else self._plan_within(items, budget, is_shrunk=True)

    def load(
        self, plan: MediaPlan, cache_scope: bytes, reserve_bytes: Callable[[int], None]
    ) -> Iterator[Items]:
        """Decodes and tiles the planned items. Yields them once, or once for each window of a recording.

        The caller has reserved host memory for the first result, and `reserve_bytes` is called before each
        later one. Only requests with the same `cache_scope` share tiles and cache entries, because a LoRA
        adapter may change the encoder's output, and a cache hit would reveal one tenant's media to another.
        """
        for index, items in enumerate(self._split_into_windows(plan.items)):
            if index:
                reserve_bytes(sum(plan.tile_bytes))
            yield _map_items(lambda item: self._load(item, cache_scope), items)

    def check_headers(self, sources: Sources, settings: Mapping[str, Any]) -> None:
        """Raises for a bad header or option in any item that can be read without a download or a pipe."""
        for kind, listed in sources.items():
            for index, source in enumerate(listed):
                if all(map(can_be_read_twice, leaves(source))):
                    item = self._open(kind, index, source, settings)
                    with naming(kind, index):
                        self._layout(self._with_budget(item, self._max_model_len))

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """Validates the mm_processor_kwargs of a request that has no media item to validate them with."""
        given = {name: value for name, value in settings.items() if value is not None}
        given = without_video_options(given) if "video" in self._inputs else given
        if given and not self._inputs:
            raise RequestError("this model takes no media; leave out mm_processor_kwargs")
        if given:
            next(iter(self._inputs.values())).check_settings(given)

    def _open(self, kind: str, index: int, source: Any, request_settings: Mapping[str, Any]) -> OpenedMedia:
        """Reads the header of a request's `index`th item of that kind, and attaches the item's settings."""
        source, options = split_options(source)
        options = {name: value for name, value in options.items() if value is not None}
        is_low_detail = options.pop("detail", None) == "low"
        settings = {name: value for name, value in request_settings.items() if value is not None} | options
        item: OpenedMedia
        with naming(kind, index):
            if kind != "video" and (names := options.keys() & SAMPLING_OPTIONS):
                raise RequestError(f"the {kind} has {min(names)}, which only a video takes; leave it out")
            if kind != "image" and is_low_detail:
                raise RequestError(
                    f'the {kind} has the detail "low", which only an image takes; leave the detail out'
                )
            if kind == "video":
                item = self._open_video(index, source, options, request_settings)
            elif kind == "audio":
                item = self._open_audio(source)
            else:
                item = image = source if isinstance(source, Page) else OpenedImage(source, self._config)
                names = set() if self._inputs[kind].takes_pixel_limits else options.keys() & _PIXEL_LIMITS
                limits = {name: settings.pop(name) for name in names}
                if is_low_detail and (scale := _LOW_DETAIL_SIDE / max(image.extent[:2])) < 1:
                    limits.setdefault("max_pixels", max(1, scale**2 * math.prod(image.extent[:2])))
                if limits:
                    item = ResizedImage(image, limits)
        item.settings = without_video_options(settings) if "video" in self._inputs else settings
        item.max_tokens = self._max_item_tokens
        return item

    def _open_audio(self, source: Any) -> OpenedMedia:
        """Opens a recording that a speech model cuts into windows, or decodes one that a chat model takes."""
        if max_seconds := self._inputs["audio"].max_seconds:
            source = (source.samples, SAMPLE_RATE) if isinstance(source, Audio) else source
            return Recording(source, self._config, max_seconds).whole()
        return AudioWindow(source) if isinstance(source, Audio) else Recording(source, self._config)

    def _open_video(
        self, index: int, source: Any, options: Mapping[str, Any], request_settings: Mapping[str, Any]
    ) -> OpenedMedia:
        config = self._config
        sampling = {
            **video_sampling(config.media_io_kwargs, RequestError),
            **(config.mm_processor_kwargs or {}),
            **request_settings,
        }
        if isinstance(rates := sampling.get("fps"), list | tuple):  # qwen-vl-utils gives one for each video.
            sampling["fps"] = rates[min(index, len(rates) - 1)] if rates else None
        return open_video(source, options, sampling, config, self._inputs["video"])

    def _plan_within(self, items: OpenedByKind, max_tokens: int, is_shrunk: bool) -> MediaPlan:
        """Lays the items out with a budget of `max_tokens` for each."""
        items = _map_items(lambda item: self._with_budget(item, max_tokens), items)
        return MediaPlan(items, _map_items(self._layout, items), is_shrunk)

    def _with_budget(self, item: OpenedMedia, max_tokens: int) -> OpenedMedia:
        """Returns the item with a token budget as close to `max_tokens` as its family allows.

        A video file is also sampled at fewer frames if they do not fit. The given item is not changed.
        """
        if max_tokens >= item.max_tokens and not isinstance(item, VideoFile):
            return item
        family = self._inputs[item.kind]
        item = copy.copy(item)
        with _preprocessing_errors(item.extent):
            if isinstance(item, VideoFile):
                item.limit_frames(family.frames_within(item.extent, item.settings, max_tokens))
            fewest = family.fewest_tokens(item.extent, item.settings) or self._max_item_tokens
        item.max_tokens = min(max(max_tokens, fewest), self._max_item_tokens)
        return item

    def _layout(self, item: OpenedMedia) -> Media:
        with _preprocessing_errors(item.extent):
            return self._inputs[item.kind].layout(item.extent, item.settings, item.max_tokens)

    def _largest_fitting_budget(
        self, request: Request, items: OpenedByKind, room: AnswerRoom, fix: str
    ) -> int | None:
        """Returns the largest token budget per item that leaves the answer its room, by binary search.

        The answer may get less if there is a video, or if the items are at their smallest. Returns None if no
        item can shrink, and raises an error that advises `fix` if even the smallest items leave too little
        room.
        """
        context = self._max_model_len
        prompt_length = cache(partial(self.prompt_length, request, items))
        spare = context - prompt_length(1)
        can_scale = any(
            self._inputs[kind].fewest_tokens(item.extent, item.settings)
            for kind, listed in items.items()
            for item in listed
        )
        can_shrink = prompt_length(1) < prompt_length(context)
        media_took_the_room = spare < 1 or len(request.token_ids) + room.least <= context
        if spare < room.least and (can_shrink or (can_scale and media_took_the_room)):
            size = f"the prompt has {prompt_length(1)} tokens with its media at the smallest automatic size"
            fix += ", set a lower max_pixels in mm_processor_kwargs" * can_scale
            raise prompt_too_long(size, prompt_length(1), context, fix, room.least)
        if not can_shrink:
            return None
        # A video has no minimum size, so it shares the spare tokens with the answer.
        kept = room.share_of(spare) if items.get("video") else room.wanted
        return max(1, bisect_right(range(1, context), context - kept, key=prompt_length))

    def _split_into_windows(self, items: OpenedByKind) -> Iterator[OpenedByKind]:
        """Yields the items once for each window of their recording, or just once if there is none."""
        recording = next(iter(items.get("audio", ())), None)
        if not isinstance(recording, Recording):
            yield items
            return
        assert isinstance(self._prompter, SpeechPrompter)
        with naming("audio", 0):
            for window in map(AudioWindow, recording.windows(self._prompter.window)):
                window.settings = recording.settings
                window.max_tokens = recording.max_tokens
                yield {**items, "audio": [window]}

    def _load(self, item: OpenedMedia, cache_scope: bytes) -> Media:
        """Decodes and tiles one item, unless a live request already holds the tiles of an equal item."""
        assert isinstance(item, DecodableMedia)
        description = [
            type(item).__name__,
            item.extent,
            sorted(item.settings.items(), key=str),
            item.max_tokens,
        ]
        digest = hashlib.sha256(cache_scope + json.dumps(description, default=repr).encode())
        for chunk in item.identity():
            digest.update(chunk)
        if media := self._loaded.get(digest.digest()):
            return media
        content = item.decode()
        with _preprocessing_errors(item.extent):
            media = self._inputs[item.kind].prepare(content, item.settings, item.max_tokens)
        is_resized = item.kind != "audio" and (item.is_resampled or media.seen != item.extent[:3])
        media = replace(media, key=_cache_key(media, cache_scope), is_resized=is_resized)
        return self._loaded.setdefault(digest.digest(), media)


def _map_items(function: Callable[[OpenedMedia], T], items: OpenedByKind) -> dict[str, list[T]]:
    """Applies `function` to every item, and names the item in any `RequestError` that it raises."""
    results: dict[str, list[T]] = {kind: [] for kind in items}
    for kind, listed in items.items():
        for index, item in enumerate(listed):
            with naming(kind, index):
                results[kind].append(function(item))
    return results


def _cache_key(media: Media, cache_scope: bytes) -> bytes:
    """Hashes the encoder's input, so that one picture has one cache entry whatever its file format."""
    shapes = [(piece.tiles.shape, piece.info) for piece in media.pieces]
    digest = hashlib.sha256(cache_scope + repr((media.kind, media.grid, shapes)).encode())
    for piece in media.pieces:
        digest.update(piece.tiles.data)
    return digest.digest()


@contextmanager
def _preprocessing_errors(extent: Extent) -> Iterator[None]:
    """Turns the errors that extreme sizes or settings cause in a family's code into a `RequestError`."""
    try:
        yield
    except RequestError:
        raise
    except (ArithmeticError, ValueError, OSError) as error:
        what = f"an item of {extent.width} x {extent.height} pixels" if extent.width else "the audio"
        raise RequestError(f"{what} cannot be prepared ({error}); crop or resize it") from error
