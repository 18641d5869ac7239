"""A PDF or a TIFF as its pages, each of which is an image."""

import json
import math
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image

from hpu_mm import env
from hpu_mm.config import EngineConfig
from hpu_mm.errors import ComputeError, RequestError
from hpu_mm.media import Extent
from hpu_mm.multimodal.images import ImageSource, page_directories
from hpu_mm.multimodal.pools import JobCost, raise_if_cancelled
from hpu_mm.multimodal.sources import MediaFile, Url
from hpu_mm.utils.validation import brief

_READER = str(Path(__file__).with_name("pdf_reader.py"))
_NEEDS_PASSWORD = 3  # these two are the reader's exit statuses
_LACKS_FONT = 4
_PIXELS_PER_POINT = 2  # 144 dpi
_MAX_PAGE_PIXELS = 2**23
_MAX_PAGE_SIDE = 2**13
_CPU_SECONDS = 10
_WALL_SECONDS = 60
_READER_BYTES = 2**29  # beside two copies of the file
_POLL_SECONDS = 0.05
# Of a reader's process. No header tells what a page takes, so it always counts as large.
READING_COST = JobCost(_READER_BYTES // 8, 2**30)


@dataclass(frozen=True, eq=False)
class Page:
    file: MediaFile
    index: int
    extent: Extent
    cost: JobCost
    decode: Callable[[], Image.Image]

    def identity(self) -> Iterator[bytes]:
        yield b"page %d" % self.index
        yield self.file.digest


class Documents:
    """Those of one request. Their pages count against its limit on images before any is read."""

    def __init__(self, config: EngineConfig, max_images: int | None) -> None:
        self._config = config
        self._max_images = max_images
        self._pages = 0

    def pages_of(self, source: Any) -> list[Any]:
        """Any other image is its own only page."""
        if self._max_images is None:
            raise RequestError("this model takes no images, and so no documents; send only text")
        if isinstance(source, Url) and source.is_remote:
            raise RequestError("a document is not downloaded; send its content as file_data")
        if (file := MediaFile.of(source, self._config)) is None:
            raise RequestError("its file_data must be a data URL, bytes or a path")
        room = self._max_images - self._pages
        if file.is_pdf:
            pdf = _Pdf(file)
            listed = json.loads(pdf.read(room))
            self._count(listed["count"], str(listed["count"]))
            return [self._pdf_page(pdf, index, *size) for index, size in enumerate(listed["sizes"])]
        directories = page_directories(file, room + 1)
        self._count(len(directories), f"at least {len(directories)}")
        if len(directories) == 1:
            return [file.content]
        images = {offset: ImageSource(file.content, self._config, offset) for offset in directories}
        return [Page(file, offset, x.extent, x.cost, x.decode) for offset, x in images.items()]

    def _count(self, pages: int, in_words: str) -> None:
        if not pages:
            raise RequestError("its PDF has no pages; send a complete file")
        self._pages += pages
        if self._pages > (self._max_images or 0):
            raise RequestError(
                f"its document has {in_words} pages, and the limit is {self._max_images} images in a prompt; "
                "send fewer, or raise limit_mm_per_prompt"
            )

    def _pdf_page(self, pdf: "_Pdf", index: int, width: float, height: float) -> Page:
        if not (0 < width < math.inf and 0 < height < math.inf):
            raise RequestError(f"page {index + 1} of its PDF has no size; save the file again")
        max_pixels = min(_MAX_PAGE_PIXELS, self._config.max_image_pixels)
        scale = min(
            _PIXELS_PER_POINT, math.sqrt(max_pixels / (width * height)), _MAX_PAGE_SIDE / max(width, height)
        )
        size = max(1, int(width * scale)), max(1, int(height * scale))
        return Page(pdf.file, index, Extent(*size), READING_COST, partial(pdf.render, index, size))


class _Pdf:
    """Each call starts a reader, which takes from the file only the parts that it needs."""

    def __init__(self, file: MediaFile) -> None:
        self.file = file

    def render(self, index: int, size: tuple[int, int]) -> Image.Image:
        return Image.frombytes("RGB", size, self.read(0, index, *size))

    def read(self, *arguments: int) -> bytes:
        limits = (_CPU_SECONDS, _READER_BYTES + 2 * self.file.size)
        is_on_disk = isinstance(self.file.content, Path)
        with (
            self.file.open() if is_on_disk else nullcontext(self._copy) as content,
            subprocess.Popen(
                [sys.executable, _READER, *map(str, (*limits, *arguments))],
                stdin=content,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=env.child_environment(),
            ) as process,
        ):
            output = _output_of(process)
        if process.returncode == _NEEDS_PASSWORD:
            raise RequestError("its PDF needs a password; save it without one")
        if process.returncode == _LACKS_FONT:
            font = brief(output.decode(errors="replace"))
            raise RequestError(
                f"page {arguments[1] + 1} of its PDF needs the font {font}, which it does not embed; "
                "embed it, or install fonts for its script on this host, such as fonts-noto-cjk"
            )
        if process.returncode < 0:
            raise RequestError(
                "its PDF takes too much time or memory to read; print it to a new PDF, or to images"
            )
        if process.returncode:
            raise RequestError("its PDF cannot be read; send a complete file")
        return output

    @cached_property
    def _copy(self) -> BinaryIO:
        """One temporary file serves all the pages of a PDF that came as bytes."""
        try:
            with ExitStack() as cleanup, self.file.open() as opened:
                copy = cleanup.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(opened, copy)
                copy.flush()
                weakref.finalize(self, cleanup.pop_all().close)
        except OSError as error:
            raise ComputeError(
                f"its PDF cannot be copied to a temporary file: {error.strerror}; "
                "free disk space, or set TMPDIR"
            ) from error
        return copy


def _output_of(process: "subprocess.Popen[bytes]") -> bytes:
    """The process ends with the request."""
    try:
        for _ in range(int(_WALL_SECONDS / _POLL_SECONDS)):
            raise_if_cancelled()
            with suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=_POLL_SECONDS)[0]
        return b""
    finally:
        process.kill()
