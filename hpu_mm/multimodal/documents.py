"""This module splits a PDF or a multi-page TIFF into pages, each of which enters the prompt as an image."""

import json
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from PIL import Image

from hpu_mm.config import EngineConfig
from hpu_mm.errors import RequestError
from hpu_mm.media import Extent
from hpu_mm.multimodal.decoder_process import IsolatedDecoder
from hpu_mm.multimodal.images import OpenedImage, page_offsets
from hpu_mm.multimodal.opened import DecodableMedia
from hpu_mm.multimodal.pools import JobCost
from hpu_mm.multimodal.sources import FileContent, file_digest, is_remote, open_file, resolve_file
from hpu_mm.utils.validation import brief

_PDF_READER = Path(__file__).with_name("pdf_reader.py")
# The PDF reader exits with these two statuses.
_NEEDS_PASSWORD = 3
_LACKS_FONT = 4
_PIXELS_PER_POINT = 2  # This renders pages at 144 dpi.
_MAX_PAGE_PIXELS = 2**23
_MAX_PAGE_SIDE = 2**13
_CPU_SECONDS = 10  # This limits one run of the PDF reader, which lists the pages or renders one of them.
_READER_BYTES = 2**29
# No header tells what a PDF page costs to render, so every run of the PDF reader counts as a large job.
READING_COST = JobCost(_READER_BYTES // 8, 2**30)


class Page(DecodableMedia):
    """A page is one image of a document. Its size is known, and it is rendered only when it is decoded."""

    kind = "image"
    is_resampled = True

    def __init__(
        self,
        document_digest: Callable[[], bytes],
        position: int,
        extent: Extent,
        cost: JobCost,
        render: Callable[[], Image.Image],
    ) -> None:
        self._document_digest = document_digest
        self._position = position  # This is the page's index in a PDF, or its file offset in a TIFF.
        self.extent = extent
        self.cost = cost
        self._render = render

    def identity(self) -> Iterator[bytes]:
        yield b"page %d" % self._position
        yield self._document_digest()

    def decode(self) -> Image.Image:
        return self._render()


class Documents:
    """This class opens one request's documents, and counts their pages against the limit on images."""

    def __init__(self, config: EngineConfig, max_images: int | None) -> None:
        self._config = config
        self._max_images = max_images
        self._num_pages = 0

    def pages_of(self, source: Any) -> list[Any]:
        """Returns a document's pages without rendering any, and counts them against the limit on images.

        A PDF or a multi-page TIFF gives a `Page` for each page, and any other image gives its file, unopened.
        It raises `RequestError` for an http: or https: URL, and once the request has too many pages.
        """
        if self._max_images is None:
            raise RequestError("this model takes no images, and so no documents; send only text")
        if is_remote(source):
            raise RequestError("a document is not downloaded from a URL; send its content as file_data")
        if (file := resolve_file(source, self._config)) is None:
            raise RequestError("a document's file_data must be a data URL, bytes or a path")
        room = self._max_images - self._num_pages
        digest = cache(partial(file_digest, file))  # The file is hashed once for all of its pages.
        if _is_pdf(file):
            reader = IsolatedDecoder(_PDF_READER, file)
            listed = json.loads(_run_pdf_reader(reader, room))
            self._count_pages(listed["count"], str(listed["count"]))
            sizes = [self._pdf_page_size(index, *points) for index, points in enumerate(listed["sizes"])]
            return [
                Page(digest, index, Extent(*size), READING_COST, partial(_render_page, reader, index, size))
                for index, size in enumerate(sizes)
            ]
        offsets = page_offsets(file, room + 1)
        self._count_pages(len(offsets), f"at least {len(offsets)}")
        if len(offsets) == 1:
            return [file]
        images = {offset: OpenedImage(file, self._config, offset) for offset in offsets}
        return [Page(digest, offset, page.extent, page.cost, page.decode) for offset, page in images.items()]

    def _count_pages(self, count: int, count_in_words: str) -> None:
        if not count:
            raise RequestError("the PDF has no pages; send a complete file")
        self._num_pages += count
        if self._num_pages > (self._max_images or 0):
            raise RequestError(
                f"the document has {count_in_words} pages, and the limit is {self._max_images} images in a "
                "prompt; send fewer pages, or raise limit_mm_per_prompt"
            )

    def _pdf_page_size(self, index: int, width: float, height: float) -> tuple[int, int]:
        """Converts a PDF page's size from points to pixels, at a lower resolution if the page is huge."""
        if not (0 < width < math.inf and 0 < height < math.inf):
            raise RequestError(f"page {index + 1} of the PDF has no size; save the file again")
        max_pixels = min(_MAX_PAGE_PIXELS, self._config.max_image_pixels)
        scale = min(
            _PIXELS_PER_POINT, math.sqrt(max_pixels / (width * height)), _MAX_PAGE_SIDE / max(width, height)
        )
        return max(1, int(width * scale)), max(1, int(height * scale))


def _is_pdf(file: FileContent) -> bool:
    """Returns whether the file is a PDF, whose header viewers accept anywhere in the first kilobyte.

    A zero byte before the header marks the file as an image that only contains the same characters.
    """
    with open_file(file) as reader:
        before, header, _ = reader.read(1024).partition(b"%PDF-")
    return bool(header) and b"\0" not in before


def _render_page(reader: IsolatedDecoder, index: int, size: tuple[int, int]) -> Image.Image:
    return Image.frombytes("RGB", size, _run_pdf_reader(reader, 0, index, *size))


def _run_pdf_reader(reader: IsolatedDecoder, max_pages: int, *page: int) -> bytearray:
    """Runs pdf_reader.py and returns its output, or raises a `RequestError` that says why it failed.

    Without `page`, the output is JSON with the page count and the sizes of the first `max_pages` pages. With
    `page`, which is an index, a width and a height, the output is that page's RGB bytes.
    """
    result = reader.run([max_pages, *page], _CPU_SECONDS, _READER_BYTES)
    if result.status == _NEEDS_PASSWORD:
        raise RequestError("the PDF needs a password; save it without one")
    if result.status == _LACKS_FONT:
        font = brief(result.output.decode(errors="replace"))
        raise RequestError(
            f"page {page[0] + 1} of the PDF needs the font {font}, which the PDF does not embed; "
            "embed the font, or install fonts for its script on this host, such as fonts-noto-cjk"
        )
    if result.was_killed:
        raise RequestError(
            "the PDF takes too much time or memory to read; print it to a new PDF, or to images"
        )
    if result.status:
        raise RequestError("the PDF cannot be read; send a complete file")
    return result.output
