"""Runs a real server process on the loopback interface for the tests."""

import base64
import io
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families


def data_url(image, kind="PNG"):
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def as_json(messages):
    """Returns the messages with each PIL image replaced by a data URL."""

    def part(given):
        is_image = given["type"] == "image_pil"
        return (
            {"type": "image_url", "image_url": {"url": data_url(given["image_pil"])}} if is_image else given
        )

    return [
        m if isinstance(m["content"], str) else m | {"content": list(map(part, m["content"]))}
        for m in messages
    ]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return found


def have_ended(processes):
    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_ended, processes))


def shared_mappings(pid):
    """Returns the size of each piece of the engine's shared memory that a process maps, by its inode."""
    rows = (
        line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "memfd:hpu-mm" in line
    )
    return {row[4]: int(row[0].split("-")[1], 16) - int(row[0].split("-")[0], 16) for row in rows}


class Server:
    def __init__(self, process, log, key, start_seconds=120):
        self.process, self._log = process, log

        def address():
            assert process.poll() is None, self.log
            return re.search(r"Serving at ([^\s\"]+)", self.log)

        self.url, self._key = wait_for(address, start_seconds)[1], key
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {key}"}, timeout=120, trust_env=False
        )
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0)

    @property
    def log(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode()

    def begin_post(self, path, length, content=b"", key=None):
        """Returns a socket that has sent a POST's headers and `content`, for a client that misbehaves."""
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port))
        head = f"POST {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key or self._key}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n"
        connection.sendall(head.encode() + content)
        return connection

    @property
    def core(self):
        """Returns the engine's process."""
        children = psutil.Process(self.process.pid).children()
        (core,) = (child for child in children if "hpu_mm.engine.process" in child.cmdline())
        return core

    @contextmanager
    def watching_memory(self):
        """Yields a function that returns how far the server's and the engine's memory have grown together.

        The growth is each process's peak of resident memory, plus the shared memory that is mapped just now.
        """

        def total(name):
            texts = ((folder / "status").read_text() for folder in folders)
            return sum(1024 * int(re.search(rf"{name}:\s+(\d+)", text)[1]) for text in texts)

        folders = [Path("/proc", str(pid)) for pid in (self.process.pid, self.core.pid)]
        for folder in folders:
            (folder / "clear_refs").write_text("5")  # This resets the peak.
        before = total("VmRSS")
        yield lambda: total("VmHWM") - before + sum(shared_mappings(self.core.pid).values())

    def post_at_once(self, path, count, **arguments):
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda _: self.http.post(path, **arguments), range(count)))

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        found = [sample.value for family in families for sample in family.samples if sample.name == name]
        assert found, name
        return sum(found)

    def wait_until_idle(self):
        names = ("vllm:num_requests_waiting", "vllm:kv_cache_usage_perc", "hpu_mm:encoder_cache_usage_perc")
        wait_for(lambda: not any(map(self.metric, names)), 30)


@contextmanager
def serving(model, *flags, env=None, key="secret", start_seconds=120, wrapper=()):
    command = [
        *wrapper,
        sys.executable,
        "-m",
        "hpu_mm",
        "serve",
        model,
        "--port=0",
        "--served-model-name=m",
        "--api-key",
        key,
    ]
    with tempfile.TemporaryFile() as log:
        env = env or {"OMP_NUM_THREADS": "1", **os.environ}
        env = {name: value for name, value in env.items() if name != "VLLM_ENABLE_V1_MULTIPROCESSING"}
        process = subprocess.Popen([*command, *map(str, flags)], stderr=log, env=env)
        try:
            yield Server(process, log, key, start_seconds)
        finally:
            process.kill()
            process.wait()
