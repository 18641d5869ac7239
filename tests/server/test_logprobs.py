"""These tests check that the tokens in a reply's logprobs, when joined, equal the reply's text."""

import itertools
from dataclasses import replace

import pytest

from hpu_mm import LLM, SamplingParams, StructuredOutputsParams
from tests.support import reference

TEXTS = ["café 🙂 ba da", "a🦜b", "猫の bako"]
HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module", params=["mllama-tiny", pytest.param("phi3v-tiny", marks=pytest.mark.lengthy)])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def client(shared_server, name):
    return shared_server(name).client


def asks():
    """Yields request options for forced texts, texts that a stop string cuts, and random bytes."""
    for text, stop in [
        *((text, None) for text in TEXTS),
        (TEXTS[0], "🙂"),
        (TEXTS[0], "a d"),
        (TEXTS[2], "ak"),
    ]:
        yield (
            {"extra_body": {"guided_choice": [text]}, "stop": stop, "max_tokens": 40},
            text.split(stop or "\0")[0],
        )
    for seed in range(4):
        yield {"seed": seed, "temperature": 9, "top_p": 1, "max_tokens": 30}, None


@pytest.mark.parametrize("stream", [False, True])
def test_chat(client, stream):
    for ask, wanted in asks():
        reply = client.chat.completions.create(
            model="m", messages=HELLO, logprobs=True, top_logprobs=3, stream=stream, **ask
        )
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        text = "".join((choice.delta if stream else choice.message).content for choice in choices)
        entries = [entry for choice in choices for entry in choice.logprobs.content]
        assert "".join(entry.token for entry in entries) == text
        assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == text
        assert wanted is None or text.strip() == wanted.strip()
        assert stream or len(entries) == reply.usage.completion_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("echo", [False, True])
def test_completions(client, stream, echo):
    for (ask, _), prompt in zip(asks(), itertools.cycle([*TEXTS, " two  spaces", "<s>a<|begin_of_text|> b"])):
        reply = client.completions.create(
            model="m", prompt=prompt, logprobs=3, echo=echo, stream=stream, **ask
        )
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        text = "".join(choice.text for choice in choices)
        tokens = [token for choice in choices for token in choice.logprobs.tokens]
        assert ("".join(tokens), text.startswith(prompt * echo)) == (text, True)
        offsets = [offset for choice in choices for offset in choice.logprobs.text_offset]
        assert offsets == list(itertools.accumulate(map(len, tokens[:-1]), initial=0))
        assert all(len(top) >= 3 for choice in choices for top in choice.logprobs.top_logprobs if top)
        if echo and prompt == "a🦜b":
            assert "🦜" in tokens


@pytest.mark.parametrize("text", TEXTS)
def test_in_python(checkpoint, name, text):
    forced = StructuredOutputsParams(choice=[text])
    params = SamplingParams(max_tokens=40, logprobs=1, prompt_logprobs=1, structured_outputs=forced)
    with LLM(checkpoint(name), device="cpu", dtype="float32", max_num_batched_tokens=3) as llm:
        (result,) = llm.generate(text, params)
    (output,) = result.outputs
    answer = [
        entries[token].decoded_token for token, entries in zip(output.token_ids, output.logprobs, strict=True)
    ]
    scored = list(zip(result.prompt_token_ids, result.prompt_logprobs, strict=True))[1:]
    assert "".join(answer[:-1]) == output.text
    assert "".join(entries[token].decoded_token for token, entries in scored).lstrip() == text


@pytest.mark.parametrize("stream", [False, True])
def test_named_tokens_take_the_place_of_the_likeliest(client, checkpoint, name, stream):
    named = [300, 7, 411]
    extra = {"logprob_token_ids": named, "return_tokens_as_token_ids": True, "return_token_ids": True}
    ask = {"model": "m", "temperature": 0, "max_tokens": 3, "stream": stream, "logit_bias": {"5": 1}}

    reply = client.chat.completions.create(**ask, messages=HELLO, logprobs=True, extra_body=extra)

    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    token_ids = [token_id for choice in choices for token_id in choice.token_ids]
    entries = [entry for choice in choices for entry in choice.logprobs.content]
    scores = reference.score(checkpoint(name), HELLO, token_ids).log_softmax(-1)
    assert len(entries) == 3
    for entry, token_id, row in zip(entries, token_ids, scores, strict=True):
        expected = {f"token_id:{key}": row[key].item() for key in (token_id, *named)}
        assert {x.token: x.logprob for x in entry.top_logprobs} == pytest.approx(expected, abs=1e-3)


def test_named_tokens_leave_the_rest_of_the_batch_alone(llm):
    ranked = SamplingParams(temperature=0, max_tokens=1, logprobs=5)
    (alone,) = llm.generate("bako", ranked)
    top = alone.outputs[0].logprobs[0]
    first, _, third, *_ = top

    named, beside = llm.generate(["bako"] * 2, [replace(ranked, logprob_token_ids=[third, 7]), ranked])

    assert list(beside.outputs[0].logprobs[0]) == list(top)
    found = named.outputs[0].logprobs[0]
    assert {key: x.rank for key, x in found.items()} == {first: 1, third: 0, 7: 0}
    assert found[third].logprob == pytest.approx(top[third].logprob, abs=1e-4)


def test_an_echo_with_token_ids_keeps_the_prompt_out_of_the_text(client):
    ask = {"model": "m", "prompt": "bako mide", "temperature": 0, "logprobs": 0}
    ids = {"extra_body": {"return_token_ids": True}}
    plain, echoed, scored = (
        client.completions.create(**ask, **ids, echo=echo, max_tokens=count).choices[0]
        for echo, count in ((False, 3), (True, 3), (True, 0))
    )

    assert (echoed.text, echoed.logprobs.tokens) == (plain.text, plain.logprobs.tokens)
    assert len(echoed.logprobs.tokens) == len(echoed.token_ids)
    assert (scored.text, len(scored.logprobs.tokens)) == ("bako mide", len(scored.prompt_token_ids))
