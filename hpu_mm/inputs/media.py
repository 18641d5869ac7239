"""Turns what users pass into `Media`, once for each distinct content."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

from PIL.Image import Image

from hpu_mm.config import EngineConfig
from hpu_mm.contents import Audio, Video
from hpu_mm.errors import RequestError
from hpu_mm.inputs.audio import load_audio
from hpu_mm.inputs.images import load_image
from hpu_mm.inputs.videos import load_video
from hpu_mm.models.protocol import MediaInput
from hpu_mm.request import Media

Content = Image | Video | Audio


class MediaLoader:
    def __init__(self, inputs: Mapping[str, MediaInput], most_tokens: int, config: EngineConfig) -> None:
        self._inputs, self._most_tokens, self._config = inputs, most_tokens, config
        # Requests that are alive together share an item's tiles. The last one to go frees them.
        self._alive: WeakValueDictionary[bytes, Media] = WeakValueDictionary()

    def load(self, kind: str, source: Any, settings: Mapping[str, Any]) -> Media:
        content, digest = self._decode(kind, source, settings), hashlib.sha256()
        description, buffers = _identity(content)
        digest.update(json.dumps([kind, description, dict(settings)], default=repr).encode())
        for buffer in buffers:
            digest.update(buffer)
        key = digest.digest()
        if media := self._alive.get(key):
            return media
        try:
            media = self._inputs[kind].prepare(content, key, settings, self._most_tokens)
        except RequestError:
            raise
        except Exception as error:  # the processor may be the reference's, which has limits of its own
            raise RequestError(
                f"its {description} cannot be prepared ({error}); crop or resize it"
            ) from error
        self._alive[key] = media
        return media

    def _decode(self, kind: str, source: Any, settings: Mapping[str, Any]) -> Content:
        if kind == "video":
            return load_video(source, self._config, {**(self._config.mm_processor_kwargs or {}), **settings})
        if kind == "audio":
            return source if isinstance(source, Audio) else load_audio(source, self._config)
        return load_image(source, self._config)


def _identity(content: Content) -> tuple[str, Iterable[bytes]]:
    if isinstance(content, Audio):
        return f"{len(content.samples)} samples", [content.samples.tobytes()]
    if isinstance(content, Video):
        size, chosen = _identity(content.frames[0])[0], "sampled" if content.sampled else "given"
        return f"{chosen} frames of {size} at {content.fps} fps", (
            frame.tobytes() for frame in content.frames
        )
    return f"{content.width} x {content.height} pixels", [content.tobytes()]
