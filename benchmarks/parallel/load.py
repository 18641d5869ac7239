"""Starts a server whose engines run a benchmark's own module, and sends it requests from bare sockets."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from hpu_mm import cli
from hpu_mm.engine import process
from tests.support.serving import Server


@contextmanager
def serving(module: str, *arguments: object) -> Iterator[Server]:
    """Runs `module` as a program, which must pass its arguments to `serve_with`."""
    command = [sys.executable, "-m", module, "serve", *map(str, arguments), "--port=0", "--api-key=secret"]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stderr=log) as running:
        try:
            yield Server(running, log, "secret", start_seconds=600)
        finally:
            running.kill()


def serve_with(module: str) -> int:
    """Runs the command line, with the function `main` of `module` as the program of each engine's process."""
    start_child = process.start_child
    process.start_child = lambda _, *arguments, **options: start_child(module, *arguments, **options)
    return cli.main()


def chat(messages: list, max_tokens: int, stream: bool) -> bytes:
    options = {"max_tokens": max_tokens, "stream": stream, "ignore_eos": True, "temperature": 0}
    return json.dumps({"messages": messages, **options}).encode()


def seconds_to_answer(server: Server, bodies: Iterable[bytes], clients: int) -> float:
    """Sends the chats from `clients` closed loops, and returns the time until the last one is answered.

    The clients parse nothing and read in bursts, because they share the machine with the server.
    """
    unsent = iter(bodies)

    async def client() -> None:
        for body in unsent:
            reader, writer = await asyncio.open_connection("127.0.0.1", server.http.base_url.port)
            head = "POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\n"
            head += (
                f"Connection: close\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
            )
            writer.write(head.encode() + body)
            reply = b""
            while data := await reader.read(2**20):
                reply += data
                if b'"length"' not in data:
                    writer.transport.pause_reading()
                    await asyncio.sleep(0.1)
                    writer.transport.resume_reading()
            writer.close()
            assert b'"finish_reason": "length"' in reply, reply[-400:]

    async def run() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    started = time.perf_counter()
    asyncio.run(run())
    return time.perf_counter() - started
