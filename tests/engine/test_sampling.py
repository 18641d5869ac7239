"""These tests check each sampling parameter through `LLM`, against the reference model's logits."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from hpu_mm import LLM, SamplingParams
from hpu_mm.qa.references.base import SplitChat
from tests.support import chats, padded, reference
from tests.support.parity import assert_idle
from tests.support.scenarios import random_params

CHAT = chats.mixed_chats()[2]
PLAIN = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)


@pytest.fixture(scope="module", params=padded.BOTH)
def llm(request, mllama):
    limits = {"max_model_len": 256, "block_size": 16, "max_num_batched_tokens": 64, "max_num_seqs": 8}
    with request.param(mllama, **limits) as opened:
        yield opened
        assert opened.stats()["late_compilations"] == 0
        assert_idle(opened.stats())


def answer(llm, base=PLAIN, **changes):
    return llm.chat(CHAT, replace(base, **changes))[0].outputs[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 0.5},
        {"presence_penalty": -2.0},
        {"frequency_penalty": -1.0, "presence_penalty": 0.5},
        {"logit_bias": {40: 7.0, 41: 6.0}, "repetition_penalty": 0.8, "frequency_penalty": 1.5},
    ],
)
def test_penalties_and_bias(llm, mllama, settings):
    params = replace(PLAIN, **settings)
    (result,) = llm.chat(CHAT, params)
    tokens = result.outputs[0].token_ids
    assert tokens != answer(llm).token_ids
    for step, logits in enumerate(reference.score(mllama, CHAT, tokens)):
        for token in {*result.prompt_token_ids, *tokens[:step]} - {512}:  # The image token has no logit.
            logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token, count in Counter(tokens[:step]).items():
            logits[token] -= params.presence_penalty + count * params.frequency_penalty
        for token, bias in (params.logit_bias or {}).items():
            logits[token] += bias
        assert tokens[step] == logits.argmax()


def test_samples_follow_the_models_distribution(llm, mllama):
    (result,) = llm.chat(CHAT, SamplingParams(n=600, max_tokens=1, temperature=1.5, top_k=4, seed=1))
    counts = Counter(output.token_ids[0] for output in result.outputs)
    top = reference.score(mllama, CHAT, [0])[0].topk(4)
    assert set(counts) == set(top.indices.tolist())
    shares = [counts[token] / 600 for token in top.indices.tolist()]
    # The tolerance is three standard deviations.
    assert shares == pytest.approx((top.values / 1.5).softmax(-1).tolist(), abs=0.06)
    assert [output.index for output in result.outputs] == list(range(600))


def test_a_seed_gives_the_same_result_in_any_batch(llm, mllama):
    rng = random.Random(3)
    conversations = [chats.random_chat(rng, 2, 10) for _ in range(24)]
    params = [replace(random_params(rng), seed=index, max_tokens=30) for index in range(24)]
    alone = [llm.chat(chat, own)[0] for chat, own in zip(conversations, params, strict=True)]
    options = {"max_model_len": 192, "block_size": 8, "num_gpu_blocks_override": 24, "seed": 5}
    with LLM(mllama, device="cpu", dtype="float32", max_num_batched_tokens=24, **options) as tight:
        together = tight.chat(conversations, params)
        assert tight.stats()["preemptions"]
    for one, other in zip(alone, together, strict=True):
        assert [(o.token_ids, o.text) for o in one.outputs] == [(o.token_ids, o.text) for o in other.outputs]
        assert len(one.prompt_logprobs or ()) == len(other.prompt_logprobs or ())


def test_requests_without_a_seed_differ_and_follow_the_engines(mllama):
    def run(seed):
        with LLM(mllama, device="cpu", seed=seed) as llm:
            return [result.outputs[0].token_ids for result in llm.generate(["a", "a"], SamplingParams())]

    first = run(1)
    assert first[0] != first[1]
    assert first == run(1) != run(2)


def test_logprobs_are_the_models_own(llm, mllama):
    output = answer(llm, temperature=2.0, seed=0, logprobs=3, presence_penalty=1.0)
    scores = reference.score(mllama, CHAT, output.token_ids).log_softmax(-1)
    for token, entry, row in zip(output.token_ids, output.logprobs, scores, strict=True):
        assert set(entry) == {token, *row.topk(3).indices.tolist()}
        for candidate, found in entry.items():
            assert found.logprob == pytest.approx(float(row[candidate]), abs=1e-3)
            assert found.rank == 1 + (row > row[candidate]).sum()
            if (text := llm.get_tokenizer().decode([candidate])).isascii():
                # The text may start with what an incomplete UTF-8 character left behind.
                assert found.decoded_token.endswith(text)
    spelled = (
        entry[token].decoded_token for token, entry in zip(output.token_ids, output.logprobs, strict=True)
    )
    assert "".join(spelled) == llm.get_tokenizer().decode(output.token_ids)
    own = scores.gather(1, torch.tensor(output.token_ids)[:, None]).sum()
    assert output.cumulative_logprob == pytest.approx(float(own), abs=1e-2)
    assert [len(entry) for entry in answer(llm, logprobs=0).logprobs] == [1] * 20
    assert answer(llm).logprobs is None


def test_prompt_logprobs_skip_the_image_token_and_the_prefix_cache(llm, mllama):
    chat = chats.mixed_chats()[5]  # This prompt is longer than one prefill step.
    llm.chat(chat, PLAIN)
    (result,) = llm.chat(chat, replace(PLAIN, prompt_logprobs=1, n=2))
    scores = reference.prompt_logits(mllama, chat).log_softmax(-1)
    assert result.prompt_logprobs[0] is None
    for token, entry, row in zip(
        result.prompt_token_ids[1:], result.prompt_logprobs[1:], scores[:-1], strict=True
    ):
        if token == 512:
            assert entry is None
        else:
            assert set(entry) == {token, int(row.argmax())}
            assert entry[token].logprob == pytest.approx(float(row[token]), abs=1e-3)


@pytest.mark.parametrize("open_llm", padded.BOTH)
def test_prompt_logprobs_survive_preemption_in_the_prompt_and_in_the_answer(mllama, open_llm):
    scored, older = chats.mixed_chats()[5], {"prompt_token_ids": [7] * 7}
    scores = reference.prompt_logits(mllama, scored).log_softmax(-1)
    limits = {"max_model_len": len(scores) + 24, "block_size": 4, "max_num_batched_tokens": 8}
    # The older answer runs out of blocks either during the other prompt's prefill or after it.
    for spare_blocks in (0, 8):
        blocks = max(-(-len(scores) // 4) + 2 + spare_blocks, -(-limits["max_model_len"] // 4))
        with open_llm(mllama, num_gpu_blocks_override=blocks, max_num_seqs=2, **limits) as llm:
            prompt = {
                "prompt_token_ids": llm.chat(scored, PLAIN)[0].prompt_token_ids,
                "multi_modal_data": {"image": SplitChat.of(scored).images},
            }
            params = [replace(PLAIN, max_tokens=60), replace(PLAIN, prompt_logprobs=0)]
            _, result = llm.generate([older, prompt], params)
            assert llm.stats()["preemptions"] > 0
        entries = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], scores[:-1], strict=True)
        for token, entry, row in entries:
            assert token == 512 or entry[token].logprob == pytest.approx(float(row[token]), abs=1e-3)


def test_stop_strings(llm):
    whole = answer(llm)
    assert whole.text == llm.get_tokenizer().decode(whole.token_ids)
    stop = whole.text[8:15]  # This stop string spans several tokens.
    cut = answer(llm, stop=["never", stop])
    assert (cut.text, cut.finish_reason, cut.stop_reason) == (whole.text[:8], "stop", stop)
    assert answer(llm, stop=stop, include_stop_str_in_output=True).text == whole.text[:15]
    assert answer(llm, stop=stop, min_tokens=15).text == whole.text


def test_stop_ids_and_min_tokens(llm):
    whole = answer(llm).token_ids
    stopped = answer(llm, stop_token_ids=[whole[3]])
    assert (stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == (whole[:4], "stop", whole[3])
    assert stopped.text == llm.get_tokenizer().decode(whole[:3])
    held = answer(llm, stop_token_ids=[whole[3]], min_tokens=6).token_ids
    assert held[:3] == whole[:3]
    assert whole[3] not in held[:6]


def test_the_end_token(llm):
    # Only generation_config.json names this token as an end token.
    end = llm.get_tokenizer().convert_tokens_to_ids("<|eom_id|>")
    eager = replace(PLAIN, logit_bias={end: 100}, ignore_eos=False)
    output = answer(llm, eager)
    assert (output.token_ids, output.text, output.finish_reason, output.stop_reason) == (
        [end],
        "",
        "stop",
        None,
    )
    assert answer(llm, eager, min_tokens=3).token_ids[3:] == [end]
    assert answer(llm, eager, ignore_eos=True).token_ids == [end] * 20
    assert answer(llm, eager, ignore_eos=True, skip_special_tokens=False).text == "<|eom_id|>" * 20


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_an_answer_ends_with_the_context(llm, max_tokens):
    (result,) = llm.generate({"prompt_token_ids": [7] * 250}, replace(PLAIN, max_tokens=max_tokens))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (6, "length")


def test_the_default_parameters_are_the_checkpoints(llm):
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.6, top_p=0.9)
    assert len(llm.generate("a")[0].outputs[0].token_ids) == 16
