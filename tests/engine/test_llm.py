import gc
import subprocess
import sys
from dataclasses import replace

import pytest

from hpu_mm import LLM, ConfigError, DoesNotFitError, RequestError, SamplingParams
from hpu_mm.media import Media
from hpu_mm.models.mllama.tower import MllamaEncoder
from hpu_mm.runner.runner import Runner
from tests.support import chats
from tests.support.chats import GREEDY, picture, user
from tests.support.parity import assert_idle, assert_same_answers, chosen_logprobs

CPU = {"device": "cpu", "dtype": "float32", "block_size": 8}


def test_importing_the_package_does_not_import_torch():
    code = "import sys, hpu_mm, hpu_mm.cli; print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("name", ["mllama-tiny", "idefics3-tiny"])
def test_every_way_in_gives_the_same_prompt(checkpoint, name):
    images = [picture(1), picture(2, (90, 30))]
    with LLM(checkpoint(name), **CPU) as llm:
        (chatted,) = llm.chat([user("see", *images, "what?")], GREEDY)
        text, media = chatted.prompt, {"multi_modal_data": {"image": images}}
        bare_ids = llm.get_tokenizer().encode(text, add_special_tokens=False)
        prompts = [
            {"prompt": text},
            {"prompt_token_ids": bare_ids},
            {"prompt_token_ids": chatted.prompt_token_ids},
        ]
        for result in llm.generate([prompt | media for prompt in prompts], GREEDY):
            assert result.prompt_token_ids == chatted.prompt_token_ids
            assert result.outputs[0].token_ids == chatted.outputs[0].token_ids


def test_a_prompt_gets_one_start_token(llm):
    plain, started = llm.generate(["hi", "<|begin_of_text|>hi"])
    assert plain.prompt_token_ids == started.prompt_token_ids
    assert plain.prompt_token_ids.count(llm.get_tokenizer().bos_token_id) == 1


@pytest.mark.parametrize("name", ["mllama-tiny", "idefics3-tiny"])
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_an_image_is_encoded_once(checkpoint, name, prefix_caching):
    options = {"max_num_batched_tokens": 3, "max_num_seqs": 2, "enable_prefix_caching": prefix_caching}
    with LLM(checkpoint(name), **CPU, **options) as llm:
        asked = [[user(f"{index}", picture(index % 2), "?", picture(0))] for index in range(7)]
        llm.chat(asked, SamplingParams(max_tokens=2, n=2))
        llm.chat(asked[1], SamplingParams(max_tokens=2))
        assert llm.stats()["encoded_items"] == 2


@pytest.mark.parametrize("name", ["mllama-tiny", "idefics3-tiny"])
def test_the_prefix_cache_tells_images_apart(checkpoint, name):
    first, second = picture(1, (32, 32)), picture(1, (32, 32))
    second.putpixel((3, 3), (255, 0, 255))
    asked = [[user(image, "tell me all about this picture")] for image in (first, second, first)]
    with (
        LLM(checkpoint(name), **CPU) as cached,
        LLM(checkpoint(name), **CPU, enable_prefix_caching=False) as cold,
    ):
        results = [cached.chat(chat, GREEDY)[0] for chat in asked]
        for result, alone in zip(results, cold.chat(asked, GREEDY), strict=True):
            assert chosen_logprobs(result.outputs[0]) == pytest.approx(
                chosen_logprobs(alone.outputs[0]), abs=1e-4
            )
    assert chosen_logprobs(results[0].outputs[0]) != pytest.approx(
        chosen_logprobs(results[1].outputs[0]), abs=1e-3
    )
    whole = (len(results[0].prompt_token_ids) - 1) // 8 * 8
    before_image = results[0].prompt_token_ids.index(512 if name == "mllama-tiny" else 510) // 8 * 8
    assert [result.num_cached_tokens for result in results] == [0, before_image, whole]


def live_media():
    gc.collect()
    return {media.key for media in gc.get_objects() if type(media) is Media}


def test_more_images_than_the_cache_holds(mllama, expected):
    with LLM(mllama, **CPU, max_num_seqs=1, enable_prefix_caching=False) as llm:
        before = live_media()
        assert llm.stats()["media_blocks_total"] == 16
        assert_same_answers(llm.chat(chats.mixed_chats() * 2, GREEDY), expected("mllama-tiny") * 2)
        assert llm.stats()["encoded_items"] > 7
        assert_idle(llm.stats())
        assert live_media() <= before


def test_an_encoder_failure_costs_only_its_own_request(mllama, expected, monkeypatch):
    real = MllamaEncoder.__call__

    def fails_on_one_tile(encoder, tiles, *rest):
        if len(tiles) == 1:
            raise RuntimeError("no luck")
        return real(encoder, tiles, *rest)

    asked = chats.mixed_chats()[:4]
    with LLM(mllama, **CPU) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(MllamaEncoder, "__call__", fails_on_one_tile)
            failed, *others = llm.chat(asked, GREEDY)
        assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
        assert "no luck" in failed.outputs[0].stop_reason
        assert_same_answers(others, expected("mllama-tiny")[1:4])
        assert_idle(llm.stats())
        assert_same_answers(llm.chat(asked, GREEDY), expected("mllama-tiny")[:4])


@pytest.mark.parametrize("steps", [0, 2, 9])
def test_an_interrupted_call_leaves_the_engine_usable(llm, expected, monkeypatch, steps):
    real, left = Runner.forward, iter(range(steps))

    def interrupted(runner, plan):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return real(runner, plan)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "forward", interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.chat(chats.mixed_chats(), GREEDY)
    assert_idle(llm.stats())
    assert_same_answers(llm.chat(chats.mixed_chats(), GREEDY), expected("mllama-tiny"))


def test_each_request_has_its_own_parameters(llm):
    results = llm.generate(["a", "b", "c"], [replace(GREEDY, max_tokens=count) for count in (5, 1, 3)])
    assert [(result.prompt, len(result.outputs[0].token_ids)) for result in results] == [
        ("a", 5),
        ("b", 1),
        ("c", 3),
    ]
    assert llm.generate([]) == []
    with pytest.raises(RequestError, match="2 sampling_params for 3 requests"):
        llm.generate(["a", "b", "c"], [GREEDY] * 2)


def test_a_closed_engine_says_so(mllama):
    with LLM(mllama, **CPU) as llm:
        pass
    with pytest.raises(RequestError, match="closed"):
        llm.generate("a")


def test_the_cpu_takes_only_what_the_limits_can_use(mllama, monkeypatch):
    monkeypatch.setattr(Runner, "forward", None)  # Start-up on the CPU must not run a step.
    stats = LLM(mllama, **CPU, max_model_len=100, max_num_seqs=3, limit_mm_per_prompt={"image": 2}).stats()
    assert (stats["kv_blocks_total"], stats["media_blocks_total"]) == (3 * 13, 3 * 2 * 4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_gpu_blocks_override": 3, "max_model_len": 100}, DoesNotFitError, "needs 13 KV blocks"),
        ({"num_gpu_blocks_override": 10**9}, DoesNotFitError, "lower num_gpu_blocks_override"),
        ({"gpu_memory_utilization": 1e-6}, DoesNotFitError, "the weights of"),
        ({"max_model_len": 10**6}, ConfigError, "the model has 131072 positions"),
        ({"max_num_seq": 4}, ConfigError, "did you mean max_num_seqs"),
        ({"max_num_seqs": 0}, ConfigError, "max_num_seqs must be an integer of at least 1, not 0"),
        ({"dtype": "int8"}, ConfigError, "dtype must be one of"),
        ({"device": "hpu"}, ConfigError, "is not installed"),
        ({"limit_mm_per_prompt": {"image": -1}}, ConfigError, "limit_mm_per_prompt"),
        ({"mm_processor_kwargs": {"num_crops": 4}}, ConfigError, "this model takes max_image_tiles"),
        ({"mm_processor_kwargs": {"max_image_tiles": 9}}, ConfigError, "from 1 to 4"),
    ],
)
def test_bad_limits_raise_from_the_constructor(mllama, options, error, message):
    with pytest.raises(error, match=message):
        LLM(mllama, **CPU | options)
