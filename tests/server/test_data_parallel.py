"""These tests serve with two engines in real processes, on the CPU and on the simulated card."""

import fcntl
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hpu_mm.config import flag_name
from hpu_mm.traces.trace_file import HEADER
from tests.support import chats, on_card, reference, scripted
from tests.support.inputs.costly import CHAT, TEXT
from tests.support.marks import cases
from tests.support.serving import as_json, have_ended, serving, shared_mappings, wait_for
from tests.support.weights import adapters

SMALL = {"dtype": "float32", "max_model_len": 128, "block_size": 32, "max_num_seqs": 2, "seed": 3}
PLAN = on_card.ROOT / "cards/small/plan.json"
LONG = {"prompt": "a", "max_tokens": 30000, "ignore_eos": True, "stream": True}
ON_CPU = ["--device=cpu", "--dtype=float32", "--max-model-len=32768", "--max-num-seqs=8", "-dp", 2]


def flags_of(settings):
    return [f"{flag_name(name)}={value}" for name, value in settings.items()]


def samples(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [x for family in families for x in family.samples if x.name == name]


def by_engine(server, name):
    return [x.value for x in sorted(samples(server, name), key=lambda x: int(x.labels["engine"]))]


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def engine_process(server, number):
    """Returns the live process of an engine, or None between two of them."""
    for child in psutil.Process(server.process.pid).children():
        with suppress(psutil.Error):
            if child.environ().get("HPU_MM_ENGINE") == str(number):
                return child
    return None


def ask(client, chat, **options):
    body = {"messages": as_json(chat), "max_tokens": 6, "ignore_eos": True, "temperature": 0, **options}
    reply = client.post(CHAT, json=body | {"logprobs": True, "return_token_ids": True})
    assert reply.status_code == 200, reply.text
    (choice,) = reply.json()["choices"]
    return choice["token_ids"], pytest.approx([x["logprob"] for x in choice["logprobs"]["content"]], abs=1e-3)


def answers(client):
    """Returns greedy and sampled answers to questions with and without a picture, asked one at a time."""
    asked = [[chats.user(chats.picture(seed), "what is it?")] for seed in range(2)]
    asked += [[chats.user(text)] for text in ("hello", "why?")]
    return [ask(client, chat, temperature=temperature) for temperature in (0, 1) for chat in asked]


def last_event(server, body, enough):
    """Reads a stream until it has an error or `enough` is set, and returns its last event."""
    with server.http.stream("POST", TEXT, json=body) as reply:
        events = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))
        return next(event for event in events if "error" in event or enough.is_set())


def assert_equal(found, wanted):
    for (tokens, logprobs), (wanted_tokens, wanted_logprobs) in zip(found, wanted, strict=True):
        assert (tokens, logprobs.expected) == (wanted_tokens, wanted_logprobs)


@pytest.fixture(scope="module")
def of_one_engine(mllama):
    with scripted.in_process(mllama, **SMALL) as client:
        return answers(client)


@pytest.mark.card
@pytest.mark.parametrize(
    ("device", "ranks"),
    cases(
        ["cpu", *on_card.MODES], [1, 2], usual=lambda *case: case == ("lazy", 1), quick=lambda *case: False
    ),
)
def test_two_engines_give_the_answers_of_one(mllama, of_one_engine, tmp_path, device, ranks):
    host, temporary = tmp_path / "host", tmp_path / "tmp"
    host.mkdir(), temporary.mkdir()
    flags = [*flags_of(SMALL), "--data-parallel-size=2", f"--tensor-parallel-size={ranks}"]
    flags += [f"--record-trace={tmp_path / 'trace.csv'}", f"--profile-dir={tmp_path / 'profiles'}"]
    env = None
    if device != "cpu":
        flags += [f"--bucket-plan={PLAN}", "--limit-mm-per-prompt=image=1"]
        visible = {"HABANA_VISIBLE_MODULES": "6,7,2,3", "GAUDI_SIM_HOST": str(host)}
        env = on_card.environment(device, TMPDIR=str(temporary), **visible)
    with serving(mllama, *flags, env=env, start_seconds=400) as server:
        assert_equal(answers(server.http), of_one_engine)
        assert all(by_engine(server, "vllm:generation_tokens_total"))

        hits = server.metric("vllm:mm_cache_hits_total")
        for seed in (5, 6, 7):  # Plain turns would send each second question to the other engine.
            for question in ("what is it?", "and its colour?"):
                ask(server.http, [chats.user(chats.picture(seed), question)])
        assert server.metric("vllm:mm_cache_hits_total") == hits + 3

        processes = descendants(server)
        if env:
            holders = {int(card.name): psutil.Process(int(card.read_text())) for card in host.iterdir()}
            engines = {module: int(x.environ()["HPU_MM_ENGINE"]) for module, x in holders.items()}
            assert engines == ({6: 0, 7: 1} if ranks == 1 else {6: 0, 7: 0, 2: 1, 3: 1})
            assert by_engine(server, "hpu_mm:late_compilations_total") == [0, 0]
            assert server.log.rindex("[engine 0] Warm") < server.log.index("[engine 1] Loading the weights")
            assert len(list(temporary.glob("hpu-mm-recipes-*/*/recipes"))) == 1
        else:
            assert all(server.http.post(f"/{verb}_profile").is_success for verb in ("start", "stop"))
            assert [len(list(x.iterdir())) for x in (tmp_path / "profiles").iterdir()] == [ranks] * 2
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert have_ended(processes)
        assert not list(temporary.glob("hpu-mm-*"))
        assert "Traceback" not in server.log
    header, *rows = (tmp_path / "trace.csv").read_text().splitlines(keepends=True)
    assert (header, len(rows)) == (HEADER, 14)


@pytest.mark.lengthy
def test_a_killed_engine_fails_only_its_requests_and_comes_back_with_the_adapter(
    mllama, tmp_path, monkeypatch
):
    chat = chats.mixed_chats()[0]
    tuned = adapters.write(mllama, tmp_path, r=64, target_modules=adapters.EVERY_MAP)
    wanted = {"m": reference.greedy(mllama, chat, 6).logprobs, "a": tuned.greedy(chat, 6).logprobs}
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    with (
        ThreadPoolExecutor(8) as pool,
        serving(mllama, *ON_CPU, "--enable-lora", "--max-lora-rank=64") as server,
    ):
        body = {"lora_name": "a", "lora_path": str(tmp_path)}
        assert server.http.post("/v1/load_lora_adapter", json=body).is_success
        first, second = (engine_process(server, number) for number in range(2))
        assert not set(first.cpu_affinity()) & set(second.cpu_affinity()) or psutil.cpu_count(False) < 2

        enough = threading.Event()
        load = [pool.submit(last_event, server, LONG | {"model": "a"}, enough) for _ in range(6)]
        wait_for(lambda: server.metric("vllm:time_to_first_token_seconds_count") == 6)
        lost = by_engine(server, "vllm:num_requests_running")[1]
        in_use = [x.labels["running_lora_adapters"] for x in samples(server, "vllm:lora_requests_info")]
        assert in_use == ["a", "a"]
        assert shared_mappings(first.pid) == shared_mappings(second.pid) != {}  # The adapter is held once.
        second.kill()
        wait_for(lambda: by_engine(server, "hpu_mm:engine_restarts_total") == [0, 1])
        assert [server.http.get(path).status_code for path in ("/health", "/live")] == [200, 200]
        assert wanted["a"] == ask(server.http, chat, model="a")[1]
        assert by_engine(server, "vllm:num_requests_running") == [6 - lost, 0]
        enough.set()
        ends = [stream.result() for stream in load]
        failed = [end["error"]["message"] for end in ends if "error" in end]
        assert len(failed) == lost > 0
        assert all("engine 1 died" in message and "killed by SIGKILL" in message for message in failed)

        wait_for(lambda: by_engine(server, "hpu_mm:engine_up") == [1, 1])
        first.kill()  # Now only the restarted engine can answer.
        wait_for(lambda: by_engine(server, "hpu_mm:engine_restarts_total") == [1, 1])
        assert all(logprobs == ask(server.http, chat, model=name)[1] for name, logprobs in wanted.items())
        in_use = [x.labels["running_lora_adapters"] for x in samples(server, "vllm:lora_requests_info")]
        assert set(in_use) == {""}

        wait_for(lambda: engine_process(server, 0))  # A drain must end a restart that is under way.
        processes = descendants(server)
        draining = pool.submit(server.http.post, TEXT, json=LONG | {"max_tokens": 200})
        wait_for(lambda: server.metric("vllm:num_requests_running") or draining.done())
        server.process.terminate()
        assert scripted.events(draining.result())[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0
        assert have_ended(processes)
        assert "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.card
def test_stuck_ranks_give_up_their_cards_and_repeated_deaths_end_the_server(mllama, of_one_engine, tmp_path):
    flags = [*flags_of(SMALL), f"--bucket-plan={PLAN}", "--limit-mm-per-prompt=image=1", "-dp=2", "-tp=2"]
    env = on_card.environment(GAUDI_SIM_CARDS="4", GAUDI_SIM_HOST=str(tmp_path))
    with serving(mllama, *flags, env=env, start_seconds=400) as server:
        processes, engine = descendants(server), engine_process(server, 1)
        ranks = engine.children()
        for rank in ranks:  # A stopped rank cannot notice that its parent has died.
            rank.suspend()
        engine.kill()
        wait_for(lambda: have_ended(ranks), 30)
        wait_for(lambda: "Engine 1 is serving again" in server.log, 300)
        assert_equal(answers(server.http), of_one_engine)
        assert all(by_engine(server, "vllm:generation_tokens_total"))

        processes += descendants(server)
        engine_process(server, 1).children()[1].kill()
        for death in (2, 3):
            wait_for(lambda: server.log.count("Engine 1 has died") == death)  # noqa: B023 - It runs now.
            processes.append(wait_for(lambda: (x := engine_process(server, 1)) not in processes and x))
            processes[-1].kill()
        assert server.process.wait(60) == 1
        assert "rank 1: the worker process was killed by SIGKILL" in server.log
        cause = (
            "engine 1 has died 4 times in a row; the last cause: the engine's process was killed by SIGKILL"
        )
        assert f"hpu-mm: error: {cause}" in server.log
        assert have_ended(processes)


@pytest.mark.slow
def test_when_the_server_is_killed_no_engine_or_rank_is_left(mllama):
    with serving(mllama, *ON_CPU, "--distributed-executor-backend=mp") as server:
        processes = descendants(server)
        assert len(processes) == 4
        server.process.kill()
        wait_for(lambda: have_ended(processes), 10)


@pytest.mark.lengthy
@pytest.mark.card
def test_more_engines_than_cards_are_refused_before_any_starts(mllama):
    done = on_card.command(
        on_card.environment(GAUDI_SIM_CARDS="4"), "serve", mllama, "--port=0", "-dp", 3, "-tp", 2
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert (
        "--data-parallel-size 3 with --tensor-parallel-size 2 needs 6 Gaudi cards, and this host has 4"
        in done.stderr
    )


@pytest.mark.lengthy
@pytest.mark.card
def test_a_lone_engine_opens_only_the_module_that_it_was_given(mllama, tmp_path):
    env = on_card.environment(GAUDI_SIM_HOST=str(tmp_path), HABANA_VISIBLE_MODULES="5")
    with (tmp_path / "5").open("w") as card:
        fcntl.flock(card, fcntl.LOCK_EX)
        done = on_card.command(env, "profile", mllama)
    assert (done.returncode, "no Gaudi card is free among the modules 5" in done.stderr) == (2, True)
