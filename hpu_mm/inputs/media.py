"""Turns what users pass into `Media`, once for each distinct content."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from hpu_mm.errors import RequestError
from hpu_mm.inputs.images import load_image
from hpu_mm.models.protocol import MediaInput
from hpu_mm.request import Media


class MediaLoader:
    def __init__(
        self, inputs: Mapping[str, MediaInput], most_tokens: int, allowed_folder: str | None
    ) -> None:
        self._inputs, self._most_tokens, self._allowed_folder = inputs, most_tokens, allowed_folder
        # Requests that are alive together share an item's tiles. The last one to go frees them.
        self._alive: WeakValueDictionary[bytes, Media] = WeakValueDictionary()

    def load(self, kind: str, source: Any, settings: Mapping[str, Any]) -> Media:
        image = load_image(source, self._allowed_folder)
        digest = hashlib.sha256(json.dumps([image.size, dict(settings)], default=repr).encode())
        digest.update(image.tobytes())
        key = digest.digest()
        if media := self._alive.get(key):
            return media
        try:
            media = self._inputs[kind].prepare(image, key, settings, self._most_tokens)
        except RequestError:
            raise
        except Exception as error:  # the processor is the reference's, and has limits of its own
            raise RequestError(
                f"its {image.width} x {image.height} pixels cannot be prepared ({error}); crop or resize it"
            ) from error
        self._alive[key] = media
        return media
