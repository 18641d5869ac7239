"""This module opens what a `file` part holds: a PDF's or a TIFF's pages as images, a picture, or text."""

import json
import math
import mimetypes
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from hpu_mm.config import EngineConfig
from hpu_mm.errors import USE_TRUNCATION, RequestError
from hpu_mm.media import Extent
from hpu_mm.multimodal.decoder_process import IsolatedDecoder
from hpu_mm.multimodal.images import OpenedImage, UnknownFormatError, page_offsets
from hpu_mm.multimodal.opened import DecodableMedia
from hpu_mm.multimodal.pools import JobCost, cpu_deadline
from hpu_mm.multimodal.sources import (
    FileContent,
    file_digest,
    is_remote,
    kind_of,
    open_file,
    resolve_file,
    url_scheme,
)
from hpu_mm.utils.files import decode_text, without_byte_order_mark
from hpu_mm.utils.page_ranges import ALL_PAGES, MAX_PAGES, PageRanges
from hpu_mm.utils.validation import brief

_PDF_READER = Path(__file__).with_name("pdf_reader.py")
# The PDF reader exits with these two statuses.
_NEEDS_PASSWORD = 3
_LACKS_FONT = 4
_COUNT_MANY = -1  # This argument makes the PDF reader count the pages of a list of files.
_PIXELS_PER_POINT = 2  # This renders pages at 144 dpi.
_MAX_PAGE_PIXELS = 2**23
_MAX_PAGE_SIDE = 2**13
_CPU_SECONDS = 10  # This limits one run of the PDF reader, which lists the pages or renders one of them.
_READER_BYTES = 2**29
# No header tells what a PDF page costs to render, so every run of the PDF reader counts as a large job.
READING_COST = JobCost(_READER_BYTES // 8, 2**30)
FEWER_PAGES = 'choose fewer pages with the file part\'s "pages"'  # The commands put their flags in its place.
_CACHED_DOCUMENTS = 16
_SETTLING_SECONDS = 2  # No file system has coarser timestamps than this.
_HEAD_BYTES = 4096
_CONTROL_BYTE = re.compile(rb"[\x00-\x06]")  # Binary files have these, and text files never do.
_NETPBM_HEADER = re.compile(rb"P[1-6f]\s+[#\d]")


class Page(DecodableMedia):
    """A page is one image of a document. Its size is known, and it is rendered only when it is decoded."""

    kind = "image"
    is_resampled = True

    def __init__(
        self,
        document_identity: Callable[[], bytes],
        position: int,
        extent: Extent,
        cost: JobCost,
        render: Callable[[], Image.Image],
    ) -> None:
        self._document_identity = document_identity
        self._position = position  # This is the page's index in a PDF, or its file offset in a TIFF.
        self.extent = extent
        self.cost = cost
        self._render = render

    def identity(self) -> Iterator[bytes]:
        yield b"page %d" % self._position
        yield self._document_identity()

    def decode(self) -> Image.Image:
        return self._render()


class TextFile(NamedTuple):
    """A text file has not been decoded yet, so that its size can be checked first."""

    file: FileContent

    @property
    def size(self) -> int:
        return len(self.file) if isinstance(self.file, bytes) else self.file.stat().st_size

    def read(self) -> str:
        with open_file(self.file) as reader:
            return decode_text(reader.read())


class _Contents(NamedTuple):
    """The contents of a document say how many pages it has, and where the first of them are."""

    num_pages: int  # For a TIFF, this counts only as far as the pages were listed.
    sizes: Sequence[Sequence[float]] = ()  # the width and height of a PDF's pages, in points
    offsets: Sequence[int] = ()  # the file offsets of an image's pages


@dataclass(frozen=True)
class UnopenedDocument:
    """An unopened document is a file with pages, which have not been counted yet."""

    # This returns as many of the last pages as a prompt may have, and the number of pages before them.
    last_pages: Callable[[], tuple[list[Any], int]]


class Documents:
    """This class opens one request's documents, and counts their pages against the limit on images."""

    def __init__(self, config: EngineConfig, max_images: int | None, can_truncate: bool = False) -> None:
        self._config = config
        self._max_images = max_images
        self._can_truncate = can_truncate  # True if the setting `truncation` would drop earlier documents
        self._num_pages = 0

    def pages_of(self, source: Any, pages: PageRanges | None = None, filename: str = "") -> list[Any]:
        """Returns the chosen pages of a document, without rendering any. By default, all are chosen.

        A PDF or a multi-page TIFF gives a `Page` for each page. Any other image gives its file, unopened,
        and text gives a `TextFile`; both count as page 1. It raises `RequestError` for an http: or https:
        URL, for a page that the document lacks, and once the request has too many pages.
        """
        file = self._file_of(source)
        if _is_text(file, _declared_kind(source, filename)):
            _chosen(pages, 1)
            return [TextFile(file)]
        if self._max_images is None:
            raise RequestError("this model takes no images, and so no documents; send only text")
        version = _version_of(file)
        max_pages = MAX_PAGES + 1 if pages else self._max_images - self._num_pages + 1
        contents = _cached_contents(file, version, max_pages) if version else _contents(file, max_pages)
        chosen = _chosen(pages, contents.num_pages)
        can_truncate = self._can_truncate and self._num_pages > 0
        self._num_pages += len(chosen)
        if self._num_pages > self._max_images:
            size = "the document has" + " at least" * (not pages and len(contents.offsets) == max_pages)
            fix = FEWER_PAGES + f", {USE_TRUNCATION}" * can_truncate
            raise RequestError(
                f"{'the choice has' if pages else size} {len(chosen)} pages, and the limit is "
                f"{self._max_images} images in a prompt; {fix}, or raise limit_mm_per_prompt"
            )
        return self._pages(file, version, contents, list(chosen))

    def unopened(self, source: Any, pages: PageRanges | None = None, filename: str = "") -> list[Any]:
        """Does what `pages_of` does, but gives one `UnopenedDocument` in place of any pages.

        A file is looked at only if neither its name nor its media type says that it is not text.
        """
        if not (max_images := self._max_images):
            return self.pages_of(source, pages, filename)
        if (kind := _declared_kind(source, filename)) in ("text", ""):
            source = self._file_of(source)
            if _is_text(source, kind):
                _chosen(pages, 1)
                return [TextFile(source)]

        def last_pages() -> tuple[list[Any], int]:
            version = _version_of(file := self._file_of(source))
            most = MAX_PAGES + 1
            contents = _cached_contents(file, version, most) if version else _contents(file, most)
            chosen = list(_chosen(pages or ALL_PAGES, contents.num_pages))
            kept = chosen[-max_images:]
            return self._pages(file, version, contents, kept), len(chosen) - len(kept)

        return [UnopenedDocument(last_pages)]

    def _file_of(self, source: Any) -> FileContent:
        if is_remote(source):
            raise RequestError("a document is not downloaded from a URL; send its content as file_data")
        if (file := resolve_file(source, self._config)) is None:
            raise RequestError("a document's file_data must be a data URL, bytes or a path")
        return file

    def _pages(
        self, file: FileContent, version: bytes | None, contents: _Contents, chosen: Sequence[int]
    ) -> list[Any]:
        if len(contents.offsets) == 1:
            return [file]
        # A file on disk is known by its version, because hashing it for each page would take quadratic time.
        identity = cache(lambda: version or file_digest(file))
        if contents.offsets:
            offsets = [contents.offsets[page - 1] for page in chosen]
            images = [(offset, OpenedImage(file, self._config, offset)) for offset in offsets]
            return [Page(identity, offset, page.extent, page.cost, page.decode) for offset, page in images]
        reader = IsolatedDecoder(_PDF_READER, file)
        sizes = {page - 1: self._pdf_page_size(page - 1, *contents.sizes[page - 1]) for page in chosen}
        return [
            Page(identity, index, Extent(*size), READING_COST, partial(_render_page, reader, index, size))
            for index, size in sizes.items()
        ]

    def _pdf_page_size(self, index: int, width: float, height: float) -> tuple[int, int]:
        """Converts a PDF page's size from points to pixels, at a lower resolution if the page is huge."""
        if not (0 < width < math.inf and 0 < height < math.inf):
            raise RequestError(f"page {index + 1} of the PDF has no size; save the file again")
        max_pixels = min(_MAX_PAGE_PIXELS, self._config.max_image_pixels)
        scale = min(
            _PIXELS_PER_POINT, math.sqrt(max_pixels / (width * height)), _MAX_PAGE_SIDE / max(width, height)
        )
        return max(1, int(width * scale)), max(1, int(height * scale))


def count_pages(paths: Sequence[Path], config: EngineConfig) -> list[int | RequestError]:
    """Returns how many pages each local file has, or the error that a request for any of them would get."""
    pdfs = []
    for path in paths:
        with suppress(RequestError):
            if path.is_file() and _is_pdf(path):
                pdfs.append(path)
    counted: dict[Path, int] = {}
    if len(pdfs) > 1:  # One process counts them all. A PDF at which it fails is then opened alone.
        reader = IsolatedDecoder(_PDF_READER, json.dumps(list(map(str, pdfs))).encode())
        output = reader.run([_COUNT_MANY], _CPU_SECONDS, _READER_BYTES).output
        counted = dict(zip(pdfs, map(int, output.split()), strict=False))

    def count(path: Path) -> int | RequestError:
        try:
            resolve_file(path, config)
            if _is_text(path, kind_of(path)):
                return 1
            return len(_chosen(ALL_PAGES, counted.get(path) or _contents(path, MAX_PAGES + 1).num_pages))
        except RequestError as error:
            return type(error)(str(error))  # Without its traceback, the error keeps no decoder alive.

    return list(map(count, paths))


def _chosen(pages: PageRanges | None, count: int) -> PageRanges:
    """Returns the pages to read of a document with `count` pages, and raises if it lacks any of `pages`."""
    if not count:
        raise RequestError("the PDF has no pages; send a complete file")
    if pages is None:
        return PageRanges(((1, count),))
    if count > MAX_PAGES:
        raise RequestError(f"the document has over {MAX_PAGES:,} pages; split it into several files")
    if pages.exceeds(count):
        raise RequestError(
            f"the file ends at page {count}, so it lacks some of the pages {brief(str(pages))}"
        )
    return pages.within(count)


def _contents(file: FileContent, max_pages: int) -> _Contents:
    """Lists a document's first `max_pages` pages."""
    if _is_pdf(file):
        listed = json.loads(_run_pdf_reader(IsolatedDecoder(_PDF_READER, file), max_pages))
        return _Contents(listed["count"], sizes=listed["sizes"])
    try:
        with cpu_deadline(_CPU_SECONDS):
            offsets = page_offsets(file, max_pages)
    except UnknownFormatError:
        raise RequestError(
            "the file is not in a supported format; save it as a PDF, as a picture such as a PNG or a JPEG, "
            "or as plain text in UTF-8"
        ) from None
    return _Contents(len(offsets), offsets=offsets)


@lru_cache(_CACHED_DOCUMENTS)
def _cached_contents(file: Path, version: bytes, max_pages: int) -> _Contents:
    """Lists the pages of one version of a file only once, however many requests ask for one of them."""
    return _contents(file, max_pages)


def _version_of(file: FileContent) -> bytes | None:
    """Returns bytes that change whenever a file on disk does, or None if its timestamps cannot show that.

    As in Git's index, a file that has only just changed is not trusted, since timestamps may be coarse.
    """
    with suppress(OSError):
        if isinstance(file, Path) and abs(time.time() - (status := file.stat()).st_ctime) > _SETTLING_SECONDS:
            fields = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            return repr(fields).encode()
    return None


def _declared_kind(source: Any, filename: str) -> str:
    """Returns the kind of file that a name or a data URL's media type declares, or "" if neither does."""
    if isinstance(source, str) and url_scheme(source) == "data":
        media_type = source[len("data:") : _HEAD_BYTES].partition(";")[0].lower()
        return kind_of(filename) or kind_of(f"file{mimetypes.guess_extension(media_type) or ''}")
    return kind_of(source if isinstance(source, str | Path) else filename)


def _is_text(file: FileContent, declared_kind: str) -> bool:
    """Tells whether a file holds text. A damaged file that is declared as media stays an error."""
    if declared_kind not in ("text", ""):
        return False
    with open_file(file) as reader:
        head = reader.read(_HEAD_BYTES)
    if without_byte_order_mark(head) != head:  # UTF-16 has zero bytes, and so is known only by its mark.
        return b"%PDF-" not in head[:8]
    if head.startswith(b"%PDF-") or _CONTROL_BYTE.search(head):
        return False
    # Of the formats that are read, only these two may begin with nothing but text.
    return declared_kind == "text" or not (_is_pdf(file) or _NETPBM_HEADER.match(head))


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
