"""Any image that users have, as the upright 8-bit sRGB picture that a viewer shows."""

import io
import math
import struct
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from subprocess import PIPE
from typing import Any, BinaryIO

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageFile

from hpu_mm import env
from hpu_mm.config import EngineConfig
from hpu_mm.errors import RequestError
from hpu_mm.media import Extent
from hpu_mm.multimodal.pixels import as_rgb, deep_colour, raw_strips, strip_boxes
from hpu_mm.multimodal.pools import JobCost, cpu_limit
from hpu_mm.multimodal.sources import MediaFile

pi_heif.register_heif_opener()
Image.init()
# glibc maps blocks this large afresh. Smaller ones stay in each thread's arena, and are zeroed under the GIL.
Image.core.set_block_size(max(2**26, Image.core.get_block_size()))  # type: ignore[attr-defined]
# Pillow opens more, but hands some of those to outside programs.
_FORMATS = [
    name
    for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")
    if name in Image.OPEN
]
_DECODED_UNDER_THE_GIL = ("WEBP", "AVIF")  # so a large one, which may be 40 bytes, gets a process
_QUICK_PIXELS = 2**24
_MIN_CPU_SECONDS = 5
_MIN_PIXELS_A_SECOND = 2_000_000  # ordinary files decode over ten times as fast
_MAX_STRETCH = 4.5
_FAX_DPI = range(200, 205)
_AVIF_HEADER_BYTES = 2**14
_MAX_TIFF_PREVIEWS = 32
_TIFF_PREVIEW_OR_MASK = 0b101
_MAX_SIDE = 2**17  # resizing takes memory by the side, however thin the image
_UPRIGHT = {  # by EXIF orientation; from 5 on, the sides swap
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AS_A_DOCUMENT = 'send it as a part of type "file", or each page as an image'
_callers_files = threading.RLock()  # several requests may share one lazily opened PIL image


class ImageSource:
    """Reads only the header. `source` is a PIL image, an array, a file's content, a path or a URL."""

    def __init__(self, source: Any, config: EngineConfig, directory: int | None = None) -> None:
        """In a TIFF of several pages, `directory` is the file offset of the page's tags."""
        self._max_pixels = config.max_image_pixels
        self._directory = directory
        with _explained():
            self._source = _normalized(source, config)
            with self._opened() as image:
                width, height = image.size
                passes = _passes(image, self._source)
                self._orientation = _orientation(image)
                is_turned = image.format != "TIFF" and self._orientation >= 5  # a TIFF's size is upright
                stretch = _stretch(image)
                # With a PIL image, the caller has chosen the page.
                is_whole_file = directory is None and not isinstance(source, Image.Image)
                if is_whole_file and len(_page_directories(image, 2)) > 1:
                    raise RequestError(f"it is a TIFF of several pages; {_AS_A_DOCUMENT}")
        self._blocks_the_gil = image.format in _DECODED_UNDER_THE_GIL and width * height > _QUICK_PIXELS
        width, height = (height, width) if is_turned else (width, height)
        stretch = 1 / stretch if self._orientation >= 5 else stretch
        self.extent = Extent(round(width * max(1, 1 / stretch)), round(height * max(1, stretch)))
        if (pixels := self.extent.width * self.extent.height) > self._max_pixels:
            raise _too_many_pixels(self._max_pixels)
        self.cost = JobCost(pixels, pixels * passes)

    def identity(self) -> Iterator[bytes]:
        if isinstance(self._source, MediaFile):
            yield self._source.digest
        else:
            yield from raw_strips(self.decode())

    def decode(self) -> Image.Image:
        if isinstance(self._source, MediaFile) and self._blocks_the_gil:
            return self._decode_elsewhere(self._source)
        return self._decode_here()

    def _decode_elsewhere(self, file: MediaFile) -> Image.Image:
        with file.open() as opened:
            content = opened.read()
        command = [sys.executable, "-m", __name__, str(self._max_pixels)]
        with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=env.child_environment()) as process:
            assert process.stdin is not None
            assert process.stdout is not None
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(content)
            result = Image.new("RGB", self.extent[:2], None)
            for box in strip_boxes(result.size):
                size = result.width, box[3] - box[1]
                if len(pixels := process.stdout.read(3 * math.prod(size))) < 3 * math.prod(size):
                    raise RequestError("it cannot be decoded; send a complete image file")
                result.paste(Image.frombytes("RGB", size, pixels), box)
        return result

    def _decode_here(self) -> Image.Image:
        with _explained():
            with (
                self._opened() as image,
                cpu_limit(_MIN_CPU_SECONDS + self.cost.memory / _MIN_PIXELS_A_SECOND),
            ):
                is_deep_colour = _is_deep_colour(image)
                with nullcontext() if isinstance(self._source, MediaFile) else _callers_files:
                    _load(image)
                transpose = _UPRIGHT.get(_orientation(image))
            info = image.info
            if image.format == "AVIF" and isinstance(self._source, MediaFile):
                info = _avif_colours(self._source) | info
            if is_deep_colour and isinstance(self._source, MediaFile) and _is_dark(image):
                with self._source.open() as file:
                    image = deep_colour(_starting_at(file.read(), self._directory), str(image.format).lower())
                transpose = _UPRIGHT.get(self._orientation)
            image = as_rgb(image, info)
            image = image if transpose is None else image.transpose(transpose)
            size = self.extent[:2]  # a pixel may not be square
            return (
                image if sorted(image.size) == sorted(size) else image.resize(size, Image.Resampling.BICUBIC)
            )

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        source = self._source
        if isinstance(source, MediaFile):
            with source.open() as file:
                image = _open(file)
                if self._directory:
                    _seek_directory(image, self._directory)
                yield self._checked(image)
        else:
            yield self._checked(Image.fromarray(source) if isinstance(source, np.ndarray) else source)

    def _checked(self, image: Image.Image) -> Image.Image:
        if not 0 < image.width * image.height <= self._max_pixels:
            raise _too_many_pixels(self._max_pixels)
        tags = getattr(image, "tag_v2", {})
        tile_pixels = tags.get(ExifTags.Base.TileWidth, 1) * tags.get(ExifTags.Base.TileLength, 1)
        if tile_pixels > max(4 * image.width * image.height, _QUICK_PIXELS):  # each is decoded whole
            raise RequestError("its tiles are far larger than the image; save it again")
        if max(image.size) > _MAX_SIDE:
            raise RequestError(f"a side has over {_MAX_SIDE:,} pixels; resize it")
        return image


def _too_many_pixels(limit: int) -> RequestError:
    return RequestError(f"it must have from 1 to {limit:,} pixels; resize it, or raise max_image_pixels")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Image.DecompressionBombError as error:  # its WebP and GIF readers keep a limit of their own
        raise RequestError("it has too many pixels; resize it") from error
    except Exception as error:  # Pillow's decoders raise many types
        raise RequestError(f"it cannot be decoded ({error}); send a complete image file") from error


def _normalized(source: Any, config: EngineConfig) -> Any:
    if hasattr(source, "detach"):  # a tensor
        source = source.detach().cpu().numpy()
    if isinstance(source, np.ndarray) and source.ndim == 3 and source.shape[2] not in (3, 4):
        source = source.transpose(1, 2, 0) if len(source) == 3 else source  # the channels came first
    if isinstance(source, Image.Image):
        return _file_behind(source) or source
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or not (source.ndim == 2 or source.shape[2:] in ((3,), (4,))):
            raise RequestError("an array must be uint8, of [height, width] or [height, width, 3 or 4]")
        return source
    if (file := MediaFile.of(source, config)) is None:
        raise RequestError(
            f"it is a {type(source).__name__}; pass a PIL image, an array, bytes, a path or a URL"
        )
    return file


def _file_behind(image: Image.Image) -> MediaFile | None:
    """Loading a caller's lazily opened image would leave its pixels in the caller's list."""
    with _callers_files:
        if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None:
            return None
        if image.format not in _FORMATS or image.tell() or image.decoderconfig:  # after seek or draft
            return None
        position = image.fp.tell()
        image.fp.seek(0)
        content = image.fp.read()
        image.fp.seek(position)
        stored = _open(io.BytesIO(content))
        is_edited = _orientation(stored) != _orientation(image) or stored.info != image.info
    return None if is_edited else MediaFile(content, len(content))


def _open(file: BinaryIO) -> Image.Image:
    """As `Image.open`, without its limit on pixels, which only a global setting could lift."""
    prefix = file.read(16)
    for name in _FORMATS:
        reader, accepts = Image.OPEN[name]
        if accepts is None or accepts(prefix) is True:
            file.seek(0)
            with suppress(SyntaxError, IndexError, TypeError, struct.error):  # so it is another format
                return reader(file, "")
    if prefix.startswith(b"%PDF-"):
        raise RequestError(f"it is a PDF; {_AS_A_DOCUMENT}")
    raise RequestError(f"it is not in a supported format; convert it to {', '.join(_FORMATS)}")


def _load(image: Any) -> None:
    if image.format == "TIFF" and image.tile:  # given its buffer, that reader skips Pillow's limit too
        stored_size = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
        image.im = Image.new(image.mode, stored_size, None).im
    if image.format in ("JPEG", "MPO"):
        image.decodermaxblock = 2**11  # a scan over all pixels may be 50 bytes
    image.load()


def _passes(image: Any, source: Any) -> int:
    """Roughly how many times longer it takes than a plain file of its size."""
    if any(tile[0] in Image.DECODERS for tile in getattr(image, "tile", ())):  # written in Python
        return 64
    if image.format in ("JPEG", "MPO") and isinstance(getattr(source, "content", None), bytes):
        return 1 + source.content.count(b"\xff\xda") // 32  # its scans
    return 1


def _stretch(image: Image.Image) -> float:
    """Returns how much taller than wide a stored pixel is, as in a fax at 204 x 98 dpi.

    Outside TIFF, only a fax's resolution counts, as programs write others that no viewer follows. An image
    that the caller has edited has no format, and still has its file's resolution.
    """
    across, down = map(float, image.info.get("dpi") or (1, 1))
    ratio = across / down if across > 0 and down > 0 else 1.0
    is_fax = image.format and any(round(dpi) in _FAX_DPI for dpi in (across, down) if math.isfinite(dpi))
    least = 1.02 if image.format == "TIFF" else 1.5 if is_fax else math.inf
    return ratio if least <= max(ratio, 1 / ratio) <= _MAX_STRETCH else 1.0


def _avif_colours(file: MediaFile) -> dict[str, Any]:
    """Reads the primaries and the transfer from an AVIF's colour box, which Pillow does not report."""
    with file.open() as opened:
        _, found, codes = opened.read(_AVIF_HEADER_BYTES).partition(b"colrnclx")
    names = "color_primaries", "transfer_characteristics"
    return {"nclx_profile": dict(zip(names, struct.unpack_from(">2H", codes), strict=True))} if found else {}


def _seek_directory(image: Any, offset: int) -> None:
    """Opens a TIFF's page as Pillow opens a thumbnail.

    Its `seek` would walk all the pages before that one.
    """
    image._frame_pos = [offset]
    image._seek(0)


def _starting_at(content: bytes, directory: int | None) -> bytes:
    """Returns a TIFF whose header points to that page, for FFmpeg, which decodes only the first."""
    if not directory:
        return content
    return content[:4] + directory.to_bytes(4, "little" if content[:2] == b"II" else "big") + content[8:]


def page_directories(file: MediaFile, max_pages: int) -> list[int]:
    with _explained(), file.open() as opened:
        return _page_directories(_open(opened), max_pages)


def _page_directories(image: Any, max_pages: int) -> list[int]:
    """Returns the offset of each page's tags, with 0 for the first page. Only a TIFF has several pages.

    A thumbnail, a mask or a level of a pyramid is no page.
    """
    offsets = [0]
    last_page = 0
    for index in count(1) if image.format == "TIFF" else ():
        if len(offsets) >= max_pages:
            break
        try:
            image.seek(index)
        except EOFError:
            break
        if index - last_page > _MAX_TIFF_PREVIEWS:
            raise RequestError(f"a page has over {_MAX_TIFF_PREVIEWS} previews; save it again")
        if not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & _TIFF_PREVIEW_OR_MASK:
            offsets.append(image.tag_v2.offset)
            last_page = index
    return offsets


def _is_deep_colour(image: Any) -> bool:
    """Only until it is loaded."""
    return image.mode in ("RGB", "RGBA") and any(
        ";16" in str(tile[3]) or (image.format == "PPM" and tile[3][-1] == 65535)
        for tile in getattr(image, "tile", ())
    )


def _is_dark(image: Any) -> bool:
    return image.format in ("PNG", "TIFF", "PPM") and max(high for _, high in image.getextrema()[:3]) < 64


def _orientation(image: Image.Image) -> int:
    with _callers_files:
        found = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's own method would decode
    return found if found in _UPRIGHT else 1


if __name__ == "__main__":  # the far end of `_decode_elsewhere`
    settings = EngineConfig(model="-", max_image_pixels=int(sys.argv[1]), max_media_bytes=sys.maxsize)
    with suppress(RequestError, BrokenPipeError, KeyboardInterrupt):
        sys.stdout.buffer.writelines(
            raw_strips(ImageSource(sys.stdin.buffer.read(), settings)._decode_here())
        )
