"""From any mode and depth of pixels to 8-bit sRGB, a strip at a time, so that the result is the only copy."""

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
_SENSOR_WHITES = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
_WHITE_IS_ZERO = 0  # TIFF's photometric interpretation


def strip_boxes(size: tuple[int, int]) -> list[Box]:
    width, height = size
    rows = max(1, _STRIP_PIXELS // width)
    return [(0, top, width, min(top + rows, height)) for top in range(0, height, rows)]


def raw_strips(image: Image.Image) -> Iterator[bytes]:
    return (image.crop(box).tobytes() for box in strip_boxes(image.size))


def as_rgb(image: Image.Image, info: Mapping[Any, Any] | None = None) -> Image.Image:
    """Returns sRGB, with transparency over white.

    `info` has the colour profile, if the image's own does not.
    """
    convert = _colour_conversion(image.mode, info or image.info)
    if image.mode == "RGB" and not (convert or image.has_transparency_data):
        return image
    levels = _levels(image) if image.mode == "F" or image.mode.startswith("I") else None
    result = Image.new("RGB", image.size, None)
    for box in strip_boxes(image.size):
        strip = image.crop(box)
        if levels:  # Pillow would clip these, and not scale them
            strip = Image.fromarray(_as_bytes(np.asarray(strip), *levels))
        alpha = strip.convert("RGBA").getchannel("A") if strip.has_transparency_data else None
        strip = convert(strip) if convert else strip.convert("RGBA" if alpha else "RGB")
        if alpha:
            strip.putalpha(alpha)
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip)
        result.paste(strip.convert("RGB"), box)
    return result


def _colour_conversion(mode: str, info: Mapping[Any, Any]) -> Callable[[Image.Image], Image.Image] | None:
    """Returns the function that takes a strip of that image to sRGB, or None if it is in sRGB already."""
    if isinstance(content := info.get("icc_profile"), bytes) and (transform := icc_transform(content)):
        channels = "CMYK" if mode == "CMYK" else "RGB" if mode.startswith(("RGB", "P", "Y")) else "L"
        if transform.input_mode == channels and mode != "LAB":  # viewers skip a profile for other channels
            return lambda strip: transform.apply(strip.convert(channels))
    described = info.get("nclx_profile") or {}  # HEIF's alternative to a profile
    codes = described.get("color_primaries", 1), described.get("transfer_characteristics", 1)
    if not content and needs_conversion(*codes):
        return lambda strip: Image.fromarray(
            to_srgb(257 * np.asarray(strip.convert("RGB"), np.uint16), *codes)
        )
    return None


def decode_16_bit_colour(content: bytes, codec: str) -> Image.Image:
    """Of 16-bit colour, Pillow keeps the top bytes, which are dark if a sensor filled only 12 bits."""
    decoder = av.CodecContext.create(codec, "r")
    (frame,) = [*decoder.decode(av.Packet(content)), *decoder.decode(None)][:1]  # type: ignore[attr-defined]
    pixels = frame.to_ndarray(format="rgba64le")
    whites = np.array([_white(int(pixels[..., :3].max()))] * 3 + [_white(int(pixels[..., 3].max()))])
    result = Image.new("RGB", (frame.width, frame.height), None)
    for box in strip_boxes(result.size):
        result.paste(as_rgb(Image.fromarray(_as_bytes(pixels[box[1] : box[3]], 0, whites))), box)
    return result


def _levels(image: Image.Image) -> tuple[float, float]:
    """The values of black and of white. Files seldom state them, so they follow from the values."""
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
    else:  # signed, or on a scale of their own
        levels = (low, high) if low < high else (0.0, 1.0)
    photometric = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation)
    return (levels[1], levels[0]) if photometric == _WHITE_IS_ZERO else levels


def _white(highest: float) -> float:
    return next(white for white in _SENSOR_WHITES if highest <= white)


def _as_bytes(values: np.ndarray, black: float, white: float | np.ndarray) -> np.ndarray:
    scaled = np.nan_to_num((values.astype(np.float64) - black) * (255 / (white - black)))
    return scaled.clip(0, 255).round().astype(np.uint8)


def encode_image_url(image: Image.Image, format: str = "PNG") -> str:
    content = io.BytesIO()
    image.save(content, format)
    return f"data:image/{format.lower()};base64,{base64.b64encode(content.getvalue()).decode()}"
