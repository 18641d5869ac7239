"""Nothing that one request computes may change another's answer, now or later."""

import random
import shutil

import pytest
from safetensors.torch import load_file, save_file

from hpu_mm import LoRARequest, SamplingParams, StructuredOutputsParams
from hpu_mm.request import RequestOptions
from tests.support import chats, on_card, scripted
from tests.support.marks import cases
from tests.support.padded import BOTH, exact_llm, padded_llm
from tests.support.parity import assert_idle, assert_same_answers, chosen_logprobs
from tests.support.weights import adapters

SMALL = {"max_model_len": 256, "block_size": 16, "max_num_batched_tokens": 64}
SLOTS = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 4}
FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}


@pytest.fixture(scope="module")
def adapter(mllama, tmp_path_factory):
    """Makes an adapter whose B is scaled in the modules that have `part` in their name."""
    root = tmp_path_factory.mktemp("adapters")
    for seed in range(2):
        adapters.write(mllama, root / str(seed), seed, target_modules=adapters.EVERY_MAP)

    def scaled(scale=1, part="", seed=0):
        folder = root / f"{seed}-{scale}-{part}"
        if not folder.exists():
            shutil.copytree(root / str(seed), folder)
            adapters.edit(
                folder,
                lambda tensors: {
                    k: x * scale if "lora_B" in k and part in k else x for k, x in tensors.items()
                },
            )
        return LoRARequest(folder.name, 1, folder)

    return scaled


@pytest.mark.parametrize(
    "part", ["", "k_proj", "v_proj", "q_proj", "down_proj", "vision_model", "cross_attn"]
)
@pytest.mark.parametrize("scale", cases([1e9, 1e13, 1e26, 1e37], quick=lambda scale: scale == 1e26))
def test_a_diverged_adapter_reaches_no_other_request(mllama, expected, adapter, slotted, scale, part):
    conversations, wanted = chats.mixed_chats()[:4], expected("mllama-tiny")[:4]
    slotted.reset_prefix_cache()
    requests = [adapter(scale, part), None] * 4
    doubled = [chat for chat in conversations for _ in range(2)]
    results = slotted.chat(doubled, chats.GREEDY, lora_request=requests, priority=list(range(8)))
    assert_same_answers(results[1::2], wanted)
    slotted.reset_prefix_cache()  # Later requests then reuse the blocks that the faulty request wrote.
    assert_same_answers(slotted.chat(conversations, chats.GREEDY), wanted)
    assert_idle(slotted.stats())


@pytest.fixture(scope="module")
def slotted(mllama):
    with padded_llm(
        mllama, **SMALL | SLOTS | {"max_num_batched_tokens": 512, "max_num_prefill_seqs": 4}
    ) as llm:
        yield llm


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("make", BOTH)
def test_a_request_that_overflows_fails_and_names_the_adapter(mllama, adapter, make, dtype):
    chat = chats.longer_than(100, "mllama-tiny")  # This prompt takes several prefill chunks.
    with make(mllama, **SMALL, **SLOTS, dtype=dtype) as llm:
        for part in ("", "v_proj", "down_proj", "lm_head"):
            for params in (
                SamplingParams(temperature=0),
                SamplingParams(top_p=0.9, logprobs=2, prompt_logprobs=1),
            ):
                (result,) = llm.chat(chat, params, lora_request=adapter(1e26, part))
                (output,) = result.outputs
                assert (output.finish_reason, output.token_ids) == ("error", []), part
                assert "adapter has probably diverged" in output.stop_reason
        assert_idle(llm.stats())


@pytest.mark.parametrize("make", BOTH)
@pytest.mark.parametrize("model", ["qwen3-moe-tiny", "qwen3.5-moe-text-tiny"])
def test_a_nan_in_one_early_token_fails_only_the_prompts_that_have_it(checkpoint, tmp_path, make, model):
    folder = shutil.copytree(checkpoint(model), tmp_path / "model")
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name in filter(lambda name: name.endswith("embed_tokens.weight"), tensors):
            tensors[name][77] = float("nan")
        save_file(tensors, path)
    prompts = [{"prompt_token_ids": [5, first, *range(100, 200)]} for first in (77, 78, 77)]
    with make(folder, **SMALL) as llm:
        for _ in ("computed", "cached"):
            results = llm.generate(prompts, SamplingParams(temperature=0, ignore_eos=True))
            assert [result.outputs[0].finish_reason for result in results] == ["error", "length", "error"]
    with scripted.in_process(folder, max_model_len=256) as client:
        reply = client.post("/v1/completions", json={"prompt": prompts[0]["prompt_token_ids"]})
    assert (reply.status_code, "NaN" in reply.json()["error"]["message"]) == (500, True)


@pytest.mark.card
@pytest.mark.parametrize("mode", on_card.COSTLY_MODES)
def test_a_diverged_adapter_on_the_card(mllama, expected, adapter, mode):
    conversations = chats.mixed_chats()[:2]
    requests = [adapter(1e13), adapter(1e26), None, None]
    options = (
        SMALL
        | SLOTS
        | {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 256, "block_size": 64}
    )
    seen = on_card.scenario(
        "with_adapters", on_card.environment(mode), mllama, conversations * 2, requests, **options
    )
    assert [result.outputs[0].finish_reason for result in seen["results"][:2]] == ["error"] * 2
    assert_same_answers(seen["results"][2:], expected("mllama-tiny")[:2])
    assert (seen["card"]["compilations"], seen["card"]["cpu_fallbacks"]) == (0, 0)


@pytest.mark.parametrize("options", [{"kv_cache_dtype": "fp8"}, FP8], ids=["cache", "weights"])
@pytest.mark.lengthy
def test_fp8_answers_depend_on_neither_the_prefix_cache_nor_the_batch(checkpoint, options):
    rng = random.Random(0)
    prompts = [{"prompt_token_ids": rng.choices(range(5, 400), k=rng.randrange(20, 90))} for _ in range(16)]
    params = SamplingParams(temperature=0, max_tokens=24, logprobs=0, ignore_eos=True)
    with exact_llm(checkpoint("llama-tiny"), **SMALL, **options, enable_prefix_caching=False) as llm:
        alone = [llm.generate(prompt, params)[0].outputs[0] for prompt in prompts]
    with padded_llm(checkpoint("llama-tiny"), **SMALL, **options) as llm:
        for has_hits in (False, True):
            for result, wanted in zip(llm.generate(prompts, params), alone, strict=True):
                assert (bool(result.num_cached_tokens), result.outputs[0].token_ids) == (
                    has_hits,
                    wanted.token_ids,
                )
                assert chosen_logprobs(result.outputs[0]) == pytest.approx(chosen_logprobs(wanted), abs=1e-4)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("make", "options", "seed"), cases(BOTH, [{}, FP8], range(4), usual=lambda *case: not case[2])
)
def test_each_request_of_a_random_mix_gets_the_answer_that_it_gets_alone(
    mllama, adapter, make, options, seed
):
    rng = random.Random(seed)
    starts = [[chats.picture(index), chats.words(rng, 6)][index % 2 :] for index in range(3)]
    loras = [None, None, adapter(), adapter(seed=1), adapter(1e26), adapter(1e26, "v_proj")]
    schemas = [None, None, {"type": "array", "items": {"type": "integer"}, "minItems": 8}]
    sizes = {"max_num_seqs": 6, "num_gpu_blocks_override": 16}
    with make(mllama, **SMALL | sizes, **SLOTS, **options) as llm:
        engine, processor = llm._engine, llm._processor
        requests = []
        for number in range(18):
            schema = rng.choice(schemas)
            params = SamplingParams(
                n=rng.choice([1, 1, 3]),
                temperature=rng.choice([0, 0.8]),
                seed=number,
                max_tokens=rng.randint(8, 40),
                logprobs=0,
                repetition_penalty=rng.choice([1, 1.3]),
                structured_outputs=schema and StructuredOutputsParams(json=schema),
            )
            chat = [chats.user(*rng.choice(starts), chats.words(rng, rng.randint(1, 5)))]
            terms = RequestOptions(
                processor.adapters.get(loras[number % len(loras)]), None, rng.randrange(-1, 2)
            )
            requests.append(processor.from_chat(chat, params, {"add_generation_prompt": True}, terms))

        mixed = []
        for client, request in enumerate(requests):  # Each request arrives while others are running.
            mixed.append(engine.add(request, client=client))
            for _ in range(rng.randrange(3)):
                if engine.has_work:
                    engine.step()
        while engine.has_work:
            engine.step()
        stats = llm.stats()
        assert min(stats["preemptions"], stats["cached_tokens"]) > 0
        assert_idle(stats)

        for number, (request, result) in enumerate(zip(requests, mixed, strict=True)):
            engine.abort_all()
            alone = engine.add(request)
            while engine.has_work:
                engine.step()
            for ours, wanted in zip(result.outputs, alone.outputs, strict=True):
                assert (ours.token_ids, ours.finish_reason) == (wanted.token_ids, wanted.finish_reason)
                assert chosen_logprobs(ours) == pytest.approx(chosen_logprobs(wanted), abs=1e-3)
                assert (ours.finish_reason == "error") == (number % len(loras) >= 4)
