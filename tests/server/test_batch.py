import json
import signal
import subprocess
import sys

import pytest

from tests.support import chats
from tests.support.serving import as_json, wait_for


def line(custom_id, chat, **more):
    body = {
        "model": "any",
        "messages": as_json(chat),
        "temperature": 0,
        "max_tokens": chats.ANSWER_TOKENS,
        **more,
    }
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body})


def rows(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


@pytest.fixture
def ask(mllama, tmp_path):
    return [
        "generate",
        mllama,
        "--dtype=float32",
        "--input",
        tmp_path / "in.jsonl",
        "--output",
        tmp_path / "out.jsonl",
    ]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")]
)
def test_bad_lines_get_error_rows_and_the_rest_run(run, ask, tmp_path, expected, encoding, newline):
    first, second = chats.mixed_chats()[:2]
    lines = [
        line("a", first, logprobs=True),
        "{broken",
        line("a", second),
        line("b", second, top_p=9),
        "[]",
        line("c", second),
    ]
    (tmp_path / "in.jsonl").write_bytes(newline.join(lines).encode(encoding))
    assert run(*ask)[:2] == (0, "2 answered, 4 failed, 0 done before\n")
    written = rows(tmp_path / "out.jsonl")
    assert [(row["custom_id"], row["response"]["status_code"]) for row in written] == [
        *[("a", 200), (None, 400), ("a", 400), ("b", 400), (None, 400), ("c", 200)]
    ]
    scored = written[0]["response"]["body"]["choices"][0]["logprobs"]["content"]
    assert [entry["logprob"] for entry in scored] == pytest.approx(
        expected("mllama-tiny")[0].logprobs, abs=1e-3
    )
    assert "top_p must be" in written[3]["error"]["message"]


def test_after_a_kill_it_goes_on(run, ask, tmp_path):
    ids, output = [str(index) for index in range(80)], tmp_path / "out.jsonl"
    (tmp_path / "in.jsonl").write_text("\n".join(line(key, [chats.user(key)]) for key in ids))
    command = [sys.executable, "-m", "hpu_mm", *ask, "--max-num-seqs=1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: output.exists() and output.read_text().count("\n") > 2)
        process.send_signal(signal.SIGSTOP)  # or else it might finish while the second run starts
        try:
            refusal = run(*ask)[2]
        finally:
            process.kill()
    assert "another run is writing" in refusal
    output.write_bytes(output.read_bytes()[:-40])
    kept = output.read_text().rpartition("\n")[0]
    assert 2 <= json.loads(run(*ask, "--json")[1])["done_before"] < 80
    assert output.read_text().startswith(kept)
    assert [row["custom_id"] for row in rows(output)] == ids
    assert json.loads(run(*ask, "--json")[1]) == {"answered": 0, "failed": 0, "done_before": 80}


@pytest.mark.parametrize("content", ["my notes", '{"a": 1}\n', '{"id": "x", "format": 2}\n'])
def test_another_file_is_left_alone(run, ask, tmp_path, content):
    (tmp_path / "in.jsonl").write_text(line("a", [chats.user("hi")]))
    (tmp_path / "out.jsonl").write_text(content)
    assert (run(*ask)[0], (tmp_path / "out.jsonl").read_text()) == (2, content)
