"""Runs chats that add a screenshot in every turn, through the three chat APIs and their official clients."""

import json
import random
import time
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import anthropic
import numpy as np
import openai
import psutil
import pytest
from PIL import Image, ImageDraw

from tests.models.test_media_sizes import PUBLISHED, with_files
from tests.support import chats
from tests.support.serving import data_url, serving

MAX_TOKENS = 4


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    cached_tokens: int
    dropped: list


def dropped_of(reply):
    return reply.model_extra.get("dropped_media", [])


class ChatApi:
    """Each of these classes keeps one chat's history, in the form of its API."""

    def __init__(self, server, **fields):
        self.server, self.fields, self.history = server, fields, []

    def add_turn(self, url):
        self.history.append({"role": "user", "content": self.content(url)})

    def content(self, url):
        return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "next"}]

    def add_result(self, url):
        call = {"id": f"c{len(self.history)}", "type": "function"}
        call["function"] = {"name": "look", "arguments": "{}"}
        self.history.append({"role": "assistant", "tool_calls": [call]})
        self.history.append({"role": "tool", "tool_call_id": call["id"], "content": self.content(url)})

    def ask(self, stream=False):
        reply = self.server.client.chat.completions.create(
            model="m",
            messages=self.history,
            max_tokens=MAX_TOKENS,
            temperature=0,
            extra_body=self.fields,
            **({"stream": True, "stream_options": {"include_usage": True}} if stream else {}),
        )
        chunks = list(reply) if stream else [reply]
        text = "".join((x.delta if stream else x.message).content for c in chunks for x in c.choices)
        usage = chunks[-1].usage
        cached = usage.prompt_tokens_details.cached_tokens
        return Answer(text, usage.prompt_tokens, cached, dropped_of(chunks[0]))

    def count(self):
        reply = self.server.http.post("/tokenize", json={"messages": self.history, **self.fields}).json()
        return reply["count"], reply.get("dropped_media", [])


class ResponsesApi(ChatApi):
    count = None  # The server has no route that counts this API's tokens.

    def content(self, url):
        return [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "next"}]

    def add_result(self, url):
        call = {"call_id": f"c{len(self.history)}"}
        self.history.append(call | {"type": "function_call", "name": "look", "arguments": "{}"})
        self.history.append(call | {"type": "function_call_output", "output": self.content(url)})

    def ask(self, stream=False):
        reply = self.server.client.responses.create(
            model="m",
            input=self.history,
            max_output_tokens=MAX_TOKENS,
            temperature=0,
            stream=stream,
            **self.fields,
        )
        reply = list(reply)[-1].response if stream else reply
        assert reply.truncation == "auto"
        cached = reply.usage.input_tokens_details.cached_tokens
        return Answer(reply.output_text, reply.usage.input_tokens, cached, dropped_of(reply))


class MessagesApi(ChatApi):
    def content(self, url):
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        return [{"type": "image", "source": source}, {"type": "text", "text": "next"}]

    def add_result(self, url):
        call = {"type": "tool_use", "id": f"c{len(self.history)}", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": self.content(url)}
        self.history += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]

    def ask(self, stream=False):
        messages = self.server.anthropic.messages
        body = {"model": "m", "messages": self.history, "max_tokens": MAX_TOKENS}
        body["extra_body"] = {"temperature": 0, **self.fields}
        if stream:
            with messages.stream(**body) as events:
                reply = events.get_final_message()
        else:
            reply = messages.create(**body)
        cached = reply.usage.cache_read_input_tokens
        text = "".join(block.text for block in reply.content)
        return Answer(text, reply.usage.input_tokens + cached, cached, dropped_of(reply))

    def count(self):
        count_tokens = self.server.anthropic.messages.count_tokens
        reply = count_tokens(model="m", messages=self.history, extra_body=self.fields)
        return reply.input_tokens, dropped_of(reply)


APIS = {"chat": ChatApi, "responses": ResponsesApi, "messages": MessagesApi}


def hits(answers, block_size):
    """Counts the turns that found the whole prompt of the turn before in the cache, up to its last block."""
    pairs = pairwise(answers)
    return sum(now.cached_tokens >= before.prompt_tokens // block_size * block_size for before, now in pairs)


@pytest.mark.parametrize("api", APIS)
def test_the_fifth_screenshot_makes_old_ones_give_way(api, shared_server):
    chat = APIS[api](shared_server("mllama-tiny"), truncation="auto")
    answers = []
    for turn in range(10):
        url = data_url(chats.picture(turn, (50, 40)))
        (chat.add_result if turn else chat.add_turn)(url)
        answers.append(answer := chat.ask(stream=turn % 2 == 1))
        assert not chat.count or chat.count() == (answer.prompt_tokens, answer.dropped)
    assert [len(answer.dropped) for answer in answers] == [0, 0, 0, 0, 3, 3, 3, 6, 6, 6]
    assert answers[4].dropped == [{"kind": "image", "index": index, "pages": None} for index in range(3)]
    assert hits(answers, 16) >= 7
    chat.fields = {}
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="set truncation to auto"):
        chat.ask()


def test_an_old_picture_is_not_downloaded(shared_server):
    server = shared_server("mllama-tiny")
    chat = ChatApi(server, truncation="auto")
    chat.add_turn(f"{server.url}/version")  # The server refuses to download from its own loopback address.
    for turn in range(3):
        chat.add_result(data_url(chats.picture(turn)))
    with pytest.raises(openai.BadRequestError, match="image 0"):
        chat.ask()
    chat.add_result(data_url(chats.picture(3)))
    assert len(chat.ask().dropped) == 3


def test_a_batch_file_follows_the_setting_unless_a_line_has_its_own(run, mllama, tmp_path):
    chat = ChatApi(None)
    for turn in range(5):
        chat.add_turn(data_url(chats.picture(turn, (50, 40))))
    bodies = [{"messages": chat.history, "max_tokens": 1} | x for x in ({}, {"truncation": "disabled"})]
    lines = [
        {"custom_id": str(index), "method": "POST", "url": "/v1/chat/completions", "body": body}
        for index, body in enumerate(bodies)
    ]
    given, written = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    given.write_text("".join(json.dumps(line) + "\n" for line in lines))
    run("run-batch", "--model", mllama, "-i", given, "-o", written, "--truncation=auto")
    rows = {row["custom_id"]: row for row in map(json.loads, written.read_text().splitlines())}
    assert len(rows["0"]["response"]["body"]["dropped_media"]) == 3
    assert rows["0"]["made_by"]["settings"]["truncation"] == "auto"
    assert "set truncation to auto" in rows["1"]["error"]["message"]

    again = ["run-batch", "--model", mllama, "-i", given, "-o", written, "--truncation=auto"]
    assert run(*again)[1] == "0 answered, 1 failed, 1 done before\n"
    assert run(*again, "--limit-mm-per-prompt=image=5")[1] == "2 answered, 0 failed, 0 done before\n"
    assert "dropped_media" not in written.read_text()


@cache
def screenshot(seed):
    """Returns the URL of a desktop of 1280 x 800 pixels with text and a photo, a PNG of 0.75 MB."""
    screen, rng = Image.new("RGB", (1280, 800), "white"), random.Random(seed)
    for top in range(10, 790, 14):
        ImageDraw.Draw(screen).text((10, top), chats.words(rng, 30), "black")
    grain = np.random.default_rng(seed).integers(0, 16, (560, 600, 3), np.uint8)
    screen.paste(Image.fromarray(np.array(chats.picture(seed, (600, 560))) // 16 * 15 + grain), (670, 120))
    return data_url(screen)


@pytest.fixture(scope="module")
def long_server(checkpoint, tmp_path_factory):
    """Yields a server that sees screenshots at full size."""
    files = {"preprocessor_config": PUBLISHED}
    folder = with_files(checkpoint("qwen2.5-vl-tiny"), tmp_path_factory.mktemp("long") / "model", files)
    # The small tokenizer needs several times the tokens of a real one, and so gets twice the usual context.
    # The CPU's caches take their pages on first use, and the limit on them lets that end in the first turns.
    with serving(folder, "--truncation=auto", "--max-model-len=16384", "--max-cached-tokens=16384") as server:
        yield server


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("api", APIS)
def test_a_hundred_turns_hit_the_cache_and_keep_the_memory_level(api, long_server):
    """With -s, this prints the figures of docs/agents.md."""
    server = long_server
    chat, answers, memory = APIS[api](server), [], []
    processes = psutil.Process(server.process.pid), server.core
    for turn in range(100):
        chat.add_turn(screenshot(turn))
        answers.append(chat.ask(stream=turn % 2 == 1))
        time.sleep(0.2)  # The request's memory is freed just after its reply.
        memory.append([process.memory_info().rss / 2**20 for process in processes])
        chat.history.append({"role": "assistant", "content": answers[-1].text.strip() or "done"})
    share = sum(x.cached_tokens for x in answers) / sum(x.prompt_tokens for x in answers)
    some = sum(x.cached_tokens > 0 for x in answers)
    levels = np.median(np.reshape(memory, (5, 20, 2))[:, 10:], axis=1)
    print(f"\n{api}: {len(json.dumps(chat.history)) / 2**20:.0f} MiB and {answers[-1].prompt_tokens} tokens")
    print(f"{hits(answers, 128)} whole hits, {some} with any hit, {share:.1%} of the tokens cached")
    print("MiB of the server and of the engine, every 20 turns:", levels.T.round().tolist(), flush=True)
    assert len(answers[-1].dropped) == 96
    assert answers[0].cached_tokens == 0
    assert hits(answers, 128) >= 66
    # A new server's bounded caches and its allocator's free lists fill during the first 40 turns.
    assert all(levels[-1] < 1.1 * levels[1])
