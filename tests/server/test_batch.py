import json
import re
import resource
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
    status, printed, log = run(*ask)
    assert (status, printed) == (0, "2 answered, 4 failed, 0 done before\n")
    assert re.search(r"line \d+: top_p must be", log)
    assert run(*ask, "--strict")[:2] == (1, "0 answered, 4 failed, 2 done before\n")
    written = rows(tmp_path / "out.jsonl")
    assert [(row["custom_id"], row["response"]["status_code"]) for row in written] == [
        *[("a", 200), (None, 400), ("a", 400), ("b", 400), (None, 400), ("c", 200)]
    ]
    scored = written[0]["response"]["body"]["choices"][0]["logprobs"]["content"]
    assert [entry["logprob"] for entry in scored] == pytest.approx(
        expected("mllama-tiny")[0].logprobs, abs=1e-3
    )
    assert "top_p must be" in written[3]["error"]["message"]


@pytest.mark.lengthy
def test_after_a_kill_it_goes_on(run, ask, tmp_path):
    ids, output = [str(index) for index in range(80)], tmp_path / "out.jsonl"
    (tmp_path / "in.jsonl").write_text("\n".join(line(key, [chats.user(key)]) for key in ids))
    command = [sys.executable, "-m", "hpu_mm", *ask, "--max-num-seqs=1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: output.exists() and output.read_text().count("\n") > 2)
        process.send_signal(signal.SIGSTOP)  # Otherwise the first run might finish while the second starts.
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


@pytest.mark.parametrize(
    "content", ["my notes", "PK\0\0notes\n", "\0\0notes\n", '{"a": 1}\n', '{"id": "x", "format": 2}\n']
)
def test_another_file_is_left_alone(run, ask, tmp_path, content):
    (tmp_path / "in.jsonl").write_text(line("a", [chats.user("hi")]))
    (tmp_path / "out.jsonl").write_text(content)
    assert (run(*ask)[0], (tmp_path / "out.jsonl").read_text()) == (2, content)


def test_failed_rows_run_again_and_leave_one_row_a_line(run, ask, tmp_path):
    short, long = [chats.user("hi")], [chats.user("word " * 60)]
    (tmp_path / "in.jsonl").write_text("\n".join([line("a", long), line("b", short), "{", line("c", long)]))
    assert run(*ask, "--max-model-len=8")[:2] == (1, "0 answered, 4 failed, 0 done before\n")
    assert run(*ask, "--max-model-len=128")[:2] == (0, "1 answered, 3 failed, 0 done before\n")
    answered = rows(tmp_path / "out.jsonl")[1]
    (tmp_path / "in.jsonl").write_text("\n".join([line("a", long), line("b", short), line("c", long)]))
    assert run(*ask, "--strict")[:2] == (0, "2 answered, 0 failed, 1 done before\n")
    written = rows(tmp_path / "out.jsonl")
    assert [(row["custom_id"], row["error"]) for row in written] == [("a", None), ("b", None), ("c", None)]
    assert written[1] == answered


@pytest.mark.lengthy
def test_from_a_pipe_to_a_pipe(mllama):
    files = "--input=/dev/stdin", "--output=/dev/stdout"
    command = [sys.executable, "-m", "hpu_mm", "generate", mllama, "--dtype=float32", *files]
    lines = "\n".join(line(key, [chats.user(key)]) for key in "abcde")
    done = subprocess.run(command, input=lines, capture_output=True, text=True, check=True)
    assert [json.loads(row)["custom_id"] for row in done.stdout.splitlines()] == list("abcde")
    assert "5 answered" in done.stderr


@pytest.mark.parametrize(
    ("device", "status", "message"), [("/dev/null", 0, "1 answered"), ("/dev/full", 2, "No space left")]
)
def test_to_a_device(run, ask, tmp_path, device, status, message):
    (tmp_path / "in.jsonl").write_text(line("a", [chats.user("hi")]))
    found, printed, log = run(*ask, "--output", device)
    assert (found, message in (log if status else printed)) == (status, True)


@pytest.mark.lengthy
def test_a_full_disk_costs_only_the_rows_that_did_not_fit(run, ask, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    (tmp_path / "in.jsonl").write_text("\n".join(line(key, [chats.user(key)]) for key in "abcdefgh"))
    command = [sys.executable, "-B", "-m", "hpu_mm", *ask]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_file_size)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "cannot be written: File too large" in done.stderr.splitlines()[-1]
    assert json.loads(run(*ask, "--json")[1])["done_before"] > 0
    assert [row["custom_id"] for row in rows(tmp_path / "out.jsonl")] == list("abcdefgh")


@pytest.mark.parametrize(
    ("damage", "kept"),
    [
        (lambda a, b, c: a + b + c + bytes(5000), 3),
        (lambda a, b, c: a + b[:90] + bytes(5000), 1),
        (lambda a, b, c: a + bytes(len(b)) + c, 2),
        (lambda a, b, c: a + b[:50] + bytes(99) + b[149:] + c, 2),
        (lambda a, b, c: bytes(4096), 0),
    ],
)
def test_after_a_power_cut_it_goes_on(run, ask, tmp_path, damage, kept):
    output = tmp_path / "out.jsonl"
    (tmp_path / "in.jsonl").write_text("\n".join(line(key, [chats.user(key)]) for key in "abc"))
    run(*ask)
    output.write_bytes(damage(*output.read_bytes().splitlines(keepends=True)))
    assert json.loads(run(*ask, "--json")[1]) == {"answered": 3 - kept, "failed": 0, "done_before": kept}
    assert [row["custom_id"] for row in rows(output)] == list("abc")
