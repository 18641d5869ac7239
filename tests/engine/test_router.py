"""Tests the router of data parallelism: its cache affinity, its balance and its bounded memory."""

import random
from collections import Counter

import pytest

from hpu_mm.engine.parallel import router as router_module
from hpu_mm.engine.parallel.router import Router
from hpu_mm.media import Media, MediaPiece, blank_tiles
from hpu_mm.request import Adapter, MediaSpan, Request
from hpu_mm.sampling_params import SamplingParams

BLOCK = 16
PARAMS = SamplingParams()
IDLE = dict.fromkeys(range(4), 0)


def text(name, length):
    return tuple(random.Random(name).choices(range(1000), k=length))


def request(tokens, picture=None, at=0, **fields):
    media = Media((MediaPiece(blank_tiles(2, 1)),), key=picture)
    return Request(tokens, PARAMS, (MediaSpan(media, at, at + 1),) if picture else (), **fields)


def new_router(max_num_seqs=32):
    return Router(len(IDLE), BLOCK, max_num_seqs)


@pytest.mark.parametrize("turn_tokens", [1, 5, 300])
def test_chats_stay_on_their_engines_and_a_shared_system_prompt_does_not_gather_them(turn_tokens):
    router, system = new_router(), text("system", 2000)
    chats = [system + text(chat, 40) for chat in range(40)]
    homes = [router.choose(request(chat), IDLE) for chat in chats]
    assert min(Counter(homes)[engine] for engine in IDLE) >= 5
    for turn in range(20):
        for index in random.Random(turn).sample(range(40), 40):
            chats[index] += text(f"{index} {turn}", turn_tokens)
            assert router.choose(request(chats[index]), IDLE) == homes[index]


@pytest.mark.parametrize("prompt", [lambda i: text(i, 3), lambda i: text(i, 99), lambda i: text(0, 99)])
def test_serial_requests_use_every_engine(prompt):
    router = new_router()
    assert {router.choose(request(prompt(index)), IDLE) for index in range(20)} == set(IDLE)


def test_questions_follow_their_picture_whatever_text_is_before_it():
    router = new_router()
    homes = {key: router.choose(request(text(0, 4), key), IDLE) for key in (b"a", b"b", b"c")}
    assert len(set(homes.values())) == 3
    for index in range(20):
        for key, home in homes.items():
            assert router.choose(request(text(index, 9), key, at=index % 9), IDLE | {home: 2}) == home


@pytest.mark.parametrize(
    "other", [{"cache_salt": b"s"}, {"adapter": Adapter(b"a", {})}, {"picture": b"p", "at": 3}]
)
def test_equal_tokens_with_another_salt_adapter_or_picture_are_no_hit(other):
    router, tokens = new_router(), text(0, 99)
    home = router.choose(request(tokens), IDLE)
    assert router.choose(request(tokens, **other), IDLE) != home
    assert router.choose(request(tokens), IDLE) == home


def test_adapters_settle_on_engines_that_have_too_few_slots_for_all():
    router, adapters = new_router(), [Adapter(bytes([key]), {}) for key in range(4)]
    for engine in IDLE:
        router.set_capacity(engine, 0, adapters=1)
    homes = {adapter: router.choose(request((1,), adapter=adapter), IDLE) for adapter in adapters}
    for adapter in random.Random(0).choices(adapters, k=30):
        assert router.choose(request((1,), adapter=adapter), IDLE) == homes[adapter]


@pytest.mark.parametrize(
    ("length", "load", "others", "stays"),
    [
        (64, 2, 0, True),
        (64, 3, 0, False),
        (9000, 8, 0, True),
        (9000, 9, 0, False),
        (9000, 32, 31, False),
        (9000, 40, 32, True),
    ],
)
def test_a_hit_is_given_up_for_a_much_idler_engine_or_a_free_slot(length, load, others, stays):
    router, prompt = new_router(), request(text(0, length))
    home = router.choose(prompt, IDLE)
    assert (router.choose(prompt, dict.fromkeys(IDLE, others) | {home: load}) == home) == stays


@pytest.mark.parametrize("loss", ["restart", "eviction", "no prefix cache"])
def test_what_an_engine_has_lost_draws_no_request(loss):
    router, prompt = new_router(), request(text(0, 64))
    router.set_capacity(0, 0 if loss == "no prefix cache" else 128)
    router.choose(prompt, {0: 0})
    if loss == "restart":
        router.forget(0)
    if loss == "eviction":
        router.choose(request(text(1, 128)), {0: 0})
    assert router.choose(prompt, {0: 1, 1: 0}) == 1


@pytest.mark.parametrize("seed", range(5))
def test_any_traffic_goes_to_ready_engines_within_the_lead_and_in_bounded_memory(seed, monkeypatch):
    monkeypatch.setattr(router_module, "MAX_KEYS", 50)
    rng, router, loads, prompts = random.Random(seed), new_router(16), Counter(), [()]
    for step in range(1000):
        prompts.append(rng.choice(prompts[-5:])[: rng.randrange(900)] + text(step, rng.randrange(1, 200)))
        picture = rng.choice([None, b"common", b"%d" % step])
        ready = {engine: loads[engine] for engine in rng.sample(list(IDLE), rng.randint(1, 4))}
        chosen = router.choose(request(prompts[-1], picture), ready)
        least = min(ready.values())
        assert ready[chosen] - least <= max(16, least) // 4
        assert ready[chosen] < 16 or least >= 16
        loads[chosen] += 1
        loads -= Counter(rng.choices(list(IDLE), k=rng.randint(0, 2)))
    tables = [lru.sizes for engine in router._engines for lru in (engine.blocks, engine.media)]
    assert max(map(len, [*tables, router._branches])) == 50


def test_many_inputs_with_one_query_spread_evenly():
    router, loads, query = new_router(), dict(IDLE), text("query", 500)
    for index in range(200):
        loads[router.choose(request(query + text(index, 30 + index)), loads)] += 1
    assert max(loads.values()) - min(loads.values()) <= 3
