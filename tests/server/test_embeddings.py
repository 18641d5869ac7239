"""Tests the routes that give vectors, against sentence-transformers."""

import base64
import json
import re

import numpy as np
import pytest
import torch

from tests.support import chats
from tests.support.checkpoints.pooling import DEFAULT_PROMPT
from tests.support.inputs import documents
from tests.support.pooling import reference as reference
from tests.support.pooling.routes import answered, assert_close, assert_refused, chat
from tests.support.scripted import in_process
from tests.support.serving import data_url, serving, wait_for

EMBED = "/v1/embeddings"
TEXTS = ["what is in the picture", "two cats 猫 é", "bako mide sulo " * 12]
PICTURES = [chats.picture(1, (96, 64)), chats.picture(2, (64, 128))]
# A queue of four places is shorter than many requests here, which must therefore run a window at a time.
OPTIONS = {"max_model_len": 256, "max_num_seqs": 4, "server": {"max_queue": 0}}


@pytest.fixture(scope="module")
def text_model(checkpoint):
    return checkpoint("qwen3-embedding-tiny")


@pytest.fixture(scope="module")
def vision_model(checkpoint):
    return checkpoint("qwen3-vl-embedding-tiny")


@pytest.fixture(scope="module")
def text(text_model):
    with in_process(text_model, **OPTIONS) as client:
        yield client


@pytest.fixture(scope="module")
def vision(vision_model):
    with in_process(vision_model, **OPTIONS) as client:
        yield client


def embedded(client, **body):
    data = answered(client, EMBED, **body)["data"]
    assert [(x["index"], x["object"]) for x in data] == [(i, "embedding") for i in range(len(data))]
    return [x["embedding"] for x in data]


@pytest.mark.lengthy
def test_openais_client_through_a_real_server(vision_model):
    with serving(vision_model, "--dtype=float32", "--max-model-len=512", "--max-num-seqs=4") as server:
        raw = server.client.embeddings.with_raw_response.create(model="m", input=TEXTS)
        assert json.loads(raw.http_request.content)["encoding_format"] == "base64"
        reply = raw.parse()
        assert_close([x.embedding for x in reply.data], reference.vectors(vision_model, TEXTS))
        tokens = sum(len(reference.token_ids(vision_model, text)) for text in TEXTS)
        assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("m", tokens, tokens)
        (seen,) = server.client.embeddings.create(model="m", input=chat(PICTURES[0], "cats")).data
        assert_close([seen.embedding], reference.vectors(vision_model, [[PICTURES[0], "cats"]]))

        assert (
            server.http.post(EMBED, json={"input": "a"}, headers={"Authorization": "no"}).status_code == 401
        )
        wait_for(lambda: "POST /v1/embeddings 401" in server.log)
        assert "This embedder answers /v1/embeddings" in server.log
        assert [server.http.get(path).status_code for path in ("/health", "/live", "/ping")] == [200] * 3
        assert server.metric("vllm:e2e_request_latency_seconds_count") == 4
        assert server.metric("vllm:request_prompt_tokens_sum") == server.metric("vllm:prompt_tokens_total")
        assert server.metric("vllm:generation_tokens_total") == 0

        body = json.dumps({"input": [f"{index} {'the cats ' * 60}" for index in range(2048)]}).encode()
        with server.begin_post(EMBED, len(body), body):
            wait_for(lambda: server.metric("vllm:request_success_total") > 4)
        wait_for(lambda: not server.metric("hpu_mm:queue_bytes"))
        server.wait_until_idle()
        assert server.metric("vllm:request_success_total") < 2048  # The client left, so the rest never ran.


def test_texts_tokens_and_prompts(text, text_model):
    plain = reference.vectors(text_model, TEXTS)
    tokens = [reference.token_ids(text_model, given) for given in TEXTS]
    assert_close(embedded(text, input=TEXTS * 7), np.tile(plain, (7, 1)))
    assert_close(embedded(text, input=TEXTS[0]) + embedded(text, input=tokens[1]), plain[:2])
    assert_close(embedded(text, input=tokens), plain)
    assert_close(embedded(text, input=[{"text": TEXTS[0]}, {"content": TEXTS[1]}]), plain[:2])
    for fields, options in (
        ({"prompt_name": "query"}, {"prompt_name": "query"}),
        ({"instruction": "Find cats"}, {"prompt": "Instruct: Find cats\nQuery:"}),
    ):
        assert_close(embedded(text, input=TEXTS, **fields), reference.vectors(text_model, TEXTS, **options))
    cut = plain[:, :16] / np.linalg.norm(plain[:, :16], axis=1, keepdims=True)
    assert_close(embedded(text, input=TEXTS, dimensions=16), cut)
    (raw,) = embedded(text, input=TEXTS[0], use_activation=False)
    assert np.linalg.norm(raw) > 2
    assert_close(raw / np.linalg.norm(raw), plain[0])
    shortened = embedded(text, input=[tokens[2][:7] + tokens[2][-1:]])
    assert_close(embedded(text, input=TEXTS[2], truncate_prompt_tokens=8), shortened)
    assert_close([x["data"] for x in answered(text, "/pooling", input=TEXTS, task="embed")["data"]], plain)


def test_pictures_pages_and_vllms_recipe(vision, vision_model):
    expected = reference.vectors(vision_model, [[PICTURES[0], "cats"], [PICTURES[1]], TEXTS[0]])
    given = [chat(PICTURES[0], "cats"), chat(PICTURES[1]), chat(TEXTS[0])]
    assert_close(embedded(vision, messages=given), expected)
    assert_close(embedded(vision, messages=given[0]) + embedded(vision, input=given[1]), expected[:2])
    bare = data_url(PICTURES[1]).partition(",")[2]
    items = [{"content": given[0][0]["content"]}, {"image": bare}, TEXTS[0]]
    assert_close(embedded(vision, input=items), expected)

    system = {"role": "system", "content": [{"type": "text", "text": DEFAULT_PROMPT}]}
    recipe = [[system, *turns, chats.user("") | {"role": "assistant"}] for turns in given]
    flags = {"continue_final_message": True, "add_special_tokens": True}
    assert_close(embedded(vision, messages=recipe, **flags), expected)
    tokens = answered(vision, "/tokenize", messages=given[0])["tokens"]
    assert tokens == reference.token_ids(vision_model, [PICTURES[0], "cats"])

    pdf = documents.saved(PICTURES, "PDF")
    pages = [chat(documents.file_part(pdf) | {"pages": page}) for page in ("2", "1")]
    rendered = documents.rendered(pdf)
    assert_close(embedded(vision, input=pages), reference.vectors(vision_model, [rendered[1:], rendered[:1]]))


@pytest.mark.parametrize("endianness", ["native", "little", "big"])
def test_packed_encodings(text, endianness):
    (vector,) = embedded(text, input=TEXTS[0])
    kinds = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
    for name, dtype in (kinds | {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}).items():
        body = {"input": TEXTS[:2], "embed_dtype": name, "endianness": endianness}
        packed = list(map(base64.b64decode, embedded(text, **body, encoding_format="base64")))
        words = np.frombuffer(packed[0], f"{'>' if endianness == 'big' else '<'}i{dtype.itemsize}")
        values = torch.tensor(words.astype(f"i{dtype.itemsize}")).view(dtype).float()
        assert_close(values, vector, torch.finfo(dtype).eps * max(map(abs, vector)) + 1e-5)
    reply = text.post(EMBED, json=body | {"encoding_format": "bytes"})
    places = json.loads(reply.headers["metadata"])["data"]
    assert [reply.content[x["start"] : x["end"]] for x in places] == packed
    assert (places[1]["shape"], places[1]["embed_dtype"]) == ([len(vector)], "fp8_e5m2")
    only = text.post(EMBED, json=body | {"encoding_format": "bytes_only"})
    assert (only.content, "metadata" in only.headers) == (reply.content, False)


def test_coheres_route(text, text_model, vision, vision_model):
    types = ["float", "ubinary", "binary", "base64"]
    reply = answered(text, "/v2/embed", texts=TEXTS, input_type="search_query", embedding_types=types)
    found = reply["embeddings"]
    assert_close(found["float"], reference.vectors(text_model, TEXTS, prompt_name="query"))
    assert_close([np.frombuffer(base64.b64decode(x), "<f4") for x in found["base64"]], found["float"], 0)
    for name in ("binary", "ubinary"):
        theirs = reference.vectors(text_model, TEXTS, prompt_name="query", precision=name)
        assert found[name] == theirs.tolist()
    assert (reply["texts"], reply["response_type"]) == (TEXTS, "embeddings_by_type")
    assert answered(text, "/v2/embed", texts=["cats " * 400])["meta"]["billed_units"] == {"input_tokens": 256}

    expected = reference.vectors(vision_model, [[picture] for picture in PICTURES])
    urls = list(map(data_url, PICTURES))
    mixed = [{"content": [{"type": "image_url", "image_url": {"url": url}}]} for url in urls]
    for body in ({"images": urls, "input_type": "image"}, {"inputs": mixed}):
        assert_close(answered(vision, "/v2/embed", **body)["embeddings"]["float"], expected)


def test_an_embedder_scores_by_the_cosine(text, text_model):
    (query,) = reference.vectors(text_model, TEXTS[:1], prompt_name="query")
    expected = reference.vectors(text_model, TEXTS[1:]) @ query
    reply = answered(text, "/v1/score", text_1=TEXTS[0], text_2=TEXTS[1:], use_activation=False)
    assert_close([x["score"] for x in reply["data"]], expected)


def test_only_the_same_salt_shares_the_cache(text):
    def cached(salt):
        usage = answered(text, EMBED, input=TEXTS[2], cache_salt=salt, priority=-1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) > 0 for salt in ("a", "b", "a")] == [False, False, True]


BROKEN = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
REFUSALS = [
    (EMBED, {}, "give either input or messages"),
    (EMBED, {"input": []}, "input is an empty list"),
    (EMBED, {"input": ["a"] * 2049}, "the limit is 2,048"),
    (EMBED, {"input": ["a", "a", "cats " * 400]}, "input 2: .*truncate_prompt_tokens"),
    (EMBED, {"input": ["a", None]}, "input 1: an input must be a string"),
    (EMBED, {"input": [[1], [10**9]]}, "input 1: .*token id"),
    (EMBED, {"input": [[1], []]}, "input 1: "),
    (EMBED, {"input": [1, "a"]}, "integers"),
    (EMBED, {"input": ["a", chat(BROKEN)]}, "input 1: image 0: "),
    (EMBED, {"input": {"prompt": "a", "multi_modal_data": {"image": "a.png"}}}, "an input must be a string"),
    (EMBED, {"input": chat({"type": "image", "image": "a.png"})}, "the URL must start with"),
    (EMBED, {"messages": [chat("a"), "b"]}, "input 1: a chat must be a list"),
    (EMBED, {"messages": [[1, 2]]}, "a chat must be a list"),
    (EMBED, {"messages": []}, "messages is an empty list"),
    (EMBED, {"input": "a", "dimensions": 10**6}, "dimensions must be at most"),
    (EMBED, {"input": "a", "prompt_name": "other"}, "no prompt named"),
    (EMBED, {"input": "a", "chat_template": "{{ 1 }}"}, "chat_template is not supported"),
    (EMBED, {"input": "a", "chat_template_kwargs": {"chat_template": "1"}}, "may not set chat_template"),
    (EMBED, {"input": ["a"] * 2000, "instruction": "a" * 9000}, "which each of the 2,000 inputs repeats"),
    (EMBED, {"input": ["a"] * 513, "encoding_format": "bytes"}, "ask for bytes_only"),
    ("/pooling", {"input": "a", "task": "token_embed"}, "task is not supported"),
    ("/classify", {"input": "a"}, "no classifiers"),
    ("/v2/embed", {"texts": ["a"], "images": ["b"]}, "exactly one of"),
    ("/v2/embed", {"texts": ["a"], "input_type": "other"}, "input_type must be one of search_query"),
    ("/v2/embed", {"texts": ["a"], "embedding_types": ["int8"]}, "embedding_types"),
    ("/v2/embed", {"texts": ["cats " * 400], "truncate": "NONE"}, "max_model_len"),
    ("/v1/chat/completions", {"messages": chat("a"), "stream": True}, "is an embedder.*/v1/embeddings"),
    ("/v1/completions", {"prompt": [1, 2]}, "is an embedder"),
    ("/v1/responses", {"input": "a"}, "is an embedder"),
    ("/v1/messages", {"messages": chat("a"), "max_tokens": 4}, "is an embedder"),
]


def test_bad_requests_name_their_fault_and_hold_nothing(vision):
    assert_refused(vision, REFUSALS)
    assert "is an embedder" in vision.post("/v1/audio/transcriptions", files={"file": b"a"}).text
    assert vision.post(EMBED, json={"input": "a", "model": "other"}).status_code == 404
    assert re.search(r"hpu_mm:queue_bytes\S+ 0.0", vision.get("/metrics").text)
    (card,) = vision.get("/v1/models").json()["data"]
    assert (card["task"], card["dimensions"]) == ("embed", len(embedded(vision, input=["a"] * 4)[0]))


def test_a_generating_model_refuses_every_pooling_route(vision_model):
    pair = {"query": "a", "documents": ["b"]}
    bodies = {EMBED: {"input": "a"}, "/pooling": {"input": "a"}, "/v2/embed": {"texts": ["a"]}}
    bodies |= {"/v1/score": {"text_1": "a", "text_2": "b"}, "/v1/rerank": pair}
    with in_process(vision_model, runner="generate") as client:
        assert_refused(client, [(path, body, "this model generates text") for path, body in bodies.items()])
