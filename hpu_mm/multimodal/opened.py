"""This module defines the base classes of media items whose header has been read but not their content."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from hpu_mm.media import Content, Extent
from hpu_mm.multimodal.pools import JobCost


class OpenedMedia:
    """An opened item is an image, a video or a recording whose size and cost are known before decoding."""

    kind: str  # This is "image", "video" or "audio".
    extent = Extent()
    cost: JobCost  # This estimates what decoding the item takes.
    # `is_resampled` is true if the engine chose `extent`, as for a PDF page or a sampled video file.
    is_resampled = False
    # The media loader sets `settings` to the request's mm_processor_kwargs, merged with the item's options.
    settings: Mapping[str, Any]
    max_tokens: int  # The media loader sets this token budget, within which the model family sizes the item.


class DecodableMedia(OpenedMedia, ABC):
    """A decodable item is an image, a video or a short part of a recording that decodes to one model input.

    A whole recording is not one, because it is split into parts that each need a request of their own.
    """

    @abstractmethod
    def identity(self) -> Iterator[bytes]:
        """Yields bytes that identify the item's content, so that equal items are preprocessed only once."""

    @abstractmethod
    def decode(self) -> Content:
        """Decodes the item into an RGB image, a video's frames or a window's audio samples."""
