"""These tests cover the imports, arguments and methods that a script written for vLLM uses."""

import argparse
import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import NoBadWordsLogitsProcessor

from hpu_mm import (
    LLM,
    ConfigError,
    EngineArgs,
    RequestError,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)
from hpu_mm.multimodal.utils import encode_image_url, fetch_audio, fetch_image, fetch_video
from tests.support import chats, reference
from tests.support.inputs.recordings import audio_file, video_file
from tests.support.padded import padded_llm
from tests.support.parity import assert_same_answers

CPU = {"device": "cpu", "dtype": "float32"}


def test_engine_args_and_values_that_ask_for_nothing(mllama, expected, caplog, tmp_path):
    nothing = dict.fromkeys(("quantization", "tokenizer", "max_num_seqs", "speculative_config", "block_size"))
    args = EngineArgs(
        mllama, pipeline_parallel_size=1, task="generate", swap_space=4, dtype="float", **nothing
    )
    args.limit_mm_per_prompt = {"image": {"count": 4}, "vision_chunk": 0}
    args.profiler_config = {"profiler": "torch", "torch_profiler_dir": str(tmp_path)}
    with LLM(**dataclasses.asdict(args)) as llm:
        assert_same_answers(
            llm.chat(chats.mixed_chats(), chats.GREEDY, lora_request=None), expected("mllama-tiny")
        )
        prompt = TokensPrompt(prompt_token_ids=[5] * 130)
        assert [llm.generate(prompt)[0].num_cached_tokens for _ in range(2)] == [0, 128]
        llm.reset_prefix_cache()
        llm.start_profile()
        assert llm.generate(prompt)[0].num_cached_tokens == 0
        llm.stop_profile()
        assert {m.name: m.value for m in llm.get_metrics()}["vllm:prefix_cache_hits"] == 128
    assert len(list(tmp_path.iterdir())) == 1
    assert [r.message.split()[0] for r in caplog.records if "no effect" in r.message] == ["swap_space"]

    args.pipeline_parallel_size = 2
    with pytest.raises(
        ConfigError, match="pipeline_parallel_size 2 is not supported; use tensor_parallel_size"
    ):
        LLM.from_engine_args(args)
    parsed = EngineArgs.add_cli_args(argparse.ArgumentParser()).parse_args(
        ["--model=a", "--max-model-len=1k"]
    )
    assert EngineArgs.from_cli_args(parsed) == EngineArgs("a", max_model_len=1000)


def test_params_can_be_changed_and_cloned(llm):
    params = SamplingParams(temperature=0, stop=["x"], logit_bias={1: 2.0})
    clone = params.clone()
    assert params == clone
    clone.stop.append("y")
    clone.max_tokens = 0
    assert params.stop == ["x"]
    with pytest.raises(RequestError, match="max_tokens must be"):
        llm.generate("a", clone)
    with pytest.raises(AttributeError, match="no max_token"):
        params.max_token = 3


def test_token_lists_are_transformers_bans_and_compile_nothing(mllama):
    model, chat = reference.fresh(mllama), [{"role": "user", "content": "a"}]
    with padded_llm(mllama, max_model_len=128, max_num_seqs=2) as llm:
        tokenizer = llm.get_tokenizer()
        words = ["qq", "zz", "xx", "qz", "xzq"]
        spellings = [
            tokenizer.encode(x + word, add_special_tokens=False) for word in words for x in ("", " ")
        ]
        allowed = [tokenizer.encode(letter, add_special_tokens=False)[0] for letter in "qzx"]
        params = dataclasses.replace(chats.GREEDY, allowed_token_ids=allowed, bad_words=words)
        free, banned = llm.chat([chat] * 2, [dataclasses.replace(params, bad_words=None), params])
        assert llm.stats()["late_compilations"] == 0

    token_ids = banned.outputs[0].token_ids
    scores = torch.full_like(logits := model.score(chat, token_ids), -torch.inf)
    scores[:, allowed] = logits[:, allowed]
    ban = NoBadWordsLogitsProcessor(spellings)
    wanted = [
        int(ban(torch.tensor([[0] * 9 + token_ids[:i]]), row[None]).argmax()) for i, row in enumerate(scores)
    ]
    assert token_ids == wanted != free.outputs[0].token_ids


@given(st.integers(0, 99))
def test_a_banned_word_is_never_sampled(llm, seed):
    a, b = (llm.get_tokenizer().encode(x, add_special_tokens=False)[0] for x in "qz")
    params = SamplingParams(
        seed=seed, temperature=9, max_tokens=6, allowed_token_ids=[a, b], bad_words=["qzq", "qq"]
    )
    text = llm.generate("a", params, use_tqdm=False)[0].outputs[0].text
    assert (len(text), "qzq" in text, "qq" in text) == (6, False, False)


def test_lists_that_leave_no_token_end_only_their_own_answer(llm):
    q = llm.get_tokenizer().encode("q", add_special_tokens=False)
    with pytest.raises(RequestError, match="leave no token"):
        llm.generate("a", SamplingParams(allowed_token_ids=q, bad_words=["q"]))
    pattern = StructuredOutputsParams(regex="qz")
    asked = [
        SamplingParams(allowed_token_ids=q, **x)
        for x in ({"bad_words": ["qq"]}, {"structured_outputs": pattern}, {})
    ]
    assert [r.outputs[0].finish_reason for r in llm.generate(["a"] * 3, asked)] == [
        "error",
        "error",
        "length",
    ]


def test_priority_and_truncation(mllama):
    with LLM(mllama, max_num_seqs=1, max_model_len=32, **CPU) as llm:
        results = llm.generate(["a"] * 3, priority=[1, -1, 0])
        assert list(np.argsort([result.metrics.finished_time for result in results])) == [1, 2, 0]
        whole = llm.get_tokenizer().encode(text := "the two cats " * 400)
        (cut,) = llm.generate(
            TextPrompt(prompt=text), SamplingParams(truncate_prompt_tokens=-1, max_tokens=8)
        )
        assert cut.prompt_token_ids == whole[-24:]
        with pytest.raises(RequestError, match="cannot cut a prompt that has media"):
            llm.chat(chats.mixed_chats()[0], SamplingParams(truncate_prompt_tokens=3))


def test_overrides_give_the_answers_of_a_checkpoint_that_has_them(checkpoint, expected, tmp_path):
    source, name = checkpoint("llama-tiny"), "llama-tiny"
    changed, bare = shutil.copytree(source, tmp_path / "a"), shutil.copytree(source, tmp_path / "b")
    config = json.loads((source / "config.json").read_text())
    rope = {"rope_type": "linear", "factor": 4.0}
    theta = config.get("rope_theta") or config["rope_parameters"]["rope_theta"]
    config = {key: value for key, value in config.items() if not key.startswith("rope")}
    (changed / "config.json").write_text(json.dumps(config | {"rope_scaling": rope, "rope_theta": theta}))
    for path in bare.glob("tokenizer*"):
        path.unlink()
    wanted = [reference.greedy(changed, chat, chats.ANSWER_TOKENS) for chat in chats.standard(name)]
    assert wanted[0].logprobs != pytest.approx(expected(name)[0].logprobs, abs=1e-3)
    with LLM(bare, tokenizer=source, hf_overrides={"rope_scaling": rope}, **CPU) as llm:
        assert_same_answers(llm.chat(chats.standard(name), chats.GREEDY), wanted)


def test_a_template_and_defaults_of_ones_own(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama-tiny"), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.3, "top_k": 5}')
    (tmp_path / "chat.jinja").write_text("{{ lead }}{{ messages[0].content }}!", "utf-8-sig")
    options = {"chat_template": tmp_path / "chat.jinja", "default_chat_template_kwargs": {"lead": "Q: "}}
    with LLM(
        folder,
        generation_config="vllm",
        override_generation_config={"top_p": 0.5, "max_new_tokens": 3},
        **options,
    ) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(top_p=0.5, max_tokens=3)
        (result,) = llm.chat([{"role": "user", "content": "a"}], chats.GREEDY)
        assert (result.prompt, len(result.outputs[0].token_ids)) == ("Q: a!", 3)
    for wrong, words in [
        ({"chat_template": "{{ messages"}, "chat_template, line 1"),
        ({"chat_template": "missing.jinja"}, "cannot be read"),
        ({"override_generation_config": {"num_beams": 2}}, "num_beams"),
        ({"reasoning_parser": "qwen3"}, "no <think> token"),
        ({"media_io_kwargs": {"image": {"a": 1}}}, "media_io_kwargs takes only"),
    ]:
        with pytest.raises(ConfigError, match=words):
            LLM(folder, **wrong)


def test_fetched_media_gives_the_answer_of_its_file(checkpoint, tmp_path):
    assert np.array_equal(fetch_image(encode_image_url(chats.picture(0))), chats.picture(0))
    (tmp_path / "a.wav").write_bytes(audio_file(chats.sound(0, 1)[None], 16000))
    samples, rate = fetch_audio((tmp_path / "a.wav").as_uri())
    assert (rate, np.abs(samples - chats.sound(0, 1)).max() < 1e-3) == (16000, True)
    (tmp_path / "a.mp4").write_bytes(
        video_file([chats.picture(i, (64, 64)) for i in range(20)], 10, "mp4", "mpeg4")
    )
    frames, metadata = fetch_video(str(tmp_path / "a.mp4"), {"num_frames": 4})
    assert (frames.shape, metadata["fps"], metadata["frames_indices"]) == ((4, 64, 64, 3), 10, [0, 6, 13, 19])
    with LLM(checkpoint("qwen3-vl-tiny"), media_io_kwargs={"video": {"num_frames": 4}}, **CPU) as llm:
        prompts = [
            {
                "prompt": "<|vision_start|><|video_pad|><|vision_end|>a",
                "multi_modal_data": {"video": video},
                "multi_modal_uuids": {"video": "a"},
            }
            for video in (tmp_path / "a.mp4", (frames, metadata))
        ]
        of_file, of_frames = llm.generate(prompts, chats.GREEDY)
    assert (of_file.prompt_token_ids, of_file.outputs[0].token_ids) == (
        of_frames.prompt_token_ids,
        of_frames.outputs[0].token_ids,
    )
