"""These tests kill or stop each of the server's processes in turn, and watch the memory that they share."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.support import chats
from tests.support.inputs.costly import CHAT, HELLO, TEXT, with_images
from tests.support.scripted import events
from tests.support.serving import data_url, have_ended, serving, shared_mappings, wait_for

LIMITS = ["--dtype=float32", "--max-model-len=32768", "--max-num-seqs=8"]
ENDLESS = {"model": "m", "min_tokens": 25000}
BODIES = {
    TEXT: {"prompt": "a", "max_tokens": 25000},
    CHAT: {"messages": HELLO, "max_tokens": 25000},
    "/v1/messages": {"messages": HELLO, "max_tokens": 25000},
    "/v1/responses": {"input": "a", "max_output_tokens": 25000},
}


@pytest.fixture(scope="module")
def phi(checkpoint):
    """Returns a model whose tiles are large enough to cross in shared memory."""
    return checkpoint("phi3v-tiny")


@contextmanager
def endless_picture_stream(server, picture=0):
    body = with_images(data_url(chats.picture(picture))) | ENDLESS | {"max_tokens": 25000, "stream": True}
    with server.http.stream("POST", CHAT, json=body) as reply:
        lines = reply.iter_lines()
        assert "choices" in next(lines)
        yield lines


def probe(server, path):
    with suppress(httpx.TransportError):
        return server.http.get(path).status_code
    return None


def test_when_the_engine_is_killed_each_api_reports_it_and_the_server_exits(mllama):
    with (
        serving(mllama, *LIMITS) as server,
        ThreadPoolExecutor(8) as pool,
        server.begin_post(TEXT, 100, b"{") as uploading,
    ):
        replies = {
            (path, stream): pool.submit(server.http.post, path, json=ENDLESS | body | {"stream": stream})
            for path, body in BODIES.items()
            for stream in (False, True)
        }
        wait_for(lambda: server.metric("vllm:time_to_first_token_seconds_count") == 8)
        server.core.kill()
        for (path, stream), reply in replies.items():
            reply = reply.result()
            last = events(reply)[-1] if stream else reply.json()
            assert reply.status_code == (200 if stream else 503)
            assert (
                last.get("response", last)["error"]["message"] == "the engine's process was killed by SIGKILL"
            )
            assert (last.get("type") == "error") == (path == "/v1/messages")
            assert (last.get("type") == "response.failed") == (stream and path == "/v1/responses")
        assert {probe(server, path) for path in ("/health", "/live")} <= {503, None}
        assert uploading.recv(4096).startswith(b"HTTP/1.1 503")
        assert server.process.wait(30) == 1
        assert "hpu-mm: error: the engine's process was killed by SIGKILL" in server.log
        assert "Traceback" not in server.log


@pytest.mark.lengthy
def test_when_a_rank_is_killed_the_engine_and_the_server_exit(mllama):
    with serving(mllama, *LIMITS, "--distributed-executor-backend=mp") as server:
        core = server.core
        (rank,) = core.children()
        with endless_picture_stream(server) as lines:
            rank.kill()
            last = [line for line in lines if line.startswith("data: {")][-1]
        assert json.loads(last[6:])["error"]["message"] == "rank 0: the worker process was killed by SIGKILL"
        assert server.process.wait(30) == 1
        assert have_ended([core])
        assert "Traceback" not in server.log


@pytest.mark.lengthy
def test_when_the_server_is_killed_no_process_is_left_to_hold_shared_memory(phi):
    with serving(phi, *LIMITS, "--distributed-executor-backend=mp") as server:
        with endless_picture_stream(server):
            descendants = psutil.Process(server.process.pid).children(recursive=True)
            assert len(descendants) == 2
            assert shared_mappings(server.core.pid)
            named = [
                x.path for x in server.core.memory_maps() if "/dev/shm" in x.path and "deleted" not in x.path
            ]
            server.process.kill()
            wait_for(lambda: have_ended(descendants), 10)
        assert named == []  # The kernel frees memory that has no name along with its last process.


@pytest.mark.lengthy
def test_pixels_are_held_once_for_as_long_as_a_request_uses_them_and_a_hang_fails_liveness(phi):
    with serving(phi, *LIMITS, "--worker-timeout=0.4") as server:
        core = server.core
        with endless_picture_stream(server), endless_picture_stream(server):
            assert len(shared_mappings(core.pid)) == 1
            with endless_picture_stream(server, picture=1):
                assert len(shared_mappings(core.pid)) == 2
                assert shared_mappings(core.pid) == shared_mappings(server.process.pid)
        wait_for(lambda: not (shared_mappings(core.pid) or shared_mappings(server.process.pid)), 10)

        core.send_signal(signal.SIGSTOP)
        wait_for(lambda: probe(server, "/live") == 503, 10)
        core.send_signal(signal.SIGCONT)
        wait_for(lambda: probe(server, "/live") == 200, 10)
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert have_ended([core])


@pytest.mark.lengthy
def test_a_tiny_dev_shm_serves_pictures(phi):
    mount = 'mount -t tmpfs -o size=64k none /dev/shm && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run(["env", *wrapper, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this host lets no test mount a /dev/shm of its own")
    with serving(phi, *LIMITS, wrapper=wrapper) as server, endless_picture_stream(server):
        assert sum(shared_mappings(server.core.pid).values()) > 2**20
