import asyncio
import base64
import io
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import quote

import av
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, ImageSequence, TiffImagePlugin

from hpu_mm import LLM, RequestError
from hpu_mm.config import EngineConfig
from hpu_mm.multimodal.download import download_all
from hpu_mm.multimodal.images import OpenedImage
from hpu_mm.multimodal.sources import Origin, resolve_file
from tests.support.chats import GREEDY, picture, user

IMAGE = picture(0, (40, 24))


def load_image(source, folder=None, **settings):
    config = EngineConfig(model="m", allowed_local_media_path=folder, **settings)
    sources = {"image": [Origin.CALLER.typed(source)]}
    (source,) = asyncio.run(download_all(sources, config, lambda size: None))["image"]
    opened = OpenedImage(source, config)
    image = opened.decode()
    assert image.size == opened.extent[:2]
    return image


def saved(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def assert_shows(loaded, wanted, tolerance=0):
    assert (loaded.mode, loaded.size) == ("RGB", wanted.size)
    assert np.abs(np.asarray(loaded, int) - np.asarray(wanted.convert("RGB"), int)).mean() <= tolerance


@pytest.fixture
def served(tmp_path):
    """Yields the address of a loopback server for `tmp_path`."""
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_every_source_gives_the_upright_picture(tmp_path, served):
    exif = Image.Exif()
    exif[0x0112] = 6
    content, path = saved(IMAGE.transpose(Image.Transpose.ROTATE_90), exif=exif), tmp_path / "a b.jpg"
    path.write_bytes(content)
    wrapped = base64.encodebytes(content).decode().rstrip("=\n")
    urls = [f"data:image/jpeg;base64,{wrapped}", path.as_uri(), f"{served}/a%20b.jpg"]
    for source in (
        content,
        path,
        str(path),
        Image.open(io.BytesIO(content)),
        np.asarray(IMAGE),
        *urls,
    ):
        assert_shows(load_image(source, str(tmp_path)), IMAGE)


@pytest.mark.parametrize(
    ("mode", "kind", "options", "tolerance"),
    [
        ("RGB", "BMP", {}, 0),
        ("RGB", "TIFF", {}, 0),
        ("RGB", "WEBP", {"lossless": True}, 0),
        ("RGB", "JPEG", {"progressive": True, "quality": 100, "subsampling": 0}, 2),
        ("CMYK", "JPEG", {"quality": 100}, 2),
        ("RGB", "AVIF", {"quality": 100, "subsampling": "4:4:4"}, 2),
        ("P", "GIF", {}, 0),
        ("L", "PNG", {}, 0),
        ("1", "PNG", {}, 0),
    ],
)
def test_formats_and_modes(mode, kind, options, tolerance):
    assert_shows(load_image(saved(IMAGE.convert(mode), kind, **options)), IMAGE.convert(mode), tolerance)


def test_heic():
    buffer = io.BytesIO()
    pillow_heif.from_pillow(IMAGE).save(buffer, quality=-1, chroma=444)
    assert_shows(load_image(buffer.getvalue()), IMAGE, 2)


@pytest.mark.parametrize("name", ["mllama-tiny", "idefics3-tiny", "qwen2.5-vl-tiny", "phi3v-tiny"])
def test_the_thinnest_pictures_get_the_answer_of_their_png(checkpoint, name):
    with LLM(checkpoint(name), device="cpu", dtype="float32") as llm:
        for size in ((1, 1), (1, 3000), (3000, 1)):
            forms = [{"type": "image", "image": saved(picture(3, size), kind)} for kind in ("PNG", "BMP")]
            png, bmp = llm.chat([[user(form)] for form in forms], GREEDY)
            assert png.outputs[0].token_ids == bmp.outputs[0].token_ids


def test_transparency_lies_on_white():
    white = Image.new("RGB", (2, 2), "white")
    assert_shows(load_image(Image.new("RGBA", (2, 2), (9, 9, 9, 0))), white)
    assert_shows(load_image(Image.new("LA", (2, 2), (0, 128))), Image.new("L", (2, 2), 127))
    assert_shows(load_image(saved(Image.new("P", (2, 2), 0), transparency=0)), white)


def test_sixteen_bits_are_scaled():
    grey = IMAGE.convert("L")
    assert_shows(load_image(saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))), grey)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (saved(picture(0), "JPEG")[:-128], "cannot be decoded"),
        (Image.open(io.BytesIO(saved(picture(0))[:-900])), "cannot be decoded"),
        (b"", "the file is empty"),
        (b"junk", "not in a supported format"),
        (b"P5 100000 100000 255 ", "pixels; resize it"),
        (b"P5 12000 12000 255 ", "pixels; resize it"),
        (Image.new("RGB", (0, 5)), "pixels; resize it"),
        (np.zeros((4, 4, 3)), "must be uint8"),
        ("no-such-file.png", "cannot be read"),
        ("data:image/png;base64,???", "not valid base64"),
        ("data:image/png,abc", "must look like"),
        ("file:///picture.png", "set allowed_local_media_path"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_broken_image_is_refused(source, message):
    with pytest.raises(RequestError, match=message):
        load_image(source)


def test_file_urls_stay_in_their_folder(tmp_path):
    (tmp_path / "open").mkdir()
    (tmp_path / "other.png").write_bytes(saved(IMAGE))
    (tmp_path / "open" / "link.png").symlink_to(tmp_path / "other.png")
    for name in ("open/link.png", "open/../other.png"):
        with pytest.raises(RequestError, match="outside allowed_local_media_path"):
            load_image(f"{tmp_path.as_uri()}/{name}", str(tmp_path / "open"))


def test_downloads_have_limits(tmp_path, served):
    (tmp_path / "a.png").write_bytes(saved(IMAGE))
    with pytest.raises(RequestError, match=r"could not be downloaded .*404"):
        load_image(f"{served}/missing.png")
    with pytest.raises(RequestError, match="larger than 100 B"):
        load_image(f"{served}/a.png", max_media_bytes=100)


@given(content=st.binary(min_size=1, max_size=200), form=st.integers(0, 3))
def test_a_data_url_in_any_spelling(content, form):
    wrapped, url_safe = base64.encodebytes(content).decode(), base64.urlsafe_b64encode(content).decode()
    payload = [wrapped, quote(wrapped, safe=""), url_safe.rstrip("="), wrapped.replace("\n", "")][form]
    assert resolve_file(f"data:;BASE64,{payload}", EngineConfig(model="m")) == content


@pytest.mark.parametrize("kind", ["WEBP", "AVIF"])
def test_a_large_image_gives_the_same_pixels_from_a_process_of_its_own(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = saved(picture(0, (1500, 900)).convert("RGBA"), kind, exif=exif, speed=10)
    here = load_image(content)
    with (
        mock.patch("hpu_mm.multimodal.images._MAX_GIL_HOLDING_PIXELS", 99),
        mock.patch("hpu_mm.multimodal.images.as_rgb", None),
    ):
        assert_shows(load_image(content), here)
    assert here.size == (900, 1500)


GREY = np.asarray(IMAGE.convert("L").point(lambda value: 255 if value > 200 else 0 if value < 60 else value))


@pytest.mark.parametrize(
    ("values", "kind", "options"),
    [
        (GREY / np.float32(255), "TIFF", {}),
        (GREY.astype(np.float32), "TIFF", {}),
        (GREY * np.float32(1e-2), "TIFF", {}),
        (GREY.astype(np.int32), "TIFF", {}),
        (GREY.astype(np.int32) * 2**22, "TIFF", {}),
        (GREY.astype(np.int32) * 16 - 1024, "TIFF", {}),
        (GREY.astype(np.uint16) * 16, "PNG", {}),
        (GREY.astype(np.uint16) * 4, "TIFF", {"compression": "tiff_lzw"}),
        (GREY.astype(np.uint16) * 64, "PPM", {}),
        ((255 - GREY).astype(np.uint16) * 257, "TIFF", {"tiffinfo": {262: 0}}),
    ],
    ids=[
        "0 to 1",
        "0 to 255",
        "0 to 2.55",
        "I",
        "30 bits",
        "signed",
        "12 bits",
        "10 bits",
        "14 bits",
        "white is 0",
    ],
)
def test_deep_pixels_fill_the_range(values, kind, options):
    assert (GREY.min(), GREY.max()) == (0, 255)
    assert_shows(load_image(saved(Image.fromarray(values), kind, **options)), Image.fromarray(GREY), 1)
    if not options:
        assert_shows(load_image(Image.fromarray(values)), Image.fromarray(GREY), 1)


@pytest.mark.parametrize("codec", ["png", "tiff"])
@pytest.mark.parametrize("white", [4095, 65535])
def test_colour_of_12_or_16_bits(codec, white):
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt = *IMAGE.size, "rgb48be" if codec == "png" else "rgb48le"
    pixels = (np.asarray(IMAGE) / 255 * white).round().astype(np.uint16)
    (packet,) = [*encoder.encode(av.VideoFrame.from_ndarray(pixels, "rgb48le")), *encoder.encode()]
    assert_shows(load_image(bytes(packet)), IMAGE, 1)


def test_dark_deep_colour_keeps_its_transparency():
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 2, 2, "rgba64be"
    pixels = np.array([[[0, 0, 0, 65535], [0, 0, 0, 0]]] * 2, np.uint16)
    (packet,) = [*encoder.encode(av.VideoFrame.from_ndarray(pixels, "rgba64le")), *encoder.encode()]
    assert np.asarray(load_image(bytes(packet)))[0].tolist() == [[0] * 3, [255] * 3]


def test_pages_are_never_dropped_but_a_thumbnail_is():
    pages = saved(IMAGE, "TIFF", save_all=True, append_images=[picture(1)])
    with pytest.raises(RequestError, match="a TIFF of several pages"):
        load_image(pages)
    for index, page in enumerate(ImageSequence.Iterator(Image.open(io.BytesIO(pages)))):
        assert_shows(load_image(page), [IMAGE, picture(1)][index])
    with TiffImagePlugin.AppendingTiffWriter(buffer := io.BytesIO()) as writer:
        for image, subfile_type in ((IMAGE, 0), (IMAGE.resize((5, 3)), 1)):
            image.save(writer, "TIFF", tiffinfo={254: subfile_type})
            writer.newFrame()
        assert_shows(load_image(buffer.getvalue()), IMAGE)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_every_orientation(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    wanted = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(IMAGE, exif=exif))))
    assert_shows(load_image(saved(IMAGE, kind, exif=exif, lossless=True)), wanted)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.lengthy
def test_our_limit_on_pixels_holds_above_pillows(kind):
    content = saved(Image.new("1", (14_200, 14_200), 1), kind, compression="group4")
    assert load_image(content, max_image_pixels=400_000_000).getpixel((14_199, 14_199)) == (255, 255, 255)


def test_a_callers_edit_to_a_lazily_opened_image_counts():
    image = Image.open(io.BytesIO(saved(IMAGE, "JPEG")))
    image.getexif()[0x0112] = 6
    assert load_image(image).size == IMAGE.size[::-1]
