"""No request exhausts the host's memory, or keeps others from being served."""

import io
import json
import select
import socket
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support import chats
from tests.support.inputs import costly
from tests.support.inputs.costly import CHAT, HELLO, JSON, TEXT, with_images
from tests.support.serving import data_url, serving, wait_for

MIB = 2**20
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
SHORT = {"prompt": "b", "max_tokens": 2}


@pytest.fixture(scope="module")
def server(mllama):
    limits = "--dtype=float32", "--max-model-len=4096", "--max-num-seqs=4", "--max-queue=124"
    with serving(mllama, *limits, "--max-upload-bytes=70000000", "--allow-private-media-hosts") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(autouse=True)
def nothing_is_left(request):
    yield
    if "server" in request.fixturenames:
        running = request.getfixturevalue("server")
        wait_for(lambda: not running.metric("hpu_mm:queue_bytes"), 30)


def begin(server, body):
    content = json.dumps(body).encode()
    return server.begin_post(TEXT, len(content), content)


@pytest.mark.parametrize("name", costly.BAD_LISTS)
def test_a_malformed_or_oversized_list(server, name):
    route, make, words = costly.BAD_LISTS[name]
    content = make()
    with server.watching_memory() as growth:
        reply = server.http.post(route, content=content, headers=JSON)
    assert (reply.status_code, words in reply.text, len(reply.text) < 400) == (400, True, True), reply.text[
        :400
    ]
    assert growth() < 200 * MIB


@pytest.mark.lengthy
def test_huge_images_take_turns(server):
    bodies = [with_images(costly.png(11_500, 11_500 - index)) | {"max_tokens": 1} for index in range(3)]
    with server.watching_memory() as growth, ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda body: server.http.post(CHAT, json=body), bodies))
    assert [reply.status_code for reply in replies] == [200] * 3
    assert growth() < 800 * MIB  # One image takes 630 MiB, as a palette image plus its RGB copy.
    with server.watching_memory() as growth:
        tokenized = server.http.post("/tokenize", json={"messages": bodies[0]["messages"]})
    assert tokenized.json()["count"] == replies[0].json()["usage"]["prompt_tokens"]
    assert growth() < 20 * MIB


@pytest.mark.lengthy
def test_a_slow_image_is_stopped_and_keeps_out_nobody(server):
    content = json.dumps(with_images(costly.jpeg_of_many_scans())).encode()
    process = psutil.Process(server.process.pid)
    earlier_children = set(process.children())
    with ExitStack() as clients:
        slow = [clients.enter_context(server.begin_post(CHAT, len(content), content)) for _ in range(4)]
        wait_for(lambda: set(process.children()) - earlier_children)  # A decoder process has started.
        others = [
            with_images(data_url(chats.picture(0))),
            {"messages": HELLO, "guided_regex": "a", "user": "a" * 10**5},
        ]
        assert [server.http.post(CHAT, json=body | {"max_tokens": 1}).status_code for body in others] == [
            200
        ] * 2
        assert not select.select(slow, [], [], 0)[0]
    wait_for(lambda: set(process.children()) <= earlier_children and process.cpu_percent(0.5) < 10, 5)
    reply = server.http.post(CHAT, content=content, headers=JSON)
    assert (reply.status_code, "takes too long to decode" in reply.text) == (400, True)


@pytest.mark.lengthy
def test_answers_count_as_they_grow(mllama):
    with serving(mllama, "--dtype=float32", "--max-model-len=32768", f"--max-queue-bytes={MIB}") as server:
        unlimited = {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "stop": list("aeiou")}
        assert {reply.status_code for reply in server.post_at_once(CHAT, 8, json=unlimited)} == {200}
        with begin(server, ENDLESS | {"max_tokens": 30_000}):
            wait_for(lambda: server.metric("vllm:num_requests_running"))
            cut = server.http.post(TEXT, json=ENDLESS | {"logprobs": 20})
        assert (cut.status_code, "--max-queue-bytes" in cut.text) == (429, True)
        wait_for(lambda: not server.metric("hpu_mm:queue_bytes") + server.metric("vllm:num_requests_running"))


def test_an_echo_is_whole_though_another_answer_hits_the_cache(server):
    ask = {"prompt": [[5, 6], [10 + i % 200 for i in range(3000)]], "n": 2, "echo": True, "logprobs": 1}
    for _ in range(2):
        choices = server.http.post(TEXT, json=ask | {"max_tokens": 2, "ignore_eos": True}).json()["choices"]
        assert [len(choice["logprobs"]["tokens"]) for choice in choices] == [4, 4, 3002, 3002]


def test_sizes_that_a_header_hides_are_refused(server):
    chats.picture(0, (16, 16)).save(tiff := io.BytesIO(), "TIFF", tiffinfo={65_000: 46_000, 65_001: 46_000})
    tiled = (
        tiff.getvalue()
        .replace(b"\xe8\xfd\x03\0", b"\x42\x01\x03\0")
        .replace(b"\xe9\xfd\x03\0", b"\x43\x01\x03\0")
    )
    assert "tiles are far larger" in server.http.post(CHAT, json=with_images(tiled)).text
    reply = server.http.post(CHAT, json=with_images(costly.png(10**8, 1)))
    assert (reply.status_code, "a side has over" in reply.text) == (400, True)


@pytest.mark.lengthy
def test_waiting_requests_stay_within_their_memory(checkpoint):
    limits = (
        "--dtype=float32",
        "--max-model-len=16384",
        "--max-num-seqs=1",
        "--mm-processor-kwargs=num_crops=16",
    )
    with serving(checkpoint("phi3v-tiny"), *limits, f"--max-queue-bytes={400 * MIB}") as server:
        pictures = [[data_url(chats.picture(4 * i + j, (8, 8))) for j in range(4)] for i in range(24)]
        with (
            begin(server, ENDLESS | {"max_tokens": 16_000}),
            server.watching_memory() as growth,
            ExitStack() as clients,
        ):
            wait_for(lambda: server.metric("vllm:num_requests_running"))
            contents = [json.dumps(with_images(*urls)).encode() for urls in pictures]
            sockets = [clients.enter_context(server.begin_post(CHAT, len(text), text)) for text in contents]
            # Each of these requests holds 88 MiB.
            wait_for(lambda: server.metric("vllm:num_requests_waiting") == 4)
            statuses = []
            for connection in sockets:
                connection.settimeout(0.3)
                with suppress(TimeoutError):
                    statuses.append(connection.recv(999).split()[1])
            assert statuses == [b"429"] * 20
            assert growth() < 2 * 400 * MIB
        wait_for(lambda: not server.metric("hpu_mm:queue_bytes"))
        assert server.http.post(TEXT, json=SHORT).status_code == 200


@pytest.mark.lengthy
def test_long_recordings_are_never_whole_in_memory(checkpoint):
    with serving(checkpoint("whisper-tiny"), "--dtype=float32") as server, server.watching_memory() as growth:
        files = {"file": costly.silent_flac(900)}
        replies = server.post_at_once("/v1/audio/transcriptions", 4, files=files, data={"language": "en"})
        assert [reply.json()["usage"]["seconds"] for reply in replies] == [900] * 4
        assert growth() < 100 * MIB  # The recordings' samples alone would take 220 MiB.
        junk = {"content": b"--a\r\nx", "headers": {"Content-Type": "multipart/form-data; boundary=a"}}
        for wrong in (
            junk,
            {"data": {"file": "a.wav"}},
            {"files": [("file", b"a")] * 2},
            {"files": {"a": b"a"}},
        ):
            assert server.http.post("/v1/audio/transcriptions", **wrong).status_code == 400


def test_logprobs_have_a_limit_and_an_echo_is_held_once(server):
    refused = server.http.post(TEXT, json=ENDLESS | {"n": 128, "logprobs": 20})
    assert (refused.status_code, "4,194,304 logprobs" in refused.text) == (400, True)
    echo = {"prompt": [7] * 1000, "echo": True, "logprobs": 20, "max_tokens": 1, "temperature": 0}
    (alone,) = server.http.post(TEXT, json=echo).json()["choices"]
    with server.watching_memory() as growth:
        reply = server.http.post(TEXT, json=echo | {"n": 127})
    assert growth() < len(reply.content) / 2
    for choice in reply.json()["choices"][::63]:
        assert choice["logprobs"]["tokens"] == alone["logprobs"]["tokens"]
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(
            alone["logprobs"]["token_logprobs"][1:], abs=1e-3
        )


def test_downloads_that_hang_hold_no_worker(server):
    with socket.create_server(("127.0.0.1", 0), backlog=99) as silent, ExitStack() as clients:
        content = json.dumps(with_images(f"http://127.0.0.1:{silent.getsockname()[1]}/a.png")).encode()
        waiting = [clients.enter_context(server.begin_post(CHAT, len(content), content)) for _ in range(48)]
        silent.settimeout(15)
        for _ in waiting:  # All of the downloads must be under way at once.
            clients.enter_context(silent.accept()[0])
        picture = with_images(data_url(chats.picture(0))) | {"max_tokens": 1}
        assert server.http.post(CHAT, json=picture).status_code == 200
        waiting[0].setblocking(False)
        with pytest.raises(BlockingIOError):
            waiting[0].recv(1)


def test_many_answers_do_not_take_every_seat(server):
    with begin(server, ENDLESS | {"n": 100}):
        wait_for(lambda: server.metric("vllm:num_requests_running") == 4)
        assert server.http.post(TEXT, json=SHORT, timeout=60).status_code == 200
        assert server.metric("vllm:num_requests_waiting") > 80


def test_uploads_have_a_budget_that_spares_small_bodies(server):
    with server.begin_post(CHAT, 65_000_000, b" " * 60_000_000):
        wait_for(lambda: server.metric("hpu_mm:queue_bytes") >= 60_000_000)
        refused = server.http.post(TEXT, json=SHORT | {"user": "a" * 20_000_000})
        assert (refused.status_code, "--max-upload-bytes" in refused.text) == (429, True)
        assert server.http.post(TEXT, json=SHORT).status_code == 200


@pytest.mark.lengthy
def test_clients_that_stall_are_dropped(server):
    def is_dropped(connection):
        connection.settimeout(0.05)
        with suppress(TimeoutError), suppress(ConnectionError):
            return not connection.recv(999)

    unread = {
        "prompt": [7] * 400,
        "n": 64,
        "logprobs": 20,
        "max_tokens": 300,
        "ignore_eos": True,
        "stream": True,
    }
    silent = socket.create_connection(("127.0.0.1", server.http.base_url.port))
    dripping, keyless = (
        server.begin_post(CHAT, 9999, b"{"),
        server.begin_post("/health", 9999, b"{", key="wrong"),
    )
    with silent, dripping, keyless, begin(server, unread):
        started = time.monotonic()
        dripping.settimeout(2)
        for _ in range(25):
            with suppress(TimeoutError):
                assert dripping.recv(999).split()[1] == b"408"
                break
            dripping.sendall(b" ")
        wait_for(lambda: all(map(is_dropped, (silent, dripping, keyless))), started + 60 - time.monotonic())
        # The stream that nobody reads held these bytes.
        wait_for(lambda: not server.metric("hpu_mm:queue_bytes"), 90)
        assert server.http.post(TEXT, json=SHORT | {"n": 128}).status_code == 200


@pytest.fixture
def wide_server(mllama):
    """Starts a server that runs 40 answers in one batch, so they end before a reader counts as stalled."""
    with serving(mllama, "--dtype=float32", "--max-num-seqs=40", "--max-queue=88") as running:
        yield running


@pytest.mark.lengthy
def test_a_slow_reader_gets_every_token(wide_server):
    server = wide_server
    ask = {"prompt": "a", "n": 40, "seed": 1, "max_tokens": 300, "ignore_eos": True, "logprobs": 20}
    texts, counts = [""] * 40, [0] * 40
    with server.http.stream("POST", TEXT, json=ask | {"stream": True}) as reply:
        wait_for(lambda: server.metric("vllm:num_requests_running"))
        wait_for(
            lambda: (
                not server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting")
            )
        )
        # The unread stream's answers have ended, so their places in the queue are free already.
        assert server.http.post(TEXT, json=SHORT | {"n": 128}).status_code == 200
        for line in reply.iter_lines():
            for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
                texts[choice["index"]] += choice["text"]
                counts[choice["index"]] += len(choice["logprobs"]["tokens"])
    assert counts == [300] * 40
    assert texts[:2] == [
        choice["text"] for choice in server.http.post(TEXT, json=ask | {"n": 2}).json()["choices"]
    ]


def test_the_api_describes_every_body(server):
    described = server.http.get("/openapi.json").json()
    schemas = described["components"]["schemas"]
    required = {}
    for path, methods in described["paths"].items():
        if "post" in methods:
            (content,) = methods["post"]["requestBody"]["content"].values()
            required[path] = schemas[content["schema"]["$ref"].rpartition("/")[2]].get("required")
    assert required == {
        CHAT: ["messages"],
        TEXT: ["prompt"],
        "/v1/audio/transcriptions": ["file"],
        "/v1/audio/translations": ["file"],
        "/v1/messages": ["messages"],
        "/v1/messages/count_tokens": ["messages"],
        "/v1/responses": ["input"],
        **dict.fromkeys(("/v1/embeddings", "/v2/embed", "/pooling", "/classify")),
        **{path: ["queries", "documents"] for path in ("/score", "/v1/score")},
        **{path: ["query", "documents"] for path in ("/rerank", "/v1/rerank", "/v2/rerank")},
        "/tokenize": None,
        "/detokenize": ["tokens"],
    }
    assert schemas["ChatBody"]["properties"]["tools"]["maxItems"] == 1024
    assert server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 1}).status_code == 200


@pytest.mark.lengthy
def test_the_stated_hour_is_taken(checkpoint):
    """Text for the first window shows that the whole hour of audio was read and accepted."""
    with io.BytesIO() as hour, serving(checkpoint("whisper-tiny"), "--dtype=float32") as server:
        with wave.open(hour, "wb") as writer:
            writer.setparams((1, 2, 16000, 0, "NONE", ""))
            writer.writeframes(bytes(2 * 16000 * 3600))
        form = {
            "files": {"file": hour.getvalue()},
            "data": {"stream": "true", "n": "1", "use_beam_search": "false"},
        }
        with server.http.stream("POST", "/v1/audio/transcriptions", **form) as reply:
            assert (reply.status_code, "transcript.text.delta" in next(reply.iter_lines())) == (200, True)
