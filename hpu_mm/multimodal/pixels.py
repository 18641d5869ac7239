"""This module converts images of any pixel mode and bit depth to 8-bit sRGB.

It works on one horizontal strip at a time, so that the result is the only full-size copy that it makes.
"""

import base64
import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import av
import numpy as np
from PIL import ExifTags, Image

from hpu_mm.multimodal.colour import icc_transform, needs_conversion, to_srgb

Box = tuple[int, int, int, int]

_STRIP_PIXELS = 2**20
_PROFILE_KEYS = ("icc_profile", "nclx_profile")  # Pillow describes colours under these keys of `info`.
# `_SENSOR_WHITES` lists the white level of each bit depth.
_SENSOR_WHITES = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
_WHITE_IS_ZERO = 0  # This is the value of TIFF's PhotometricInterpretation tag for inverted greyscale.


def strip_boxes(size: tuple[int, int]) -> list[Box]:
    """Returns the crop boxes that cut an image of that size into strips of about a megapixel."""
    width, height = size
    rows = max(1, _STRIP_PIXELS // width)
    return [(0, top, width, min(top + rows, height)) for top in range(0, height, rows)]


def raw_strips(image: Image.Image) -> Iterator[bytes]:
    """Yields an image's raw pixel bytes, one strip at a time."""
    return (image.crop(box).tobytes() for box in strip_boxes(image.size))


def as_rgb(image: Image.Image, info: Mapping[Any, Any] | None = None) -> Image.Image:
    """Returns the image in 8-bit sRGB, with any transparency composited over white.

    An image that needs no conversion is returned itself, and not copied. `info` replaces `image.info` as the
    source of the colour profile.
    """
    info = info or image.info
    convert = _colour_conversion(image.mode, info) if info.keys() & _PROFILE_KEYS else None
    if image.mode == "RGB" and not (convert or image.has_transparency_data):
        return image
    levels = _levels(image) if image.mode == "F" or image.mode.startswith("I") else None
    result = Image.new("RGB", image.size, None)
    for box in strip_boxes(image.size):
        strip = image.crop(box)
        if levels:  # Pillow would clip integer and float samples to 8 bits instead of scaling them.
            strip = Image.fromarray(_as_bytes(np.asarray(strip), *levels))
        alpha = strip.convert("RGBA").getchannel("A") if strip.has_transparency_data else None
        strip = convert(strip) if convert else strip.convert("RGBA" if alpha else "RGB")
        if alpha:
            strip.putalpha(alpha)
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip)
        result.paste(strip.convert("RGB"), box)
    return result


def _colour_conversion(mode: str, info: Mapping[Any, Any]) -> Callable[[Image.Image], Image.Image] | None:
    """Returns a function that converts a strip to sRGB, or None if `info` calls for no conversion."""
    if isinstance(content := info.get("icc_profile"), bytes) and (transform := icc_transform(content)):
        channels = "CMYK" if mode == "CMYK" else "RGB" if mode.startswith(("RGB", "P", "Y")) else "L"
        # Viewers ignore a profile that was made for other channels than the image has.
        if transform.input_mode == channels and mode != "LAB":
            return lambda strip: transform.apply(strip.convert(channels))
    described = info.get("nclx_profile") or {}  # HEIF and AVIF may give H.273 codes instead of a profile.
    codes = described.get("color_primaries", 1), described.get("transfer_characteristics", 1)
    if not content and needs_conversion(*codes):
        return lambda strip: Image.fromarray(
            to_srgb(257 * np.asarray(strip.convert("RGB"), np.uint16), *codes)
        )
    return None


def decode_16_bit_colour(content: bytes, codec: str) -> Image.Image:
    """Decodes a 16-bit colour image with FFmpeg, and scales it by the bit depth that its samples use.

    Pillow keeps only each sample's high byte, which gives a dark picture if a sensor filled only 12 bits.
    """
    decoder = av.CodecContext.create(codec, "r")
    (frame,) = [*decoder.decode(av.Packet(content)), *decoder.decode(None)][:1]  # type: ignore[attr-defined]
    pixels = frame.to_ndarray(format="rgba64le")
    whites = np.array([_white(int(pixels[..., :3].max()))] * 3 + [_white(int(pixels[..., 3].max()))])
    result = Image.new("RGB", (frame.width, frame.height), None)
    for box in strip_boxes(result.size):
        result.paste(as_rgb(Image.fromarray(_as_bytes(pixels[box[1] : box[3]], 0, whites))), box)
    return result


def _levels(image: Image.Image) -> tuple[float, float]:
    """Infers the sample values of black and white in an integer or float image, as files seldom say."""
    low = np.inf
    high = -np.inf
    for box in strip_boxes(image.size):
        values = np.asarray(image.crop(box))
        values = values[np.isfinite(values)]
        if values.size:
            low = min(low, float(values.min()))
            high = max(high, float(values.max()))
    if image.mode == "F" and -0.01 <= low <= high <= 1.01:
        levels = (0.0, 1.0)
    elif 0 <= low <= high <= _SENSOR_WHITES[-1] and (image.mode != "F" or high >= 64):
        levels = (0.0, _white(high))
    else:  # The samples are signed or on an unusual scale, so their range is stretched.
        levels = (low, high) if low < high else (0.0, 1.0)
    photometric = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation)
    return (levels[1], levels[0]) if photometric == _WHITE_IS_ZERO else levels


def _white(highest: float) -> float:
    """Returns the white level of the smallest usual bit depth that can hold the sample `highest`."""
    return next(white for white in _SENSOR_WHITES if highest <= white)


def _as_bytes(values: np.ndarray, black: float, white: float | np.ndarray) -> np.ndarray:
    """Scales samples linearly to 8 bits, so that `black` becomes 0 and `white` becomes 255."""
    scaled = np.nan_to_num((values.astype(np.float64) - black) * (255 / (white - black)))
    return scaled.clip(0, 255).round().astype(np.uint8)


def encode_image_url(image: Image.Image, format: str = "PNG") -> str:
    """Returns a base64 data URL of the image, saved in the given Pillow format."""
    content = io.BytesIO()
    image.save(content, format)
    return f"data:image/{format.lower()};base64,{base64.b64encode(content.getvalue()).decode()}"
