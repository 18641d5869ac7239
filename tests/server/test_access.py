"""These tests check what a client can learn of the server's files and caches, and what needs the API key."""

import json
import os
import re
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

from hpu_mm import Segment, Transcript
from hpu_mm.speech.subtitles import subtitles
from tests.support import chats
from tests.support.scripted import events, in_process
from tests.support.serving import serving


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Returns a folder of pictures, of which the server may read only those under open/."""
    root = tmp_path_factory.mktemp("pictures")
    (root / "open").mkdir()
    for name in ("secret.png", "open/a #1%20.png"):
        chats.picture(0).save(root / name)
    os.mkfifo(root / "open/pipe")
    return root


@pytest.fixture(scope="module")
def server(checkpoint, folder):
    flags = "--dtype=float32", "--allowed-local-media-path", folder / "open"
    with serving(checkpoint("qwen2.5-vl-tiny"), *flags) as running:
        yield running


def parts_naming(source):
    return [
        {"type": "image", "image": source},
        {"type": "image_pil", "image_pil": source},
        {"type": "image_url", "image_url": {"url": source}},
        {"type": "video", "video": [source, source]},
        {"type": "video", "video": [source], "fps": 1},
    ]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/tokenize"])
def test_over_http_no_string_is_a_path(server, folder, route):
    def post(part):
        limit = {} if route == "/tokenize" else {"max_tokens": 1}
        return server.http.post(route, json={"messages": [chats.user(part)], **limit}, timeout=20)

    for name in ("secret.png", "missing.png", "open/a #1%20.png", "open/pipe"):
        for part in [*parts_naming(str(folder / name)), {"type": "video", "video": str(folder / name)}]:
            reply = post(part)
            assert (reply.status_code, "the URL must start with" in reply.text) == (400, True)
    for part in parts_naming((folder / "open/a #1%20.png").as_uri()):
        assert post(part).status_code == 200
    assert post(parts_naming((folder / "open/pipe").as_uri())[0]).status_code == 400


def test_in_a_batch_file_a_path_is_a_file_url(run, checkpoint, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    sources = [str(folder / "open/a #1%20.png"), "open/a #1%20.png", "secret.png", "missing.png"]
    lines = [
        json.dumps({"custom_id": str(part), "body": {"messages": [chats.user(part)], "max_tokens": 1}})
        for source in sources
        for part in parts_naming(source)
    ]
    (tmp_path / "in").write_text("\n".join(lines))
    files = "--input", tmp_path / "in", "--output", tmp_path / "out"
    run(
        "generate",
        checkpoint("qwen2.5-vl-tiny"),
        "--dtype=float32",
        *files,
        "--allowed-local-media-path=open",
    )
    errors = [json.loads(row)["error"] for row in (tmp_path / "out").read_text().splitlines()]
    assert errors[:10] == [None] * 10
    assert ["outside allowed_local_media_path" in error["message"] for error in errors[10:]] == [True] * 10


@pytest.mark.parametrize(("path", "status"), [("/health", b"405"), ("/tokenize", b"401")])
def test_no_body_is_awaited_without_the_key(server, path, status):
    with server.begin_post(path, 60_000_000, b"{", key="wrong") as connection:
        connection.settimeout(20)
        assert connection.recv(99).split()[1] == status


@pytest.fixture
def ray(monkeypatch):
    """Replaces Ray with a mock that starts nothing."""
    stand_in = mock.MagicMock(**{"is_initialized.return_value": False})
    with mock.patch.dict(sys.modules, dict.fromkeys(("ray", "ray.util.scheduling_strategies"), stand_in)):
        for name in ("hpu_mm.executors.on_ray", "hpu_mm.server.replicas"):
            sys.modules.pop(name, None)
        monkeypatch.delenv("RAY_USAGE_STATS_ENABLED", raising=False)
        yield stand_in


def test_replicas_get_the_key_and_the_limits(ray, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    import_module("hpu_mm.server.replicas").application({"model": "m", "max_queue": "7"})
    _, settings, _ = ray.serve.deployment().bind.call_args.args
    assert (settings.api_key, settings.max_queue) == (["secret"], 7)


def test_a_ray_head_of_ours_has_no_reason_to_ask_the_clouds(ray, monkeypatch, tmp_path):
    def start_head(**options):
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert (Path.home() / "ray_bootstrap_config.yaml").read_text() == "{}"
        assert (Path.home() / ".cache").read_text() == "models"

    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".cache").write_text("models")
    ray.init.side_effect = start_head
    import_module("hpu_mm.server.replicas").application({"model": "m"})
    assert ray.init.call_count == 1
    assert [path.name for path in Path.home().iterdir()] == [".cache"]


@pytest.mark.parametrize("vtt", [False, True])
def test_a_transcript_stays_text_in_subtitles(vtt):
    said = ["00:00:05,000 ---> 00:00:06,000", "<font color=red>a\n\nb", r"{\an8}up\N"][: 3 - vtt]
    written = subtitles(Transcript("", "en", 9, [Segment(0, 1, text) for text in said]), vtt)
    cues = written.removeprefix("WEBVTT\n\n").split("\n\n")
    assert [len(cue.splitlines()) for cue in cues] == [3] * len(said)
    assert not any(re.search(r"[<>{\\]", cue.splitlines()[2]) for cue in cues)
    assert "font color=red" in cues[1]


@pytest.mark.parametrize("is_reported", [True, False])
def test_a_server_can_keep_cache_hits_to_itself(checkpoint, is_reported):
    messages = [{"role": "user", "content": "bako mide " * 30}]
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    settings = {"enable_prompt_tokens_details": is_reported}
    with in_process(checkpoint("llama-tiny"), settings, block_size=16) as client:

        def post(path, **body):
            return client.post(path, json={"model": str(checkpoint("llama-tiny")), **body})

        post("/v1/chat/completions", messages=messages, max_tokens=1)
        chat = post("/v1/chat/completions", messages=messages, max_tokens=1).json()["usage"]
        streamed = events(post("/v1/chat/completions", messages=messages, max_tokens=1, **stream))[-1][
            "usage"
        ]
        message = post("/v1/messages", messages=messages, max_tokens=1).json()["usage"]
        response = post("/v1/responses", input=messages, max_output_tokens=1).json()["usage"]

    cached = (chat["prompt_tokens"] - 1) // 16 * 16 * is_reported
    assert chat == streamed
    assert chat.get("prompt_tokens_details") == ({"cached_tokens": cached} if is_reported else None)
    assert message["cache_read_input_tokens"] == response["input_tokens_details"]["cached_tokens"] == cached
    assert message["input_tokens"] == chat["prompt_tokens"] - cached
