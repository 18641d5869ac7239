"""Turns images into `Media`, once for each distinct picture."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from hpu_mm.errors import RequestError
from hpu_mm.inputs.images import load_image
from hpu_mm.models.protocol import ImageInput
from hpu_mm.request import Media


class MediaLoader:
    def __init__(self, images: ImageInput, most_tiles: int, allowed_folder: str | None) -> None:
        self._images, self._most_tiles, self._allowed_folder = images, most_tiles, allowed_folder
        # Requests that are alive together share an item's tiles. The last one to go frees them.
        self._alive: WeakValueDictionary[bytes, Media] = WeakValueDictionary()

    def load(self, source: Any, settings: Mapping[str, Any]) -> Media:
        image = load_image(source, self._allowed_folder)
        digest = hashlib.sha256(json.dumps([image.size, dict(settings)], default=repr).encode())
        digest.update(image.tobytes())
        key = digest.digest()
        if media := self._alive.get(key):
            return media
        try:
            media = self._images.prepare(image, key, settings)
        except RequestError:
            raise
        except Exception as error:  # the processor is the reference's, and has limits of its own
            raise RequestError(
                f"its {image.width} x {image.height} pixels cannot be prepared ({error}); crop or resize it"
            ) from error
        if media.num_pages > self._most_tiles:
            raise RequestError(
                f"with these mm_processor_kwargs it has {media.num_pages} tiles, but the engine was sized "
                f"for {self._most_tiles}; give them to the engine too"
            )
        self._alive[key] = media
        return media
