"""These tests check that `layout` predicts the tiles for any size, and that the tiles equal transformers'."""

import functools

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.media import Extent
from hpu_mm.models import open_family
from tests.support.chats import picture

SIZES = st.tuples(*[st.integers(4, 260) | st.integers(4, 3000)] * 2)
MLLAMA_SETTINGS = st.fixed_dictionaries({"max_image_tiles": st.integers(1, 4)})
IDEFICS_SETTINGS = st.fixed_dictionaries(
    {
        "size": st.fixed_dictionaries({"longest_edge": st.integers(8, 200)}),
        "do_image_splitting": st.booleans(),
    }
)


@functools.cache
def images_of(folder):
    return open_family(Checkpoint(str(folder)), {}).inputs["image"]


def reference_cut(folder, name, image, **settings):
    kind = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
    # Unless told the data format, transformers 4 mistakes the rows of a picture 1 or 3 high for channels.
    plain = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_last"}
    return kind.from_pretrained(folder)([[image]], **plain, **settings)


def tiles_of(media):
    return np.concatenate([piece.tiles for piece in media.pieces])


@given(size=SIZES, settings=MLLAMA_SETTINGS)
def test_mllama(mllama, size, settings):
    media = images_of(mllama).prepare(picture(0, size), settings, 9999)
    cut = reference_cut(mllama, "MllamaImageProcessor", picture(0, size), **settings)
    assert np.array_equal(tiles_of(media), cut["pixel_values"][0][0][: cut["num_tiles"][0][0]])
    # With fewer tiles, the processor's grid ids are not those of the model's tables.
    if settings["max_image_tiles"] == 4:
        assert media.pieces[0].info[0] == cut["aspect_ratio_ids"][0][0]


@given(size=SIZES, settings=IDEFICS_SETTINGS)
def test_idefics3(checkpoint, size, settings):
    folder = checkpoint("idefics3-tiny")
    media = images_of(folder).prepare(picture(0, size), settings, 9999)
    cut = reference_cut(
        folder, "Idefics3ImageProcessor", picture(0, size), return_row_col_info=True, **settings
    )
    assert np.array_equal(tiles_of(media), cut["pixel_values"][0])
    assert media.grid == (cut["rows"][0][0], cut["cols"][0][0])


@pytest.mark.parametrize("name", ["mllama-tiny", "idefics3-tiny", "qwen2.5-vl-tiny", "phi3v-tiny"])
@given(size=SIZES)
def test_a_layout_holds_no_pixels_and_knows_their_size(checkpoint, name, size):
    images = images_of(checkpoint(name))
    layout, media = images.layout(Extent(*size), {}, 9999), images.prepare(picture(0, size), {}, 9999)
    assert (layout.nbytes, list(layout.slots), layout.grid) == (media.nbytes, list(media.slots), media.grid)
    assert not any(any(piece.tiles.strides) for piece in layout.pieces)
