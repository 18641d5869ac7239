"""This module decodes an image in any supported format into the upright 8-bit sRGB picture a viewer shows.

When it is run as a script, it is the isolated decoder for images that are too slow for a thread.
"""

import io
import math
import struct
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageFile

from hpu_mm.config import EngineConfig
from hpu_mm.errors import RequestError
from hpu_mm.media import Extent
from hpu_mm.multimodal import tiff
from hpu_mm.multimodal.decoder_process import IsolatedDecoder
from hpu_mm.multimodal.opened import DecodableMedia
from hpu_mm.multimodal.pixels import as_rgb, decode_16_bit_colour, raw_strips
from hpu_mm.multimodal.pools import QUICK_WORK, TOO_SLOW, JobCost, cpu_deadline
from hpu_mm.multimodal.sources import FileContent, file_digest, open_file, resolve_file
from hpu_mm.utils.validation import brief, is_number

pi_heif.register_heif_opener()
Image.init()
# glibc returns freed allocations of this size to the system. Smaller ones stay in each thread's arena, so
# every decoding thread would keep the memory of the largest image that it has decoded.
Image.core.set_block_size(max(2**26, Image.core.get_block_size()))  # type: ignore[attr-defined]
# Pillow opens more formats than these, but it hands some of them to external programs.
_FORMATS = [
    name
    for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")
    if name in Image.OPEN
]
# These decoders hold the GIL throughout, so a large image, whose file may have only 40 bytes, would freeze
# the server's event loop for seconds.
_GIL_HOLDING_FORMATS = ("WEBP", "AVIF")
_MAX_GIL_HOLDING_PIXELS = 2**24
_MIN_CPU_SECONDS = 5
_MIN_PIXELS_PER_SECOND = 2_000_000  # Ordinary files decode over ten times as fast.
_PYTHON_DECODER_SLOWDOWN = 64
_JPEG_SCAN_MARKER = b"\xff\xda"
_JPEG_SCANS_PER_DECODE = 32  # This many scans take about as long as decoding an ordinary JPEG.
_ISOLATED_START_SECONDS = 2  # This is the CPU time that an isolated decoder gets for its imports.
_ISOLATED_BASE_BYTES = 2**30
_ISOLATED_BYTES_PER_PIXEL = 48
_REFUSED = 3  # This is the exit status of an isolated decoder whose output is an error message.
_MAX_PIXEL_ASPECT = 4.5
_FAX_DPI = range(200, 205)
_AVIF_HEADER_BYTES = 2**14
_MAX_SIDE = 2**17  # Resizing takes memory in proportion to the longer side, however thin the image is.
_UPRIGHT = {  # This maps an EXIF orientation to the transpose that undoes it; 5 to 8 swap width and height.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SEND_AS_DOCUMENT = 'send it as a part of type "file", or each page as an image'
_shared_image_lock = threading.RLock()  # Several requests may share one lazily opened PIL image.


class UnknownFormatError(RequestError):
    """A file is in none of the image formats that are read."""


class OpenedImage(DecodableMedia):
    """An opened image has had its header read and checked against the limits, but no pixel decoded.

    It keeps the file and not Pillow's reader, because a parsed header can take far more memory than the
    file, as a PNG's compressed text does.
    """

    kind = "image"

    def __init__(self, source: Any, config: EngineConfig, page_offset: int | None = None) -> None:
        """Reads the header of `source`: a data: or file: URL, a path, bytes, a PIL image or an array.

        In a TIFF of several pages, `page_offset` is the file offset of the wanted page's tag directory.
        Without it, such a file is refused.
        """
        self._max_pixels = config.max_image_pixels
        self._page_offset = page_offset
        with _decoder_errors():
            self._source = resolve_file(source, config) or _image_in_memory(source)
            self._file = self._source if isinstance(self._source, FileContent) else None
            with self._open() as image:
                width, height = image.size
                slowdown = _slowdown(image, self._file)
                self._orientation = _orientation(image)
                aspect = _pixel_aspect(image) if "dpi" in image.info else 1.0
                # A caller who passes a PIL image has already chosen the page.
                is_whole_file = page_offset is None and not isinstance(source, Image.Image)
                if image.format == "TIFF" and is_whole_file and len(tiff.page_offsets(image, 2)) > 1:
                    raise RequestError(f"the file is a TIFF of several pages; {_SEND_AS_DOCUMENT}")
        if self._orientation >= 5:
            aspect = 1 / aspect
            if image.format != "TIFF":  # Pillow already reports the upright size of a TIFF.
                width, height = height, width
        self.extent = Extent(round(width * max(1, 1 / aspect)), round(height * max(1, aspect)))
        if (pixels := self.extent.width * self.extent.height) > self._max_pixels:
            raise _too_many_pixels(self._max_pixels)
        self.cost = JobCost(pixels, pixels * slowdown)
        self._cpu_seconds = _MIN_CPU_SECONDS + pixels / _MIN_PIXELS_PER_SECOND
        self._needs_isolation = (slowdown > 1 and self.cost.work > QUICK_WORK) or (
            image.format in _GIL_HOLDING_FORMATS and pixels > _MAX_GIL_HOLDING_PIXELS
        )

    def identity(self) -> Iterator[bytes]:
        if self._file:
            yield file_digest(self._file)
        else:
            yield from raw_strips(self.decode())

    def decode(self) -> Image.Image:
        """Returns the upright RGB image. A file whose header shows it to be slow is decoded in a process."""
        if self._file and self._needs_isolation:
            return self._decode_isolated(self._file)
        return self._decode_in_thread()

    def _decode_isolated(self, file: FileContent) -> Image.Image:
        result = IsolatedDecoder(__file__, file).run(
            [self._max_pixels],
            cpu_seconds=_ISOLATED_START_SECONDS + math.ceil(self._cpu_seconds),
            memory_bytes=_ISOLATED_BASE_BYTES + _ISOLATED_BYTES_PER_PIXEL * self.cost.memory,
        )
        if result.was_killed:
            raise RequestError(TOO_SLOW)
        if result.status == _REFUSED:
            raise RequestError(result.output.decode(errors="replace"))
        if result.status or len(result.output) != 3 * self.extent.width * self.extent.height:
            raise RequestError("the image cannot be decoded; send a complete image file")
        return Image.frombytes("RGB", self.extent[:2], result.output)

    def _decode_in_thread(self) -> Image.Image:
        file = self._file
        with _decoder_errors():
            with self._open() as image, cpu_deadline(self._cpu_seconds):
                has_16_bit_colour = _has_16_bit_colour(image)
                with nullcontext() if file else _shared_image_lock:
                    if image.format == "TIFF" and getattr(image, "tile", None):
                        tiff.allocate_pixels(image)
                    image.load()
                # Loading can change the orientation: Pillow turns a TIFF, and finds a PNG's trailing EXIF.
                transpose = _UPRIGHT.get(_orientation(image))
            info = image.info
            if file and image.format == "AVIF":
                info = _avif_colours(file) | info
            if file and has_16_bit_colour and _is_dark(image):
                with open_file(file) as reader:
                    content = reader.read()
                if self._page_offset:
                    content = tiff.with_first_page(content, self._page_offset)
                image = decode_16_bit_colour(content, str(image.format).lower())
                transpose = _UPRIGHT.get(self._orientation)
            image = as_rgb(image, info)
            image = image if transpose is None else image.transpose(transpose)
            size = self.extent[:2]  # This differs from the stored size if the stored pixels are not square.
            return (
                image if sorted(image.size) == sorted(size) else image.resize(size, Image.Resampling.BICUBIC)
            )

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        """Yields the source as a PIL image of a permitted size. A file's pixels are not loaded yet."""
        with open_file(self._file) if self._file else nullcontext() as reader:
            if reader:
                image = _read_header(reader)
                if self._page_offset:
                    tiff.seek_page(image, self._page_offset)
            else:
                source: Any = self._source
                image = Image.fromarray(source) if isinstance(source, np.ndarray) else source
            if not 0 < image.width * image.height <= self._max_pixels:
                raise _too_many_pixels(self._max_pixels)
            if hasattr(image, "tag_v2"):
                tiff.check_tile_size(image)
            if max(image.size) > _MAX_SIDE:
                raise RequestError(f"a side has over {_MAX_SIDE:,} pixels; resize the image")
            yield image


class ResizedImage(DecodableMedia):
    """A resized image wraps an opened image, and scales it to the size that the request asks for.

    It applies a low `detail`, and options such as `max_pixels` if the model's preprocessing takes none.
    """

    kind = "image"
    is_resampled = True
    _MAX_PIXELS = 2**27

    def __init__(self, image: DecodableMedia, limits: Mapping[str, Any]) -> None:
        """Computes the new size from min_pixels, max_pixels, resized_width and resized_height in `limits`."""
        for name, value in limits.items():
            if not (is_number(value) and 1 <= value < 2**53):
                raise RequestError(f"{name} must be a positive number, not {brief(value)}")
        width = limits.get("resized_width", image.extent.width)
        height = limits.get("resized_height", image.extent.height)
        pixels = min(max(width * height, limits.get("min_pixels", 1)), limits.get("max_pixels", math.inf))
        scale = math.sqrt(pixels / (width * height))
        self.extent = Extent(max(1, int(width * scale)), max(1, int(height * scale)))
        if self.extent != image.extent and max(pixels, max(self.extent[:2]) ** 2 / 64) > self._MAX_PIXELS:
            raise RequestError(
                f"the image cannot be resized to {self.extent.width} x {self.extent.height}; "
                "ask for a smaller size"
            )
        self.cost = JobCost(image.cost.memory + int(pixels))
        self._image = image

    def identity(self) -> Iterator[bytes]:
        return self._image.identity()

    def decode(self) -> Image.Image:
        image = self._image.decode()
        assert isinstance(image, Image.Image)
        return image.resize(self.extent[:2], Image.Resampling.BICUBIC)


def page_offsets(file: FileContent, max_pages: int) -> list[int]:
    """Returns the file offsets of an image's first `max_pages` pages, with 0 standing for the first page.

    Only a TIFF can have more than one page.
    """
    with _decoder_errors(), open_file(file) as reader:
        image = _read_header(reader)
        return tiff.page_offsets(image, max_pages) if image.format == "TIFF" else [0]


def _too_many_pixels(limit: int) -> RequestError:
    return RequestError(
        f"the image must have from 1 to {limit:,} pixels; resize it, or raise max_image_pixels"
    )


@contextmanager
def _decoder_errors() -> Iterator[None]:
    """Turns any exception from Pillow into a `RequestError`."""
    try:
        yield
    except RequestError:
        raise
    except Image.DecompressionBombError as error:  # The WebP and GIF readers apply Pillow's global limit.
        raise RequestError("the image has too many pixels; resize it") from error
    except Exception as error:  # Pillow's decoders raise many types of exception.
        raise RequestError(f"the image cannot be decoded ({error}); send a complete image file") from error


def _image_in_memory(source: Any) -> Image.Image | np.ndarray | bytes:
    """Checks a PIL image, an array or a tensor, and returns it in a form that `OpenedImage` can open."""
    if isinstance(source, Image.Image):
        return _unloaded_file(source) or source
    if hasattr(source, "detach"):  # The source is a torch tensor.
        source = source.detach().cpu().numpy()
    if not isinstance(source, np.ndarray):
        raise RequestError(
            f"the image has the type {type(source).__name__}; "
            "pass a PIL image, an array, bytes, a path or a URL"
        )
    if source.ndim == 3 and source.shape[2] not in (3, 4) and len(source) == 3:  # The channels come first.
        source = source.transpose(1, 2, 0)
    if source.dtype != np.uint8 or not (source.ndim == 2 or source.shape[2:] in ((3,), (4,))):
        raise RequestError("an image array must be uint8, of [height, width] or [height, width, 3 or 4]")
    return source


def _unloaded_file(image: Image.Image) -> bytes | None:
    """Returns the file behind a lazily opened PIL image, or None if the caller has loaded or edited it.

    Loading the caller's object would keep the pixels alive for as long as the caller holds that object.
    """
    with _shared_image_lock:
        if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None:
            return None
        # `seek` changes `tell()` and `draft` sets `decoderconfig`, and the file alone records neither.
        if image.format not in _FORMATS or image.tell() or image.decoderconfig:
            return None
        position = image.fp.tell()
        image.fp.seek(0)
        content = image.fp.read()
        image.fp.seek(position)
        stored = _read_header(io.BytesIO(content))
        is_edited = _orientation(stored) != _orientation(image) or stored.info != image.info
    return None if is_edited else content


def _read_header(reader: BinaryIO) -> Image.Image:
    """Opens an image like `Image.open`, but without the pixel limit that only a global setting can lift."""
    prefix = reader.read(16)
    for name in _FORMATS:
        factory, accepts = Image.OPEN[name]
        if accepts is None or accepts(prefix) is True:
            reader.seek(0)
            # Pillow's readers raise these exceptions for a file in another format.
            with suppress(SyntaxError, IndexError, TypeError, struct.error):
                return factory(reader, "")
    if prefix.startswith(b"%PDF-"):
        raise RequestError(f"the file is a PDF; {_SEND_AS_DOCUMENT}")
    raise UnknownFormatError(f"the image is not in a supported format; convert it to {', '.join(_FORMATS)}")


def _slowdown(image: Any, file: FileContent | None) -> int:
    """Estimates how many times longer an image takes to decode than an ordinary file of as many pixels."""
    for tile in getattr(image, "tile", ()):
        if tile[0] in Image.DECODERS:  # Pillow lists the decoders that are written in Python there.
            return _PYTHON_DECODER_SLOWDOWN
    if not file or image.format not in ("JPEG", "MPO"):
        return 1
    # Each scan of a progressive JPEG passes over all the pixels, and it may take only 50 bytes of the file.
    with open_file(file) as reader:
        scans = sum(chunk.count(_JPEG_SCAN_MARKER) for chunk in iter(partial(reader.read, 2**20), b""))
    return 1 + scans // _JPEG_SCANS_PER_DECODE


def _pixel_aspect(image: Image.Image) -> float:
    """Returns the height of a stored pixel divided by its width, which is about 2 for a fax at 204 x 98 dpi.

    Outside TIFF, only a fax's resolution counts, because programs write other resolutions that no viewer
    follows. An image that the caller has edited still has its file's resolution, but no format, and counts
    as having square pixels.
    """
    across, down = map(float, image.info["dpi"] or (1, 1))
    ratio = across / down if across > 0 and down > 0 else 1.0
    is_fax = image.format and any(round(dpi) in _FAX_DPI for dpi in (across, down) if math.isfinite(dpi))
    least = 1.02 if image.format == "TIFF" else 1.5 if is_fax else math.inf
    return ratio if least <= max(ratio, 1 / ratio) <= _MAX_PIXEL_ASPECT else 1.0


def _avif_colours(file: FileContent) -> dict[str, Any]:
    """Reads the colour primaries and the transfer function of an AVIF file, which Pillow does not report."""
    with open_file(file) as reader:
        _, found, codes = reader.read(_AVIF_HEADER_BYTES).partition(b"colrnclx")
    names = "color_primaries", "transfer_characteristics"
    return {"nclx_profile": dict(zip(names, struct.unpack_from(">2H", codes), strict=True))} if found else {}


def _has_16_bit_colour(image: Any) -> bool:
    """Returns whether an unloaded image stores 16 bits per colour channel. Loading discards that fact."""
    return image.mode in ("RGB", "RGBA") and any(
        ";16" in str(tile[3]) or (image.format == "PPM" and tile[3][-1] == 65535)
        for tile in getattr(image, "tile", ())
    )


def _is_dark(image: Any) -> bool:
    """Returns whether a loaded 16-bit image is so dark that its samples probably use 14 bits or fewer."""
    return image.format in ("PNG", "TIFF", "PPM") and max(high for _, high in image.getextrema()[:3]) < 64


def _orientation(image: Image.Image) -> int:
    """Returns an image's EXIF orientation, from 1 to 8, without decoding the image."""
    with _shared_image_lock:
        # The PNG class overrides `getexif` with a method that decodes the whole image.
        found = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return found if found in _UPRIGHT else 1


def _isolated_main(max_pixels: int) -> int:
    """Decodes the image file on standard input, and writes RGB bytes or an error to standard output."""
    config = EngineConfig(model="-", max_image_pixels=max_pixels, max_media_bytes=sys.maxsize)
    sys.stdin.buffer.seek(0)
    try:
        image = OpenedImage(sys.stdin.buffer.read(), config)._decode_in_thread()
    except RequestError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        return _REFUSED
    sys.stdout.buffer.writelines(raw_strips(image))
    return 0


if __name__ == "__main__":
    sys.exit(_isolated_main(int(sys.argv[1])))
