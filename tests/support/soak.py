"""Loads a server with many clients. A fifth of the requests are bad, and a fifth are dropped midway."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil

from tests.support import chats
from tests.support.serving import as_json

ROUTE = "/v1/chat/completions"
BAD = [
    {"messages": []},
    {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    {"messages": [{"role": "user", "content": "x" * 4000}]},
    {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:;base64,AAAA"}}]}
        ]
    },
    {"temperature": -1},
    {"logit_bias": {"99999": 1}},
    {"guided_regex": "("},
    {"prediction": {}},
]


def soak(server, requests, clients, distinct):
    """Runs the load and checks each answer. Returns the server's resident memory halfway and at the end."""
    rng = random.Random(0)
    good = [
        {
            "messages": as_json(chats.random_chat(rng, 3, 20)),
            "temperature": 0,
            "max_tokens": rng.randint(1, 12),
        }
        for _ in range(distinct)
    ]

    def text(body):
        reply = server.http.post(ROUTE, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["message"]["content"]

    alone = list(map(text, good))

    def one(index):
        own = random.Random(index)
        body = good[which := own.randrange(distinct)]
        if index % 5 == 0:
            assert server.http.post(ROUTE, json=body | own.choice(BAD)).status_code == 400
        elif index % 10 == 1:
            with server.http.stream(
                "POST", ROUTE, json=body | {"stream": True, "max_tokens": 99, "n": 2}
            ) as reply:
                assert reply.status_code == 200
                next(reply.iter_lines())
        elif index % 10 == 6:
            with suppress(httpx.TimeoutException):
                assert server.http.post(
                    ROUTE, json=body | {"max_tokens": 99}, timeout=own.uniform(0.01, 0.5)
                ).is_success
        else:
            assert text(body) == alone[which]

    resident = []
    with ThreadPoolExecutor(clients) as pool:
        for half in (range(requests // 2), range(requests // 2, requests)):
            list(pool.map(one, half))
            server.wait_until_idle()
            resident.append(psutil.Process(server.process.pid).memory_info().rss)
    assert "Traceback" not in server.log
    return resident
