"""These tests cover the files that trainers save beside an adapter's tensors, and hand-edited configs."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from hpu_mm import LLM, ConfigError, LoRARequest, ModelError, RequestError
from tests.support import chats
from tests.support.inputs.recordings import video_file
from tests.support.inputs.typed import JSON_STYLES, SAVED_AS
from tests.support.padded import exact_llm
from tests.support.parity import assert_same_answers
from tests.support.weights import adapters

CHATS = chats.text_chats()[:1]


@pytest.fixture(scope="module")
def trained(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    tuned = adapters.write(checkpoint("llama-tiny"), folder, target_modules=["q_proj", "down_proj"])
    with exact_llm(checkpoint("llama-tiny"), enable_lora=True) as llm:
        yield folder, adapters.answers(tuned, CHATS), llm


@pytest.fixture
def edited(trained, tmp_path):
    """Returns a check that edits a copy of the adapter's config, and still requires peft's answers."""
    folder = shutil.copytree(trained[0], tmp_path / "adapter")
    config = json.loads((folder / "adapter_config.json").read_text())

    def check(write=lambda config: json.dumps(config).encode(), **changes):
        (folder / "adapter_config.json").write_bytes(write(config | changes))
        results = trained[2].chat(CHATS, chats.GREEDY, lora_request=LoRARequest("a", 1, folder))
        assert_same_answers(results, trained[1])

    check.folder = folder
    return check


@pytest.mark.parametrize(
    "changes",
    [
        {"unsloth_training_method": "qlora"},
        {"init_lora_weights": "nora"},
        {"init_lora_weights": "MiCA"},
        {"r": "4", "lora_alpha": " 6", "use_rslora": "false", "peft_type": "lora"},
    ],
    ids=str,
)
def test_options_that_change_nothing_load(edited, changes):
    edited(**changes)


def test_a_config_loads_however_it_was_typed_or_saved(edited):
    for style in JSON_STYLES.values():
        edited(lambda config, style=style: style(json.dumps(config, indent=2)).encode())
    for save in SAVED_AS.values():
        edited(lambda config, save=save: save(json.dumps(config, indent=2)))


def test_other_tensors_are_refused_by_name_and_a_trainers_state_is_not(edited, checkpoint):
    for name in (
        "optimizer.pt",
        "scheduler.pt",
        "rng_state_0.pth",
        "training_args.bin",
        "trainer_state.json",
    ):
        (edited.folder / name).write_text("{}")
    edited()
    for name in ("vit.safetensors", "non_lora_trainables.bin"):
        (edited.folder / name).write_text("{}")
        with pytest.raises(RequestError, match=name):
            edited()
        with pytest.raises(ModelError, match=name):
            LLM(checkpoint("llama-tiny"), merge_lora=edited.folder)
        (edited.folder / name).unlink()


def test_a_token_that_the_adapters_tokenizer_adds_is_refused_in_a_slot(edited, checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint("llama-tiny"))
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(edited.folder)
    edited()
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.save_pretrained(edited.folder)
    with pytest.raises(RequestError, match="done"):
        edited()


@pytest.mark.parametrize(
    ("name", "inner"), [("qwen3-vl-tiny", "language_model"), ("idefics3-tiny", "text_model")]
)
def test_an_adapter_may_name_its_layers_as_the_text_model_does(checkpoint, tmp_path, name, inner):
    tuned = adapters.write(checkpoint(name), tmp_path, target_modules=rf".*{inner}.*(q|down)_proj")
    adapters.edit(
        tmp_path, lambda tensors: {k.replace(f"model.{inner}.", "model."): x for k, x in tensors.items()}
    )
    with exact_llm(checkpoint(name), enable_lora=True, max_model_len=256) as llm:
        results = llm.chat(CHATS, chats.GREEDY, lora_request=LoRARequest("a", 1, tmp_path))
    assert_same_answers(results, adapters.answers(tuned, CHATS))


@pytest.mark.parametrize("is_merged", [False, True], ids=["slot", "merged"])
def test_the_preprocessing_that_an_adapter_was_trained_with_applies(checkpoint, tmp_path, is_merged):
    base = checkpoint("idefics3-tiny")
    adapters.write(base, tmp_path, target_modules=["q_proj"])
    stored = json.loads((base / "preprocessor_config.json").read_text())
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stored | {"do_image_splitting": False}))
    request = None if is_merged else LoRARequest("a", 1, tmp_path)
    with exact_llm(base, **{"merge_lora": tmp_path} if is_merged else {"enable_lora": True}) as llm:
        (result,) = llm.chat([chats.user(chats.picture(0))], chats.GREEDY, lora_request=request)
    assert (result.media[0].width, result.media[0].height) == (32, 32)


def test_an_adapter_in_a_models_folder_is_applied_left_out_or_refused(
    trained, checkpoint, expected, tmp_path
):
    folder = shutil.copytree(checkpoint("llama-tiny"), tmp_path / "both")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(trained[0] / name, folder)
    with pytest.raises(ConfigError, match="holds both a model and an adapter"):
        exact_llm(folder)
    for choice, wanted in ((folder, trained[1]), ("none", expected("llama-tiny")[:1])):
        with exact_llm(folder, merge_lora=choice) as llm:
            assert_same_answers(llm.chat(CHATS, chats.GREEDY), wanted)


def test_an_adapters_video_sampling_applies_and_other_pixel_values_are_refused(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("qwen2.5-vl-tiny"), tmp_path / "base")
    adapters.write(base, folder := tmp_path / "adapter", target_modules=["q_proj"])
    (base / "video_preprocessor_config.json").write_text('{"max_frames": 768}')
    (folder / "video_preprocessor_config.json").write_text('{"max_frames": 4, "fps": 2}')
    clip = {"type": "video", "video": video_file([chats.picture(0, (56, 56))] * 20, 5)}
    asked = [chats.user(clip, chats.picture(0), "what?")]
    with exact_llm(base, enable_lora=True) as llm:
        results = llm.chat([asked, asked], chats.GREEDY, lora_request=[None, LoRARequest("a", 1, folder)])
        assert [result.media[0].frames for result in results] == [8, 4]
        stored = json.loads((base / "preprocessor_config.json").read_text())
        (base / "preprocessor_config.json").write_text(json.dumps(stored | {"image_mean": [0.5] * 3}))
        (folder / "preprocessor_config.json").write_text(json.dumps(stored | {"image_mean": [0] * 3}))
        with pytest.raises(RequestError, match="image_mean"):
            llm.chat(asked, lora_request=LoRARequest("a", 1, folder))
