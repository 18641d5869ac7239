"""These tests cover sliding windows, bidirectional images, DeepStack and experts in more depth."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from hpu_mm import LLM, LoRARequest, ModelError, RequestError, SamplingParams
from hpu_mm.spec import ModelSpec
from tests.support import chats, reference
from tests.support.chats import picture, user, video
from tests.support.padded import BOTH, exact_llm
from tests.support.parity import assert_same_answers
from tests.support.weights import fp8


def without(**changes):
    return lambda spec: replace(spec, attention=tuple(replace(layer, **changes) for layer in spec.attention))


def without_deepstack(spec):
    """Disables DeepStack: its features are still computed, but added after a layer that does not exist."""
    features = tuple(x._replace(layer=99 + x.layer) if x.use == "add" else x for x in spec.media.features)
    return replace(spec, media=replace(spec.media, features=features))


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *((name, without(window=None)) for name in ("gemma3-tiny", "mistral-tiny", "qwen2-tiny")),
        ("gemma3-tiny", without(bidirectional_media=False)),
        ("gemma3-text-tiny", without(rope_table=0)),
        ("qwen3-vl-tiny", without_deepstack),
    ],
)
def test_the_conformance_suite_would_miss_none(checkpoint, expected, monkeypatch, name, fault):
    sharded = ModelSpec.sharded
    monkeypatch.setattr(ModelSpec, "sharded", lambda spec, ranks: fault(sharded(spec, ranks)))
    results = exact_llm(checkpoint(name)).chat(chats.standard(name), chats.GREEDY)
    with pytest.raises(AssertionError):
        assert_same_answers(results, expected(name))


@pytest.mark.parametrize("open_llm", BOTH)
def test_no_prefix_hit_ends_inside_an_image(checkpoint, open_llm):
    """The second prompt shares every block up to its picture's end, but not the block that holds that end."""
    folder, image = checkpoint("gemma3-tiny"), picture(0)
    llm = open_llm(folder, block_size=4, max_model_len=96, max_num_batched_tokens=12)
    inside = 0
    for lead in ("a", "a.", "a..", "a..."):
        asked = [[user(lead, image, *more)] for more in ([], [image])]
        first, second = (llm.chat(chat, chats.GREEDY)[0] for chat in asked)
        assert_same_answers(
            [first, second], [reference.greedy(folder, x, chats.ANSWER_TOKENS) for x in asked]
        )
        start = second.prompt_token_ids.index(llm.get_tokenizer().image_token_id)
        assert not start < second.num_cached_tokens < start + 9
        inside += second.num_cached_tokens <= start
    assert inside


@pytest.mark.parametrize("name", ["gemma3-tiny", "qwen3-vl-tiny", "smolvlm2-tiny"])
def test_text_fuses_with_an_items_edges_and_ids_come_back(checkpoint, name):
    item, kind = (picture(0), "image") if name.startswith("gemma") else (video(0, 3, (64, 64)), "video")
    chat = [user("see ", item, "\nthat", picture(1), item if kind == "image" else "!")]
    llm = exact_llm(checkpoint(name))
    (result,) = llm.chat(chat, chats.GREEDY)
    assert_same_answers([result], [reference.greedy(checkpoint(name), chat, chats.ANSWER_TOKENS)])
    media = (
        {"image": [item, picture(1), item]}
        if kind == "image"
        else {"video": [item["video"]], "image": picture(1)}
    )
    (again,) = llm.generate(
        {"prompt_token_ids": result.prompt_token_ids, "multi_modal_data": media}, chats.GREEDY
    )
    assert (again.prompt_token_ids, again.outputs[0].token_ids) == (
        result.prompt_token_ids,
        result.outputs[0].token_ids,
    )


def test_frames_keep_the_times_of_their_metadata(checkpoint):
    metadata = {"fps": 30, "total_num_frames": 2700, "frames_indices": [0, 45, 2000]}
    frames = (video(0, 3, (64, 64))["video"], metadata)
    for name, prompt, stamps in [
        ("qwen3-vl-tiny", "<|vision_start|><|video_pad|><|vision_end|>", ["<0.8 seconds>", "<66.7 seconds>"]),
        ("smolvlm2-tiny", "<video>", ["three frames from a 0:01:30", "from 00:01:", "from 01:06:"]),
    ]:
        (result,) = exact_llm(checkpoint(name)).generate(
            {"prompt": prompt, "multi_modal_data": {"video": [frames]}}
        )
        text = AutoTokenizer.from_pretrained(checkpoint(name)).decode(result.prompt_token_ids)
        assert [stamp for stamp in stamps if stamp not in text] == []


def test_a_decode_step_does_not_replay_an_earlier_routing(checkpoint, monkeypatch):
    def logprobs():
        llm = LLM(checkpoint("qwen3-moe-tiny"), device="cpu")
        return llm.chat(chats.text_chats()[0], chats.GREEDY)[0].outputs[0].cumulative_logprob

    usual = logprobs()
    monkeypatch.setattr("hpu_mm.backends.cpu._MAX_REPLAYED_ROWS", 0)
    assert usual == logprobs()


def test_stacked_experts_load_in_transformers_layout_and_in_fp8(checkpoint, expected, tmp_path):
    name = "qwen3-vl-moe-tiny"
    source, asked = checkpoint(name), chats.standard(name)[:2]
    tensors = fp8.tensors_of(source)
    stacks = {key: t for key, t in tensors.items() if "experts" in key}
    turned = fp8.save(
        source, tmp_path / "turned", tensors | {key: t.mT.contiguous() for key, t in stacks.items()}
    )
    assert_same_answers(exact_llm(turned).chat(asked, chats.GREEDY), expected(name)[:2])

    narrow, wide = {}, {}
    for key, stack in stacks.items():
        scales = torch.rand(len(stack), stack.shape[1] // 32, stack.shape[2] // 16) / 100 + 0.002
        spread = scales.kron(torch.ones(1, 32, 16))
        narrow |= {key: (stack / spread).to(fp8.FP8), f"{key}_scale_inv": scales}
        wide[key] = narrow[key].float() * spread
    config = {"quant_method": "fp8", "weight_block_size": [32, 16]}
    folder = fp8.save(source, tmp_path / "fp8", tensors | narrow, quantization_config=config)
    plain = fp8.save(source, tmp_path / "plain", tensors | wide)
    wanted = [reference.greedy(plain, chat, chats.ANSWER_TOKENS) for chat in asked]
    assert_same_answers(exact_llm(folder).chat(asked, chats.GREEDY), wanted)


def test_a_slot_refuses_experts_by_name(checkpoint, tmp_path):
    module = "base_model.model.model.layers.0.mlp.experts.1.up_proj"
    pair = {f"{module}.lora_A.weight": torch.ones(2, 96), f"{module}.lora_B.weight": torch.ones(32, 2)}
    fp8.save_file(pair, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2}))
    llm = exact_llm(checkpoint("qwen3-moe-tiny"), enable_lora=True)
    with pytest.raises(RequestError, match=r"matrices for experts.*merge_lora"):
        llm.generate("a", SamplingParams(), lora_request=LoRARequest("a", 1, tmp_path))


def test_a_family_names_the_transformers_that_it_needs(checkpoint, monkeypatch):
    folder = checkpoint("qwen3-vl-tiny")
    monkeypatch.setattr("hpu_mm.loading.configs.transformers.__version__", "4.55.4")
    with pytest.raises(ModelError, match=r"needs transformers 4\.57 or later"):
        exact_llm(folder)


def test_qwens_size_and_do_resize(checkpoint):
    llm = exact_llm(checkpoint("qwen3-vl-tiny"))

    def length(shape, **settings):
        (result,) = llm.chat(
            [user(picture(0, shape))], SamplingParams(max_tokens=1), mm_processor_kwargs=settings
        )
        return len(result.prompt_token_ids)

    assert (
        length((320, 320), size={"longest_edge": 4096})
        == length((320, 320), max_pixels=4096)
        < length((320, 320))
    )
    assert (
        length((32, 32), do_resize=False)
        == length((32, 32), min_pixels=1)
        < length((32, 32), min_pixels=9000)
    )
    with pytest.raises(RequestError, match="multiples of"):
        length((33, 32), do_resize=False)
