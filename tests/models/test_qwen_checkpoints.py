"""These tests load Qwen3.5 and Qwen2-VL in the forms in which their publisher and fine-tuners store them."""

import json
import shutil

import pytest
import torch
import transformers

from hpu_mm import LoRARequest, ModelError, SamplingParams
from hpu_mm.backends.meta import MetaBackend
from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.tensor_sources import TensorSource
from hpu_mm.sampling_params import StructuredOutputsParams
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support import chats, reference
from tests.support.chats import picture, user, video
from tests.support.padded import BOTH, exact_llm, padded_llm
from tests.support.parity import assert_same_answers
from tests.support.weights import adapters, fp8

DENSE, SPARSE, TEXT = "qwen3.5-tiny", "qwen3.5-moe-tiny", "qwen3.5-text-tiny"
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
ALL_BUT_EXPERTS = rf".*({'|'.join(DELTA_NET)}|self_attn\.._proj|shared_expert(_gate|\..*_proj))"
LORA = {"enable_lora": True, "max_loras": 1, "max_lora_rank": 4, "max_model_len": 256, "block_size": 16}


def answers(folder, asked):
    return [reference.greedy(folder, chat, chats.ANSWER_TOKENS) for chat in asked]


def with_text_config(source, folder, **changes):
    config = json.loads((source / "config.json").read_text())
    return fp8.save(source, folder, fp8.tensors_of(source), text_config=config["text_config"] | changes)


@pytest.mark.parametrize("name", ["qwen2-vl-tiny", DENSE, SPARSE])
def test_what_transformers_saves_again(checkpoint, expected, tmp_path, name):
    """Saving nests the config, spells out its defaults, drops `mtp`, and may rename the tensors."""
    shutil.copytree(checkpoint(name), folder := tmp_path / "saved", ignore=shutil.ignore_patterns("model*"))
    reference.fresh(checkpoint(name)).model.save_pretrained(folder, save_original_format=False)
    has_new_names = any(key.startswith("model.visual.") for key in fp8.tensors_of(folder))
    assert has_new_names or transformers.__version__.startswith("4.")  # That release restores the old names.
    assert_same_answers(exact_llm(folder).chat(chats.standard(name)[-2:], chats.GREEDY), expected(name)[-2:])


def test_a_qwen2_vl_fine_tune_with_old_sizes_and_the_tie_in_its_text_config(checkpoint, tmp_path):
    source = checkpoint("qwen2-vl-tiny")
    nested = reference.fresh(source).model.config.text_config.to_dict() | {"tie_word_embeddings": True}
    folder = fp8.save(source, tmp_path, fp8.tensors_of(source), text_config=nested, tie_word_embeddings=False)
    stored = json.loads((source / "preprocessor_config.json").read_text())
    limits = {"min_pixels": 4 * 28 * 28, "max_pixels": 9 * 28 * 28}
    (folder / "preprocessor_config.json").write_text(json.dumps(stored | limits | {"size": limits}))
    chat = [user(picture(0, (200, 200)), "what?")]
    wanted = reference.greedy(source, chat, chats.ANSWER_TOKENS, **limits)
    assert_same_answers(exact_llm(folder).chat(chat, chats.GREEDY), [wanted])


def test_a_qwen2_vl_video_with_more_pairs_than_rows(checkpoint):
    """The text after such a video starts from the last pair's position, whatever the frame rate is."""
    folder = checkpoint("qwen2-vl-tiny")
    asked = [[user(video(0, 13, (56, 56), fps=fps), "and", picture(1), "so?")] for fps in (0.001, 24)]
    assert_same_answers(exact_llm(folder).chat(asked, chats.GREEDY), answers(folder, asked))


def test_yarn_as_qwen_advises_it(checkpoint, expected, tmp_path):
    rope = json.loads((checkpoint(SPARSE) / "config.json").read_text())["text_config"]["rope_parameters"]
    rope |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    asked = chats.standard(SPARSE)[-2:]
    wanted = answers(with_text_config(checkpoint(SPARSE), tmp_path, rope_parameters=rope), asked)
    assert wanted[0].logprobs != pytest.approx(expected(SPARSE)[-2].logprobs, abs=0.01)
    overrides = {"text_config": {"rope_parameters": rope}}
    llm = exact_llm(checkpoint(SPARSE), hf_overrides=overrides, max_model_len=4096)
    assert_same_answers(llm.chat(asked, chats.GREEDY), wanted)


@pytest.mark.parametrize("name", [SPARSE, TEXT])
def test_both_end_tokens_stop_without_a_generation_config(checkpoint, name):
    assert not (checkpoint(name) / "generation_config.json").exists()
    llm = exact_llm(checkpoint(name))
    for end in llm.get_tokenizer().convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"]):
        (result,) = llm.chat([user("a")], SamplingParams(temperature=0, logit_bias={end: 100}))
        assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([end], "stop")


def test_the_language_model_runs_without_the_stored_tower(checkpoint, expected, tmp_path):
    source, chat, wanted = checkpoint(SPARSE), chats.standard(SPARSE)[1], expected(SPARSE)[1]
    no_media = exact_llm(source, limit_mm_per_prompt={"image": 0, "video": 0})
    assert_same_answers(no_media.chat(chat, chats.GREEDY), [wanted])
    folder = shutil.copytree(source, tmp_path / "text")
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config["text_config"]))
    assert_same_answers(exact_llm(folder).chat(chat, chats.GREEDY), [wanted])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"layer_types": ["linear_attention"] * 4}, "layer_types are linear_attention;"),
        ({"layer_types": ["sliding_attention", "full_attention"] * 2}, "layer_types are .*sliding_attention"),
        ({"hidden_act": "gelu"}, "hidden_act is gelu"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type is sigmoid"),
    ],
)
def test_an_option_that_the_layers_lack_is_refused(checkpoint, tmp_path, changes, named):
    with pytest.raises(ModelError, match=named):
        exact_llm(with_text_config(checkpoint(SPARSE), tmp_path, **changes))


def test_ranks_must_divide_the_key_heads(checkpoint):
    """Four ranks divide this model's query heads, and could copy its KV heads."""
    with pytest.raises(ConfigError, match=r"these sizes do: 1, 2$"):
        ResolvedConfig.read(EngineConfig(model=checkpoint(DENSE), tensor_parallel_size=4))


def test_the_shared_expert_adds_no_all_reduce(checkpoint):
    resolved = ResolvedConfig.read(EngineConfig(model=checkpoint(SPARSE), tensor_parallel_size=2))
    backend = MetaBackend("bfloat16", 0, 2, graphs=False)
    decoder, _ = resolved.family.load(Weights(TensorSource(), backend), resolved.spec, resolved.limits)
    reduced = []
    backend.group.all_reduce = lambda x: reduced.append(x.shape) or x
    decoder.layers[0].mlp(torch.empty(5, 96, dtype=torch.bfloat16, device="meta"), None)
    assert reduced == [(5, 96)]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.lengthy)])
def test_an_adapter_on_the_delta_net_and_the_shared_expert(checkpoint, expected, tmp_path, ranks):
    """The adapter and the base model share a batch and a prompt, but must share no snapshot of a state."""
    folder, chat, base = checkpoint(SPARSE), chats.standard(SPARSE)[5], expected(SPARSE)[5]
    (tuned,) = adapters.answers(adapters.write(folder, tmp_path, target_modules=ALL_BUT_EXPERTS), [chat])
    assert tuned.logprobs != pytest.approx(base.logprobs, abs=0.01)
    requests = [LoRARequest("a", 1, tmp_path), None]
    with exact_llm(folder, tensor_parallel_size=ranks, max_num_batched_tokens=50, **LORA) as llm:
        for _ in range(2):
            results = llm.chat([chat] * 2, chats.GREEDY, lora_request=requests)
            assert_same_answers(results, [tuned, base])
        assert all(result.num_cached_tokens for result in results)
    with exact_llm(folder, tensor_parallel_size=ranks, merge_lora=tmp_path) as llm:
        assert_same_answers(llm.chat(chat, chats.GREEDY), [tuned])


@pytest.mark.lengthy
def test_an_adapter_for_the_language_model_alone_fits_the_whole_model(checkpoint, expected, tmp_path):
    """`AutoModelForCausalLM` loads only the language model, so peft writes names without `language_model`."""
    source, chat = checkpoint(DENSE), chats.standard(DENSE)[1]
    text = shutil.copytree(source, tmp_path / "text")
    config = json.loads((source / "config.json").read_text())
    (text / "config.json").write_text(json.dumps(config["text_config"]))
    adapter = tmp_path / "adapter"
    wanted = adapters.answers(adapters.write(text, adapter, target_modules=DELTA_NET), [chat])
    assert not any("language_model" in key for key in fp8.tensors_of(adapter))
    assert wanted[0].logprobs != pytest.approx(expected(DENSE)[1].logprobs, abs=0.01)
    request = LoRARequest("a", 1, adapter)
    assert_same_answers(padded_llm(source, **LORA).chat(chat, chats.GREEDY, lora_request=request), wanted)
    assert_same_answers(exact_llm(source, merge_lora=adapter).chat(chat, chats.GREEDY), wanted)


@pytest.mark.lengthy
@pytest.mark.parametrize("open_llm", BOTH)
@pytest.mark.parametrize("name", ["qwen2-vl-tiny", SPARSE])
def test_a_schema_after_a_video(checkpoint, name, open_llm):
    """The schema forces some tokens and frees others, and the reference scores them all."""
    fields = {"seen": {"type": "boolean"}, "count": {"enum": [1, 22, 333]}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    params = SamplingParams(
        temperature=0, max_tokens=200, logprobs=0, structured_outputs=StructuredOutputsParams(json=schema)
    )
    chat = chats.video_chats()[0]
    llm = open_llm(checkpoint(name), max_model_len=512)
    options = {"enable_thinking": False} if name == SPARSE else {}
    (result,) = llm.chat(chat, params, chat_template_kwargs=options)
    (output,) = result.outputs
    assert json.loads(output.text).keys() == fields.keys()
    model = reference.fresh(checkpoint(name))
    model.render = lambda turns: model.processor.apply_chat_template(
        turns, add_generation_prompt=True, tokenize=False, **options
    )
    scores = model.score(chat, output.token_ids).log_softmax(-1)
    ours = [step[token].logprob for step, token in zip(output.logprobs, output.token_ids, strict=True)]
    assert ours == pytest.approx(scores[range(len(ours)), output.token_ids].tolist(), abs=1e-3)
