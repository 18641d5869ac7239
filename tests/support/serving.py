"""A real server process on loopback."""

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
from contextlib import contextmanager
from pathlib import Path

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families


def data_url(image, kind="PNG"):
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def as_json(messages):
    """With PIL images as data URLs."""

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
        """A socket that has sent the headers and `content`, for a client that then misbehaves."""
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port))
        head = f"POST {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key or self._key}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n"
        connection.sendall(head.encode() + content)
        return connection

    @contextmanager
    def watching_memory(self):
        """Yields a function that gives the peak of its resident memory so far, above that at the start."""

        def status(name):
            return 1024 * int(re.search(rf"{name}:\s+(\d+)", (folder / "status").read_text())[1])

        folder = Path("/proc", str(self.process.pid))
        (folder / "clear_refs").write_text("5")  # resets the peak
        before = status("VmRSS")
        yield lambda: status("VmHWM") - before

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
def serving(model, *flags, env=None, key="secret", start_seconds=120):
    command = [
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
        process = subprocess.Popen([*command, *map(str, flags)], stderr=log, env=env)
        try:
            yield Server(process, log, key, start_seconds)
        finally:
            process.kill()
            process.wait()
