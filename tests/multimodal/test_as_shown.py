"""The model sees the colours, shapes, letters and times that a viewer or a player shows."""

import io
import re
import struct
import tempfile
from fractions import Fraction
from functools import partial
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, features

from hpu_mm import RequestError
from hpu_mm.config import EngineConfig
from hpu_mm.multimodal import sources
from hpu_mm.multimodal.audio import Recording
from hpu_mm.multimodal.documents import Documents
from hpu_mm.multimodal.images import OpenedImage
from hpu_mm.multimodal.utils import fetch_image, fetch_video
from tests.support import chats
from tests.support.inputs.documents import saved, vector_pdf
from tests.support.work import lines_run

CONFIG = EngineConfig(model="m")
COLOURS = np.array([(255, 255, 255), (30, 180, 60), (200, 40, 40), (40, 80, 200), (128, 128, 128)])
# A colour space lists the chromaticities of red, green, blue and white. SPACES adds each one's gamma.
SRGB = [(0.64, 0.33), (0.3, 0.6), (0.15, 0.06), (0.3127, 0.329)]
BT2020 = [(0.708, 0.292), (0.17, 0.797), (0.131, 0.046), (0.3127, 0.329)]
SPACES = {
    "p3": ([(0.68, 0.32), (0.265, 0.69), (0.15, 0.06), (0.3127, 0.329)], 2.2),
    "adobe": ([(0.64, 0.33), (0.21, 0.71), (0.15, 0.06), (0.3127, 0.329)], 2.2),
    "prophoto": ([(0.7347, 0.2653), (0.1596, 0.8404), (0.0366, 0.0001), (0.3457, 0.3585)], 1.8),
}
BRADFORD = np.array([(0.8951, 0.2664, -0.1614), (-0.7502, 1.7135, 0.0367), (0.0389, -0.0685, 1.0296)])
D50 = np.array([0.9642, 1, 0.8249])


def to_xyz(chromaticities):
    """Returns the matrix from linear RGB to the XYZ of ICC profiles, whose white is D50."""
    *primaries, white = (np.array([x / y, 1, (1 - x - y) / y]) for x, y in chromaticities)
    matrix = np.transpose(primaries) * np.linalg.solve(np.transpose(primaries), white)
    return np.linalg.inv(BRADFORD) @ np.diag(BRADFORD @ D50 / (BRADFORD @ white)) @ BRADFORD @ matrix


def light_in(chromaticities):
    signal = COLOURS / 255
    linear = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return (linear @ to_xyz(SRGB).T @ np.linalg.inv(to_xyz(chromaticities)).T).clip(0, 1)


def in_srgb(signal, chromaticities, gamma):
    linear = (signal**gamma @ to_xyz(chromaticities).T @ np.linalg.inv(to_xyz(SRGB)).T).clip(0, 1)
    return 255 * np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def fixed(values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def profile(space, connection, tags):
    tags = {b"wtpt": b"XYZ \0\0\0\0" + fixed(D50), **tags}
    table, data = struct.pack(">I", len(tags)), b""
    for name, content in tags.items():
        table += name + struct.pack(">II", 132 + 12 * len(tags) + len(data), len(content))
        data += content + b"\0" * (-len(content) % 4)
    head = struct.pack(">I4xI", 128 + len(table + data), 0x02100000) + b"scnr" + space + connection
    return ((head.ljust(36, b"\0") + b"acsp").ljust(68, b"\0") + fixed(D50)).ljust(128, b"\0") + table + data


def curve(gamma):
    return b"curv\0\0\0\0" + struct.pack(">IH", 1, round(gamma * 256))


def rgb_profile(chromaticities, gamma):
    columns = zip(b"rgb", to_xyz(chromaticities).T, strict=True)
    tags = {bytes([letter]) + b"XYZ": b"XYZ \0\0\0\0" + fixed(column) for letter, column in columns}
    return profile(b"RGB ", b"XYZ ", tags | dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve(gamma)))


def patches(colours, dtype=np.uint8):
    return np.round(colours).astype(dtype)[None].repeat(32, 0).repeat(32, 1)


def colours_of(picture):
    return np.asarray(picture)[16, 16::32].astype(int)


def file_of(image, kind, **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize(
    ("kind", "mode"), [("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("TIFF", "RGB"), ("JPEG", "RGB")]
)
def test_a_profile_is_converted_to_srgb(space, kind, mode):
    chromaticities, gamma = SPACES[space]
    stored = Image.fromarray(patches(255 * light_in(chromaticities) ** (1 / gamma)))
    assert np.abs(colours_of(stored) - COLOURS).max() > 20
    stored = stored.quantize() if mode == "P" else stored.convert(mode)
    content = file_of(
        stored,
        kind,
        icc_profile=rgb_profile(chromaticities, gamma),
        **{"quality": 100} if kind == "JPEG" else {},
    )
    held = colours_of(Image.open(io.BytesIO(content)).convert("RGB"))  # JPEG rounds the stored values.
    assert np.abs(colours_of(fetch_image(content)) - in_srgb(held / 255, chromaticities, gamma)).max() <= 3


def test_cmyk_and_grey_profiles():
    """This press prints cyan as a neutral grey of L* 50, which Pillow's own conversion would not guess."""
    inks = np.indices((2,) * 4).reshape(4, -1).sum(0)
    lab = bytes(value for count in inks for value in ({0: 255, 1: 128}.get(count, 0), 128, 128))
    ramp = bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + fixed(np.eye(3).flat) + ramp * 4 + lab + ramp * 3
    cyan = Image.new("CMYK", (32, 32), (255, 0, 0, 0))
    found = fetch_image(file_of(cyan, "TIFF", icc_profile=profile(b"CMYK", b"Lab ", {b"A2B0": table})))
    assert colours_of(found)[0] == pytest.approx([119] * 3, abs=2)
    linear = profile(b"GRAY", b"XYZ ", {b"kTRC": curve(1)})
    found = fetch_image(file_of(Image.new("L", (32, 32), 128), "PNG", icc_profile=linear))
    assert colours_of(found)[0] == pytest.approx([188] * 3, abs=1)


def test_a_profile_that_is_srgb_damaged_or_for_other_channels_changes_nothing():
    picture = chats.picture(0)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for content in (srgb, srgb[:200], b"no", profile(b"GRAY", b"XYZ ", {b"kTRC": curve(1)})):
        assert fetch_image(file_of(picture, "PNG", icc_profile=content)).tobytes() == picture.tobytes()


def test_a_heif_file_may_name_its_primaries():
    stored = Image.fromarray(patches(255 * light_in(SPACES["p3"][0]) ** (1 / 2.2)))
    described = {
        "color_primaries": 12,
        "transfer_characteristics": 13,
        "matrix_coefficients": 6,
        "full_range_flag": 1,
    }
    pillow_heif.from_pillow(stored).save(content := io.BytesIO(), quality=95, chroma=444, **described)
    assert np.abs(colours_of(fetch_image(content.getvalue())) - COLOURS).max() <= 12


@pytest.mark.skipif(not features.check("avif"), reason="this Pillow has no AVIF")
def test_an_avif_file_may_name_its_primaries():
    stored = Image.fromarray(patches(255 * light_in(SPACES["p3"][0]) ** (1 / 2.2)))
    head, box, codes = file_of(stored, "AVIF", quality=100, subsampling="4:4:4").partition(b"colrnclx")
    assert np.abs(colours_of(fetch_image(head + box + b"\0\x0c" + codes[2:])) - COLOURS).max() <= 12


def video_of(signal, luma, primaries, transfer, matrix):
    """Writes 10-bit frames in the limited range, from R'G'B' between 0 and 1."""
    y = signal @ luma
    chroma = [(signal[:, channel] - y) / (2 - 2 * luma[channel]) for channel in (2, 0)]
    planes = patches(np.stack([64 + 876 * y, *(512 + 896 * plane for plane in chroma)], 1), np.uint16)
    with av.open(content := io.BytesIO(), "w", "matroska") as container:
        stream = container.add_stream("ffv1", 2, width=planes.shape[1], height=32, pix_fmt="yuv444p10le")
        frame = av.VideoFrame(planes.shape[1], 32, "yuv444p10le")
        for plane, values in zip(frame.planes, planes.transpose(2, 0, 1), strict=True):
            plane.update(np.pad(values, ((0, 0), (0, plane.line_size // 2 - values.shape[1]))).tobytes())
        for target in (stream.codec_context, frame):
            target.color_primaries, target.color_trc, target.colorspace = primaries, transfer, matrix
            target.color_range = 1
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return content.getvalue()


def test_a_bt709_clip_keeps_its_colours():
    frames, _ = fetch_video(video_of(COLOURS / 255, np.array([0.2126, 0.7152, 0.0722]), 1, 1, 1))
    assert np.abs(colours_of(frames[0]) - COLOURS).max() <= 3
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert int(re.search(r'"av>=(\d+)', project)[1]) >= 17  # Earlier releases use BT.601's matrix.


@pytest.mark.parametrize("transfer", [16, 18], ids=["pq", "hlg"])
def test_hdr_video_is_tone_mapped(transfer):
    """BT.2408 puts SDR's white at 203 nits."""
    luma = np.array([0.2627, 0.678, 0.0593])
    nits = 203 * light_in(BT2020)
    if transfer == 16:
        root = (nits / 10_000) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * root) / (1 + 2392 / 128 * root)) ** (2523 / 32)
    else:
        scene = nits / 1000 * ((nits @ luma) / 1000)[:, None] ** (-0.2 / 1.2)
        high = 0.17883277 * np.log((12 * scene - 0.28466892).clip(min=1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), high)
    frames, _ = fetch_video(video_of(signal, luma, 9, transfer, 9))
    assert np.abs(colours_of(frames[0]) - COLOURS).max() <= 10


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_colour_in_a_ppm_is_scaled(bits):
    pixels = patches(COLOURS / 255 * (2**bits - 1), ">u2")
    for white in (65535, 2**bits - 1):
        found = fetch_image(b"P6 %d 32 %d\n" % (pixels.shape[1], white) + pixels.tobytes())
        assert np.abs(colours_of(found) - COLOURS).max() <= 1


def test_a_fax_has_the_shape_of_its_paper():
    page = Image.new("1", (204, 98), 1)
    for kind, options in (("TIFF", {"compression": "group3"}), ("PNG", {})):
        assert fetch_image(file_of(page, kind, dpi=(204, 98), **options)).size == (204, 204)
    assert fetch_image(file_of(page.convert("L"), "JPEG", dpi=(96, 72))).size == (204, 98)
    assert fetch_image(file_of(page.convert("L"), "JPEG", dpi=(300, 72))).size == (204, 98)
    corrected = Image.open(io.BytesIO(file_of(page, "TIFF", dpi=(204, 98)))).resize((204, 204))
    assert OpenedImage(corrected, CONFIG).decode().size == (204, 204)
    pages = Documents(CONFIG, 4).pages_of(
        file_of(page, "TIFF", dpi=(204, 98), save_all=True, append_images=[page])
    )
    assert [(page.extent[:2], page.decode().size) for page in pages] == [((204, 204), (204, 204))] * 2


def chinese_page(text, mode=0):
    font = (
        "<< /Type /Font /Subtype /Type0 /BaseFont /STSong-Light /Encoding /UniGB-UCS2-H /DescendantFonts [<< "
        "/Type /Font /Subtype /CIDFontType0 /BaseFont /STSong-Light /CIDSystemInfo << /Registry (Adobe) "
        "/Ordering (GB1) /Supplement 2 >> /FontDescriptor << /Type /FontDescriptor /Flags 6 >> >>] >>"
    )
    drawing = f"BT {mode} Tr /F 20 Tf 5 20 Td <{text.encode('utf-16-be').hex()}> Tj ET"
    content = vector_pdf(drawing, f"/MediaBox [0 0 100 50] /Resources << /Font << /F {font} >> >>")
    return Documents(CONFIG, 1).pages_of(content)[0]


def test_a_page_without_its_font_is_drawn_or_refused():
    def outcome(text):
        try:
            return chinese_page(text).decode().tobytes()
        except RequestError as error:
            return str(error)

    paid, unpaid = outcome("已付"), outcome("未付")
    assert "needs the font 'STSong-Light'" in paid if isinstance(paid, str) else paid != unpaid
    hidden = chinese_page("已付", mode=3)  # The invisible text of a scan needs no font.
    assert hidden.decode().getextrema()[0] == (255, 255)


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_ten_times_the_pages_read_and_copy_ten_times_the_bytes(kind, monkeypatch):
    def work(count):
        size = 256, 256  # Pillow reads in blocks of 64 KiB, which a smaller page would not fill
        content = saved([chats.picture(seed, size) for seed in range(count)], kind)
        read = []
        real = sources._BytesReader.read
        monkeypatch.setattr(
            sources._BytesReader, "read", lambda *args: read.append(data := real(*args)) or data
        )

        def use():
            for page in Documents(CONFIG, count).pages_of(content):
                list(page.identity())
                page.decode()

        lines = lines_run(use)
        monkeypatch.undo()
        return np.array([lines if kind == "TIFF" else 1, sum(map(len, read))])

    assert (work(20) < 12 * work(2)).all()


def test_a_full_disk_while_a_pdf_is_copied_is_named():
    content = saved([chats.picture(0)], "PDF")
    with (
        mock.patch.object(tempfile, "TemporaryFile", partial(open, "/dev/full", "w+b")),
        pytest.raises(RequestError, match="No space left"),
    ):
        Documents(CONFIG, 1).pages_of(content)


def film(bursts, kind):
    """Returns a 30 s video with one second of sound at each time in `bursts`, and no packets between."""
    with av.open(content := io.BytesIO(), "w", kind) as container:
        video = container.add_stream("mpeg2video", 25, width=32, height=32)
        audio = container.add_stream("mp2", 16000, layout="mono")
        for index in range(0, 750, 5):
            frame = av.VideoFrame.from_image(chats.picture(0, (32, 32)))
            frame.pts = index
            container.mux(video.encode(frame))
        for start in bursts:
            for offset in range(0, 16128, 1152):
                tone = (9000 * np.sin(np.arange(offset, offset + 1152) / 9)).astype(np.int16)[None]
                frame = av.AudioFrame.from_ndarray(tone, "s16", "mono")
                frame.sample_rate, frame.time_base, frame.pts = (
                    16000,
                    Fraction(1, 16000),
                    16000 * start + offset,
                )
                container.mux(audio.encode(frame))
        container.mux([*video.encode(None), *audio.encode(None)])
    return content.getvalue()


@pytest.mark.parametrize("kind", ["matroska", "mpegts"])
@pytest.mark.parametrize("bursts", [[5], [0, 4], [3, 9], [20]], ids=str)
def test_sound_keeps_the_players_times(bursts, kind):
    (window,) = Recording(film(bursts, kind), CONFIG).windows(480_000)
    loud = window.start + np.flatnonzero(np.abs(window.samples) > 0.1) / 16000
    assert loud[np.diff(loud, prepend=-9) > 1] == pytest.approx(bursts, abs=0.2)
