import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import errors as hub_errors

from hpu_mm import LLM, ModelError
from hpu_mm import checkpoint as checkpoint_module
from hpu_mm.config import EngineConfig
from hpu_mm.runner.blueprint import Blueprint
from hpu_mm.runner.caches import page_bytes
from tests.support import chats
from tests.support.parity import assert_same_answers

CONFIGS = Path(__file__).parents[1] / "support" / "configs"


def edited(folder, tmp_path, change):
    copy = shutil.copytree(folder, tmp_path / "edited")
    config = json.loads((copy / "config.json").read_text())
    change(config)
    (copy / "config.json").write_text(json.dumps(config))
    return copy


@pytest.mark.parametrize("name", ["mllama-tiny", "idefics3-tiny"])
def test_head_dim_may_be_null(checkpoint, expected, tmp_path, name):
    folder = edited(checkpoint(name), tmp_path, lambda config: config["text_config"].update(head_dim=None))
    with LLM(folder, device="cpu", dtype="float32") as llm:
        assert_same_answers(llm.chat(chats.mixed_chats()[0], chats.GREEDY), expected(name)[:1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda c: c.update(model_type="gpt2"),
            "'gpt2'; the supported ones are idefics3, llama, mllama, phi",
        ),
        (lambda c: c.pop("model_type"), "the supported ones are"),
        (lambda c: c.update(quantization_config={"bits": 4}), "is quantized"),
        (
            lambda c: c["text_config"].update(intermediate_size=64),
            r"is \[448, 128\], but config.json implies",
        ),
        (
            lambda c: c["text_config"].update(num_hidden_layers=7),
            "has no tensor language_model.model.layers.6",
        ),
        (lambda c: c["text_config"].update(hidden_act="relu"), "activation relu is not supported"),
        (
            lambda c: c["text_config"].update(rope_scaling={"rope_type": "yarn", "factor": 2.0}),
            "rope type yarn",
        ),
    ],
)
def test_a_config_that_cannot_run(mllama, tmp_path, change, message):
    with pytest.raises(ModelError, match=message):
        LLM(edited(mllama, tmp_path, change), device="cpu")


@pytest.mark.parametrize(
    ("file", "keep", "message"),
    [
        ("model-00002-of-00002.safetensors", None, "lacks model-00002"),
        ("model-00002-of-00002.safetensors", 5000, "not a whole safetensors file"),
        ("config.json", None, "has no config.json"),
        ("config.json", 40, "cannot be read as JSON"),
        ("tokenizer.json", None, "tokenizer"),
        ("preprocessor_config.json", None, "no usable preprocessor_config.json"),
    ],
)
def test_a_missing_or_cut_file(mllama, tmp_path, file, keep, message):
    path = shutil.copytree(mllama, tmp_path / "broken") / file
    path.write_bytes(path.read_bytes()[:keep]) if keep else path.unlink()
    with pytest.raises(ModelError, match=message):
        LLM(path.parent, device="cpu")


def test_a_gated_repository_says_how_to_get_access(monkeypatch):
    def refuse(*_, **__):
        raise hub_errors.GatedRepoError.__new__(hub_errors.GatedRepoError)

    monkeypatch.setattr(checkpoint_module, "hf_hub_download", refuse)
    with pytest.raises(
        ModelError, match=r"gated repository: request access at https://huggingface.co/a/b.*HF_TOKEN"
    ):
        LLM("a/b", device="cpu")


def test_a_path_that_is_not_there(tmp_path):
    with pytest.raises(ModelError, match="neither a folder nor a hub id"):
        LLM(tmp_path / "missing", device="cpu")


@pytest.mark.parametrize(("size", "kv_kib", "tile_mib"), [("11b", 128, 50), ("90b", 320, 125)])
def test_published_configs_give_the_published_cache_sizes(size, kv_kib, tile_mib):
    spec = Blueprint.read(EngineConfig(model=CONFIGS / f"llama-3.2-{size}-vision")).spec
    sizes = page_bytes(spec, block_size=1, itemsize=2)
    assert (sizes.kv / 2**10, round(sizes.media / 2**20)) == (kv_kib, tile_mib)
    assert (spec.media.page_size, spec.media.largest.num_pages) == (1601, 4)
