"""Any image that users have, as the upright 8-bit RGB picture that a viewer shows."""

import io
import warnings
from typing import Any

import numpy as np
import pi_heif
from PIL import Image, ImageOps, UnidentifiedImageError

from hpu_mm.config import EngineConfig
from hpu_mm.errors import RequestError
from hpu_mm.inputs.fetch import file_content

pi_heif.register_heif_opener()
# Pillow opens more, but hands some of those to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")


def load_image(source: Any, config: EngineConfig) -> Image.Image:
    """`source` is a PIL image, an array of bytes, a file's content, a path or a URL."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we check the size ourselves
            image = _open(source, config)
        if not 0 < image.width * image.height <= config.max_image_pixels:
            raise Image.DecompressionBombError
        image.load()
        return _as_rgb(ImageOps.exif_transpose(image))
    except RequestError:
        raise
    except Image.DecompressionBombError as error:
        raise RequestError(
            f"it must have from 1 to {config.max_image_pixels:,} pixels; resize it, or raise max_image_pixels"
        ) from error
    except UnidentifiedImageError as error:
        raise RequestError(
            f"it is not in a supported format; convert it to {', '.join(_formats())}"
        ) from error
    except Exception as error:  # Pillow's decoders raise many types
        raise RequestError(f"it cannot be decoded ({error}); send a complete image file") from error


def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _open(source: Any, config: EngineConfig) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or not (source.ndim == 2 or source.shape[2:] in ((3,), (4,))):
            raise RequestError("an array must be uint8, of [height, width] or [height, width, 3 or 4]")
        return Image.fromarray(source)
    if (content := file_content(source, config)) is None:
        raise RequestError(
            f"it is a {type(source).__name__}; pass a PIL image, an array, bytes, a path or a URL"
        )
    return Image.open(io.BytesIO(content), formats=_formats())


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip and not scale
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
