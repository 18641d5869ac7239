"""This module converts colours to sRGB as viewers do, by ICC profile or by primaries and transfer curve."""

import io
from functools import cache, lru_cache
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

Floats = NDArray[np.float32]

# Video streams and HEIF files name their transfer function and primaries by the codes of ITU-T H.273.
_PQ = 16
_HLG = 18
_TO_SRGB_PRIMARIES = {  # This maps a code for primaries to the matrix that converts their linear light.
    9: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),  # BT.2020
    12: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983)),  # Display P3
}
_BT2020_LUMINANCE = np.array((0.2627, 0.678, 0.0593), np.float32)
_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408 puts white paper at this level; only highlights are brighter.
_KNEE = 0.75  # Tone mapping compresses light above this share of reference white.
_LEVELS = 2**16
_STRIP_ROWS = 64
_PROFILE_MODES = {"RGB ": "RGB", "CMYK": "CMYK", "GRAY": "L"}


@lru_cache(4)
def icc_transform(content: bytes) -> Any:
    """Returns the transform from an ICC profile to sRGB, or None if the profile is sRGB or is damaged."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
        mode = _PROFILE_MODES[profile.profile.xcolor_space]
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, KeyError, ValueError, ImageCms.PyCMSError):
        return None
    # Many files carry a vendor's sRGB profile, and they must give the same pixels as files without one.
    ramp = np.arange(0, 256, 17, dtype=np.uint8)
    colours = np.stack(np.meshgrid(ramp, ramp, ramp), -1).reshape(1, -1, 3)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None


def needs_conversion(primaries: int, transfer: int) -> bool:
    """Returns whether these H.273 codes describe wide-gamut or HDR colours, which `to_srgb` converts."""
    return primaries in _TO_SRGB_PRIMARIES or transfer in (_PQ, _HLG)


def frame_as_srgb(frame: av.VideoFrame, width: int, height: int) -> Image.Image:
    """Returns a video frame as an 8-bit sRGB image, scaled to the given size."""
    primaries, transfer = int(frame.color_primaries), int(frame.color_trc)
    if not needs_conversion(primaries, transfer):
        return frame.to_image(width=width, height=height)
    codes: Any = frame.to_ndarray(width=width, height=height, format="rgb48le")
    strips = (codes[top : top + _STRIP_ROWS] for top in range(0, height, _STRIP_ROWS))
    return Image.fromarray(np.concatenate([to_srgb(strip, primaries, transfer) for strip in strips]))


def to_srgb(codes: NDArray[np.uint16], primaries: int, transfer: int) -> NDArray[np.uint8]:
    """Converts 16-bit RGB with the given H.273 primaries and transfer function to 8-bit sRGB.

    HDR is tone-mapped, so that reference white stays near white and highlights roll off.
    """
    light = _linear_light(transfer)[codes]
    is_hdr = transfer in (_PQ, _HLG)
    if transfer == _HLG:  # This applies BT.2100's system gamma of 1.2, for a display of 1,000 nits.
        light *= (light @ _BT2020_LUMINANCE)[..., None] ** 0.2 * (1000 / _REFERENCE_WHITE_NITS)
    if matrix := _TO_SRGB_PRIMARIES.get(
        primaries, _TO_SRGB_PRIMARIES[9] if is_hdr and primaries != 1 else None
    ):
        light = light @ np.array(matrix, np.float32).T
    if is_hdr:  # All three channels are scaled alike, which keeps the hue.
        peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2]).clip(min=_KNEE)[..., None]
        excess = (peak - _KNEE) / (1 - _KNEE)
        light *= (_KNEE + (1 - _KNEE) * np.tanh(excess)) / peak
    return _srgb_bytes()[(light.clip(0, 1) * (_LEVELS - 1) + 0.5).astype(np.uint16)]


@cache
def _linear_light(transfer: int) -> Floats:
    """Returns a lookup table from 16-bit code values to linear light, for one H.273 transfer function.

    PQ gives light relative to reference white, and HLG gives scene light. Any other code is read as sRGB.
    """
    signal = np.linspace(0, 1, _LEVELS)
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (
            1 / 0.1593017578125
        )
        light = nits / _REFERENCE_WHITE_NITS
    elif transfer == _HLG:
        light = np.where(
            signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        )
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


@cache
def _srgb_bytes() -> NDArray[np.uint8]:
    """Returns a lookup table from 16-bit linear light to 8-bit sRGB values."""
    light = np.linspace(0, 1, _LEVELS)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (255 * signal).round().astype(np.uint8)
