"""These tests compare beam search through a real server with that of transformers."""

import pytest
import torch

from hpu_mm.qa.references.base import SplitChat
from tests.support import on_card, reference
from tests.support.chats import picture, user
from tests.support.serving import as_json, serving, wait_for

MODEL = "mllama-tiny"
CHAT = [user(picture(3), "what is in the picture")]
HELLO = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4}


@pytest.fixture(scope="module")
def server(shared_server):
    return shared_server(MODEL)


@pytest.fixture(scope="module")
def model(checkpoint):
    return reference.fresh(checkpoint(MODEL))


def search(server, path="/v1/chat/completions", **body):
    return server.http.post(path, json={"use_beam_search": True, "return_token_ids": True, **body})


def expected_beams(model, inputs, width, stop_ids, **options):
    """Returns the tokens of each of transformers' beams, the best first, without the padding after a stop."""
    sizes = {"num_beams": width, "num_return_sequences": width, "max_new_tokens": 10}
    options |= {"do_sample": False, "eos_token_id": stop_ids, "pad_token_id": stop_ids[0]}
    rows = model.model.generate(**inputs, **sizes, **options)[:, inputs["input_ids"].shape[1] :].tolist()
    return [row[: next((i + 1 for i, x in enumerate(row) if x in stop_ids), None)] for row in rows]


@pytest.mark.parametrize(
    "options", [{}, {"length_penalty": 0.0}, {"length_penalty": 2.0}, {"early_stopping": True}], ids=str
)
def test_beams_about_a_picture_are_those_of_transformers(server, model, options):
    body = {"messages": as_json(CHAT), "n": 3, "max_tokens": 10, "ignore_eos": True, **options}
    unstopped = [choice["token_ids"] for choice in search(server, **body).json()["choices"]]
    stop_ids = sorted({unstopped[0][2], unstopped[1][5], unstopped[2][8]})  # Beams then end at several steps.

    reply = search(server, **body, stop_token_ids=stop_ids).json()

    beams = [choice["token_ids"] for choice in reply["choices"]]
    assert beams == expected_beams(model, model.prompt(SplitChat.of(CHAT)), 3, stop_ids, **options)
    endings = [(x["finish_reason"], x["stop_reason"]) for x in reply["choices"]]
    assert endings == [("stop", x[-1]) if x[-1] in stop_ids else ("length", None) for x in beams]
    assert reply["usage"]["prompt_tokens"] == len(reply["prompt_token_ids"])
    assert reply["usage"]["completion_tokens"] == sum(map(len, beams))


@pytest.mark.card
@pytest.mark.parametrize("mode", ["lazy", pytest.param("compile", marks=pytest.mark.slow)])
def test_more_beams_than_sequences_on_a_card_compile_nothing(mllama, model, mode):
    flags = ["--dtype=float32", "--max-model-len=128", "--block-size=32", "--max-num-seqs=2"]
    flags += [f"--bucket-plan={on_card.ROOT / 'cards/small/plan.json'}", "--limit-mm-per-prompt=image=1"]
    body = {"messages": as_json(CHAT), "n": 3, "max_tokens": 10, "ignore_eos": True, "stop_token_ids": [9]}

    with serving(mllama, *flags, env=on_card.environment(mode), start_seconds=400) as server:
        beams = [choice["token_ids"] for choice in search(server, **body).json()["choices"]]

        assert beams == expected_beams(model, model.prompt(SplitChat.of(CHAT)), 3, [9])
        assert server.metric("hpu_mm:late_compilations_total") == 0


def test_each_prompt_of_a_completion_has_its_own_beams(server, model):
    prompts = [[5, 300, 301, 302], [7, 400]]
    body = {"prompt": prompts, "n": 2, "max_tokens": 10, "ignore_eos": True, "stop_token_ids": [9]}

    choices = search(server, "/v1/completions", **body).json()["choices"]

    inputs = [{"input_ids": torch.tensor([prompt])} for prompt in prompts]
    assert [x["token_ids"] for x in choices] == [y for x in inputs for y in expected_beams(model, x, 2, [9])]


def test_a_streamed_beam_has_its_text_and_the_logprobs_of_its_own_tokens(server, model):
    options = {"n": 2, "max_tokens": 6, "logprobs": True, "top_logprobs": 2, "stream": True}
    extra = {"use_beam_search": True, "return_token_ids": True, "ignore_eos": True}

    chunks = server.client.chat.completions.create(
        model="m", messages=as_json(CHAT), **options, extra_body=extra
    )

    choices = [choice for chunk in chunks for choice in chunk.choices if choice.token_ids]
    assert [choice.index for choice in choices] == [0, 1]
    for choice in choices:
        entries = choice.logprobs.content
        scores = model.score(CHAT, choice.token_ids).log_softmax(-1)
        assert choice.delta.content == model.processor.decode(choice.token_ids, skip_special_tokens=True)
        for entry, token_id, row in zip(entries, choice.token_ids, scores, strict=False):
            found = [entry.logprob, *(x.logprob for x in entry.top_logprobs)]
            assert found == pytest.approx([row[token_id].item(), *row.topk(2).values.tolist()], abs=1e-3)


def test_a_search_without_a_token_limit_ends_with_the_context(server):
    body = {"prompt": [300] * 2045, "n": 2, "max_tokens": -1, "ignore_eos": True}

    choices = search(server, "/v1/completions", **body).json()["choices"]

    assert [(len(x["token_ids"]), x["finish_reason"]) for x in choices] == [(3, "length")] * 2


def test_a_search_stops_when_its_client_leaves(server):
    body = b'{"prompt": "a", "n": 2, "max_tokens": 2000, "ignore_eos": true, "use_beam_search": true}'
    before = server.metric("vllm:generation_tokens_total")
    with server.begin_post("/v1/completions", len(body), body):
        wait_for(lambda: server.metric("vllm:generation_tokens_total") > before + 4)
    wait_for(lambda: server.http.get("/load").json()["server_load"] == 0)
    left = server.metric("vllm:generation_tokens_total")

    server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 30, "ignore_eos": True})

    assert server.metric("vllm:generation_tokens_total") <= left + 30 + 2  # One step may have been under way.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": 11}, "n of at most 10"),
        ({"stop": "a"}, "with stop;"),
        ({"logit_bias": {"3": 1}}, "with logit_bias;"),
        ({"repetition_penalty": 1.1}, "with repetition_penalty;"),
        ({"bad_words": ["a"]}, "with bad_words;"),
        ({"prompt_logprobs": 0}, "with prompt_logprobs"),
        ({"guided_choice": ["a", "b"]}, "with a structured output"),
        ({"length_penalty": 1e6}, "length_penalty"),
    ],
)
def test_a_field_that_the_search_cannot_apply_is_refused(server, change, message):
    reply = search(server, **HELLO, **change)

    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


def test_neutral_values_and_sampling_fields_change_nothing(server):
    neutral = {"stop": [], "logit_bias": {}, "presence_penalty": 0, "repetition_penalty": 1, "temperature": 2}
    plain, other = (search(server, **HELLO, **fields, n=2).json()["choices"] for fields in ({}, neutral))

    assert plain == other
