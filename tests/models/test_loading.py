import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import enable_progress_bars
from safetensors.torch import load_file, save_file

from hpu_mm import LLM, ModelError
from hpu_mm.config import EngineConfig
from hpu_mm.loading import checkpoint as checkpoint_module
from hpu_mm.runner.caches import BlockBytes
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support import chats, reference
from tests.support.checkpoints.parts import write_weights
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
            "'gpt2'; the supported ones are gemma3, gemma3_text, .*idefics3",
        ),
        (lambda c: c.pop("model_type"), "the supported ones are"),
        (lambda c: c.update(quantization_config={"bits": 4}), "has no quant_method"),
        (lambda c: c.update(compression_config={"format": "float-quantized"}), "has no quant_method"),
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
            lambda c: c["text_config"].update(rope_scaling={"rope_type": "dynamic", "factor": 2.0}),
            "rope type dynamic",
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


@pytest.mark.parametrize(("seconds", "is_drawn"), [(0, False), (5, True)])
def test_only_a_download_that_takes_time_draws_a_bar(monkeypatch, tmp_path, seconds, is_drawn):
    screen, bars = io.StringIO(), []

    def download(name, tqdm_class, **_):
        """Uses its bar as the hub does, which redraws it and never closes it."""
        bars.append(bar := tqdm_class(total=9, file=screen))
        bar.start_t -= seconds
        bar.set_description("Download complete")
        return tmp_path

    monkeypatch.setattr(checkpoint_module, "snapshot_download", download)
    monkeypatch.setattr(checkpoint_module, "hf_hub_download", lambda *_, **__: None)
    enable_progress_bars()  # A command without a terminal has turned them off for the whole process.
    checkpoint_module.Repository("a/b")
    assert bool(screen.getvalue()) == is_drawn
    assert [bar.disable for bar in bars] == [True]


def test_a_path_that_is_not_there(tmp_path):
    with pytest.raises(ModelError, match="neither a folder nor a hub id"):
        LLM(tmp_path / "missing", device="cpu")


@pytest.mark.parametrize(("size", "kv_kib", "tile_mib"), [("11b", 128, 50), ("90b", 320, 125)])
def test_published_configs_give_the_published_cache_sizes(size, kv_kib, tile_mib):
    spec = ResolvedConfig.read(EngineConfig(model=CONFIGS / f"llama-3.2-{size}-vision")).spec
    sizes = BlockBytes.of(spec, block_size=1, itemsize=2)
    assert (sizes.kv / 2**10, round(sizes.media / 2**20)) == (kv_kib, tile_mib)
    assert (spec.media.block_size, spec.media.largest.num_blocks) == (1601, 4)


def with_tensors(folder, tmp_path, change, single=False):
    """Copies a checkpoint with changed tensors.

    With `single`, they are saved in one file beside the old index, as transformers 5 does when it saves in
    place.
    """
    copy = shutil.copytree(folder, tmp_path / "tensors")
    shards = sorted(copy.glob("*.safetensors"))
    tensors = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    change(tensors)
    if single:
        for shard in shards:
            shard.unlink()
        save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    else:
        write_weights(copy, tensors)
    return copy


def first_answer(folder, name="llama-tiny", **options):
    with LLM(folder, device="cpu", dtype="float32", **options) as llm:
        return llm.chat(chats.standard(name)[1], chats.GREEDY)


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"].to(torch.float8_e4m3fn)}),
        lambda t: t.update({f"{UP}.weight_scale": torch.ones(1)}),
        lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"].to(torch.float8_e5m2)}),
        lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"].to(torch.int8)}),
        lambda t: t.update({f"{UP}.qweight": t.pop(f"{UP}.weight").to(torch.int32)}),
    ],
)
def test_quantized_tensors_are_refused_whatever_the_config_says(checkpoint, tmp_path, change):
    with pytest.raises(ModelError, match=r"is quantized \(.*up_proj"):
        first_answer(with_tensors(checkpoint("llama-tiny"), tmp_path, change))


@pytest.mark.parametrize(
    ("name", "change", "unread"),
    [
        ("llama-tiny", lambda c: c.update(num_hidden_layers=2), "model.layers.2"),
        ("llama-tiny", lambda c: c.update(attention_bias=False), "k_proj.bias"),
        ("mllama-tiny", lambda c: c["text_config"].update(num_hidden_layers=5), "layers.5"),
        (
            "mllama-tiny",
            lambda c: c["vision_config"].update(num_global_layers=1),
            "global_transformer.layers.1",
        ),
        ("idefics3-tiny", lambda c: c["vision_config"].update(num_hidden_layers=1), "encoder.layers.1"),
        ("qwen2.5-vl-tiny", lambda c: c["vision_config"].update(depth=3), "visual.blocks.3"),
        ("phi3v-tiny", lambda c: c["vision_config"].update(num_hidden_layers=2), "encoder.layers.2"),
        ("whisper-tiny", lambda c: c.update(encoder_layers=1), "encoder.layers.1"),
    ],
)
def test_tensors_that_the_config_leaves_unread_are_an_error(checkpoint, tmp_path, name, change, unread):
    with pytest.raises(ModelError, match=f"unread, such as .*{unread}"):
        LLM(edited(checkpoint(name), tmp_path, change), device="cpu", dtype="float32")


@pytest.mark.parametrize("name", ["mllama-tiny", "idefics3-tiny", "qwen2.5-vl-tiny", "phi3v-tiny"])
def test_without_media_the_tower_may_stay_unread(checkpoint, name):
    with LLM(
        checkpoint(name), device="cpu", dtype="float32", limit_mm_per_prompt={"image": 0, "video": 0}
    ) as llm:
        assert llm.generate("a")[0].finished


def test_what_changes_no_answer_loads(checkpoint, expected, tmp_path, caplog):
    def change(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(12)
        tensors["v_head.summary.weight"] = torch.ones(1, 96)

    folder = with_tensors(checkpoint("llama-tiny"), tmp_path, change, single=True)
    (folder / "adapter_config.json").write_text("{}")
    assert_same_answers(first_answer(folder), expected("llama-tiny")[1:2])
    assert "v_head.summary.weight" in caplog.text
    (folder / "config.json").unlink()
    with pytest.raises(ModelError, match="holds only an adapter"):
        first_answer(folder)


def test_a_head_of_its_own_wins_over_a_config_that_ties_it(checkpoint, tmp_path):
    def change(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(1).contiguous()

    tied = with_tensors(checkpoint("llama-tiny"), tmp_path, change)
    untied = edited(tied, tmp_path, lambda config: config.update(tie_word_embeddings=False))
    wanted = reference.greedy(untied, chats.standard("llama-tiny")[1], chats.ANSWER_TOKENS)
    assert_same_answers(first_answer(tied), [wanted])


def test_settings_saved_again_by_transformers_5_win_over_the_old_file(mllama, tmp_path):
    folder = shutil.copytree(mllama, tmp_path / "saved")
    stored = json.loads((folder / "preprocessor_config.json").read_text()) | {"max_image_tiles": 2}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": stored}))
    assert ResolvedConfig.read(EngineConfig(model=folder)).spec.media.largest.num_blocks == 2
