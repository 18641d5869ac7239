"""This module handles what only TIFF files have: several pages, internal tiles and preview images."""

from itertools import count
from typing import Any

from PIL import ExifTags, Image

from hpu_mm.errors import RequestError

_MAX_PREVIEWS = 32  # This limits the thumbnails, masks and pyramid levels that may follow one page.
_PREVIEW_OR_MASK = 0b101  # This selects the bits of the NewSubfileType tag that mark an image as not a page.
_HARMLESS_TILE_PIXELS = 2**24


def page_offsets(image: Any, max_pages: int) -> list[int]:
    """Returns the file offsets of the first `max_pages` pages' tag directories, with 0 for the first page.

    Thumbnails, masks and pyramid levels do not count as pages. The search moves `image` off its first page.
    """
    offsets = [0]
    last_page = 0
    for index in count(1):
        if len(offsets) >= max_pages:
            break
        try:
            image.seek(index)
        except EOFError:
            break
        if index - last_page > _MAX_PREVIEWS:
            raise RequestError(f"a page of the TIFF has over {_MAX_PREVIEWS} previews; save the file again")
        if not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK:
            offsets.append(image.tag_v2.offset)
            last_page = index
    return offsets


def seek_page(image: Any, offset: int) -> None:
    """Moves an open TIFF straight to the page whose tag directory is at `offset`.

    Pillow opens thumbnails this way. Its public `seek` would parse all the earlier pages first.
    """
    image._frame_pos = [offset]
    image._seek(0)


def with_first_page(content: bytes, offset: int) -> bytes:
    """Returns a copy of a TIFF whose first page is the one at `offset`, as FFmpeg decodes only the first."""
    return content[:4] + offset.to_bytes(4, "little" if content[:2] == b"II" else "big") + content[8:]


def check_tile_size(image: Any) -> None:
    """Refuses a TIFF whose tiles are far larger than the image, because libtiff decodes each tile whole."""
    tags = image.tag_v2
    tile_pixels = tags.get(ExifTags.Base.TileWidth, 1) * tags.get(ExifTags.Base.TileLength, 1)
    if tile_pixels > max(4 * image.width * image.height, _HARMLESS_TILE_PIXELS):
        raise RequestError("the TIFF's tiles are far larger than the image; save the file again")


def allocate_pixels(image: Any) -> None:
    """Gives an unloaded TIFF its pixel buffer, which makes Pillow's reader skip its global pixel limit."""
    stored_size = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
    image.im = Image.new(image.mode, stored_size, None).im
