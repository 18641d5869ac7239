"""Isolated decoders stay within their limits, and end with their request and with their parent."""

import asyncio
import io
import signal
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image

from hpu_mm import RequestError
from hpu_mm.config import EngineConfig
from hpu_mm.multimodal import decoder_process, images
from hpu_mm.multimodal.decoder_process import IsolatedDecoder
from hpu_mm.multimodal.images import OpenedImage
from hpu_mm.multimodal.pools import JobCost, WorkerPools
from tests.support.inputs import costly
from tests.support.serving import wait_for

CONFIG = EngineConfig(model="m")
MIB = 2**20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this")


@pytest.fixture
def decoder(tmp_path):
    """Returns a function that makes an isolated decoder from Python source code."""

    def make(code):
        (tmp_path / "script.py").write_text(f"import os, sys, time\n{code}")
        return IsolatedDecoder(tmp_path / "script.py", b"content")

    return make


@pytest.fixture
def sleeper(decoder, tmp_path):
    """Returns a decoder that sleeps, and a function that waits for it to start and returns its process."""
    mark = tmp_path / "pid"

    def started():
        wait_for(lambda: mark.exists() and mark.read_text(), 30)
        return psutil.Process(int(mark.read_text()))

    return decoder(f"with open({str(mark)!r}, 'w') as f: print(os.getpid(), file=f)\ntime.sleep(60)"), started


def test_a_decoder_is_killed_past_its_cpu_time_or_its_wall_time(decoder, monkeypatch):
    busy = decoder("while time.process_time() < 2: pass")
    assert busy.run([], 1, 256 * MIB).was_killed
    monkeypatch.setattr(decoder_process, "_WALL_SECONDS_PER_CPU_SECOND", 0.3)
    assert decoder("time.sleep(9)").run([], 1, 256 * MIB).was_killed


@on_linux
def test_a_decoder_has_a_memory_limit(decoder):
    hungry = decoder("print(len(bytearray(int(sys.argv[1]))))")
    assert hungry.run([MIB], 5, 256 * MIB) == (0, b"1048576\n")
    assert hungry.run([300 * MIB], 5, 256 * MIB) == (1, b"")


def test_decoders_beyond_the_bound_wait(decoder, monkeypatch):
    monkeypatch.setattr(decoder_process, "_process_slots", threading.BoundedSemaphore(1))
    timed = decoder("print(time.time()); time.sleep(0.5); print(time.time())")
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda _: timed.run([], 5, 256 * MIB), range(2))
    first, second = sorted(list(map(float, result.output.split())) for result in results)
    assert first[1] < second[0]


def test_a_decoder_ends_with_its_request(sleeper):
    decoder, started = sleeper

    async def cancel_once_started():
        task = asyncio.create_task(WorkerPools(MIB).run(JobCost(), decoder.run, [], 60, 256 * MIB))
        process = await asyncio.to_thread(started)
        task.cancel()
        return process

    process = asyncio.run(cancel_once_started())
    wait_for(lambda: not process.is_running(), 5)


@on_linux
def test_a_decoder_ends_when_its_parent_is_killed(sleeper, tmp_path):
    code = f"""
from hpu_mm.multimodal.decoder_process import IsolatedDecoder
IsolatedDecoder({str(tmp_path / "script.py")!r}, b"content").run([], 60, 2**28)
"""
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        child = sleeper[1]()
        parent.send_signal(signal.SIGKILL)

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended, 5)


def test_a_jpeg_of_many_scans_is_stopped_in_a_process(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_MIN_CPU_SECONDS", -4)  # Its 9 megapixels add 4.5 s to this.
    monkeypatch.setattr(OpenedImage, "_decode_in_thread", None)
    (tmp_path / "slow.jpg").write_bytes(costly.jpeg_of_many_scans())
    with pytest.raises(RequestError, match="takes too long to decode"):
        OpenedImage(tmp_path / "slow.jpg", CONFIG).decode()


def test_a_slow_image_with_an_ordinary_header_is_stopped_in_its_thread(monkeypatch):
    monkeypatch.setattr(images, "_MIN_CPU_SECONDS", 0.05)
    Image.new("RGB", (8, 8)).save(buffer := io.BytesIO(), "PNG")
    content = buffer.getvalue()
    start = content.index(b"IDAT") - 4
    empty_chunk = bytes(4) + b"IDAT" + zlib.crc32(b"IDAT").to_bytes(4, "big")
    with pytest.raises(RequestError, match="takes too long to decode"):
        OpenedImage(content[:start] + empty_chunk * 500_000 + content[start:], CONFIG).decode()


def test_an_isolated_decoder_reports_why_an_image_is_broken(monkeypatch):
    monkeypatch.setattr(images, "QUICK_WORK", 0)
    monkeypatch.setattr(OpenedImage, "_decode_in_thread", None)
    assert OpenedImage(b"P3 1 1 255 9 8 7", CONFIG).decode().getpixel((0, 0)) == (9, 8, 7)
    with pytest.raises(RequestError, match=r"cannot be decoded \(not enough image data"):
        OpenedImage(b"P3 2 2 255 9 8 7", CONFIG).decode()
