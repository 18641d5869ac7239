import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import on_card
from tests.support.marks import cases
from tests.support.scripted import events
from tests.support.serving import serving, wait_for
from tests.support.soak import soak

LIMITS = ["--dtype=float32", "--max-model-len=256", "--block-size=16"]
LONG = {"model": "m", "prompt": "a", "max_tokens": 250, "stream": True, "extra_body": {"ignore_eos": True}}


@pytest.mark.lengthy
@pytest.mark.parametrize("requests", cases([800, 2000], usual=lambda requests: requests == 800))
def test_a_soak_and_then_a_drain(mllama, requests):
    with serving(mllama, *LIMITS) as server:
        halfway, end = soak(server, requests=requests, clients=64, distinct=100)
        assert end < 1.03 * halfway
        chunks = iter(server.client.completions.create(**LONG))
        next(chunks)
        server.process.terminate()
        assert len(list(chunks)) == 249
        assert server.process.wait(30) == 0


@pytest.mark.card
def test_a_soak_on_the_card(mllama):
    with serving(
        mllama, *LIMITS, "--max-num-seqs=4", "--max-num-batched-tokens=64", env=on_card.environment()
    ) as server:
        soak(server, requests=60, clients=8, distinct=8)
        assert server.metric("hpu_mm:late_compilations_total") == 0
        assert server.metric("hpu_mm:bucket_hits_total") > 100
        assert server.metric("hpu_mm:padding_perc") > 0


def test_a_taken_port_or_an_empty_key_is_refused_first(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = run("serve", "no-such-model", "--port", taken.getsockname()[1])
    assert (status, "change --host or --port" in errors) == (2, True)
    assert "the API key is empty" in run("serve", "no-such-model", "--api-key=")[2]


@pytest.mark.lengthy
@pytest.mark.parametrize(("seconds", "presses_ctrl_c_again"), [(1, False), (600, True)])
def test_requests_that_outlast_the_drain_get_their_apis_errors(mllama, seconds, presses_ctrl_c_again):
    endless = {"model": "m", "min_tokens": 30000}
    messages = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 30000}
    bodies = {
        "/v1/chat/completions": messages,
        "/v1/messages": messages,
        "/v1/responses": {"input": "a", "max_output_tokens": 30000},
    }
    with (
        serving(mllama, "--dtype=float32", "--max-model-len=32768", f"--drain-seconds={seconds}") as server,
        ThreadPoolExecutor(6) as pool,
        server.begin_post("/v1/completions", 100, b"{") as uploading,
    ):
        replies = {
            (path, stream): pool.submit(server.http.post, path, json=endless | body | {"stream": stream})
            for path, body in bodies.items()
            for stream in (False, True)
        }
        wait_for(lambda: server.metric("vllm:num_requests_running") == 6)
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: f"open requests have {seconds} s" in server.log)
        if presses_ctrl_c_again:
            server.process.send_signal(signal.SIGINT)
        for (path, stream), reply in replies.items():
            reply = reply.result()
            last = events(reply)[-1] if stream else reply.json()
            assert reply.status_code == (200 if stream else 503)
            assert "shut down" in last.get("response", last)["error"]["message"]
            assert (last.get("type") == "error") == (path == "/v1/messages")
        assert uploading.recv(4096).startswith(b"HTTP/1.1 503")
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log
