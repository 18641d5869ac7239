"""A checkpoint's declaration of its pooling is read in every spelling, or is refused by name."""

import json
import shutil
from fnmatch import fnmatch

import pytest

from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError, ModelError
from hpu_mm.loading import checkpoint as checkpoint_module
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.fingerprint import settings_files
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support.checkpoints.pooling import NO, YES, add_dense, edit_json, write_modules
from tests.support.pooling import reference as reference
from tests.support.pooling.reference import EMBEDDERS, RERANKERS

SETTINGS, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
POOLING, SCORE, DENSE = "1_Pooling/config.json", "1_LogitScore/config.json", "2_Dense/config.json"


def read(folder, **settings):
    return ResolvedConfig.read(EngineConfig.from_arguments(model=str(folder), **settings)).pooling


@pytest.fixture
def copy(checkpoint, tmp_path):
    return lambda name, folder="model": shutil.copytree(checkpoint(name), tmp_path / folder)


def test_only_a_declaration_or_a_setting_makes_a_model_pool(checkpoint, caplog):
    assert [read(checkpoint(name)).task for name in EMBEDDERS + RERANKERS] == ["embed"] * 2 + ["score"] * 2
    assert read(checkpoint(RERANKERS[0]), runner="generate") is None
    chat_model = checkpoint("qwen3-tiny")
    assert read(chat_model) is None
    assert "modules.json" not in caplog.text
    pooling = read(chat_model, runner="pooling")
    assert (pooling.task, pooling.width, pooling.use_activation) == ("embed", 96, True)
    assert "If it is a reranker" in caplog.text
    for spelling in ({"task": "embed"}, {"convert": "embed"}, {"pooler_config": {"pooling_type": "LAST"}}):
        assert read(chat_model, **spelling) == pooling


@pytest.mark.parametrize("name", [EMBEDDERS[0], RERANKERS[0]])
def test_a_checkpoint_that_the_library_saved_again_reads_the_same(name, checkpoint, tmp_path):
    """The library writes its newest spellings, and moves `max_seq_length` into the tokenizer's config."""
    model = reference.fresh(checkpoint(name)).model
    model.max_seq_length = 300
    model.save(str(tmp_path), create_model_card=False)
    saved, published = vars(read(tmp_path)), vars(read(checkpoint(name)))
    assert saved | {"format": None} == published | {"format": None}
    assert vars(saved["format"]) == vars(published["format"]) | {"max_seq_length": 300}


@pytest.mark.parametrize(
    ("settings", "config", "is_sigmoid"),
    [
        ({}, {}, False),
        ({"activation_fn": "torch.nn.modules.activation.Sigmoid"}, {}, True),
        ({"activation_fn": ...}, {}, True),
        ({"activation_fn": None}, {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}, False),
        ({"activation_fn": ...}, {"sbert_ce_default_activation_function": "torch.nn.Identity"}, False),
    ],
)
def test_a_scores_activation_is_the_librarys(settings, config, is_sigmoid, copy):
    folder = copy(RERANKERS[0])
    edit_json(folder / SETTINGS, **settings)
    edit_json(folder / "config.json", **config)
    theirs = type(reference.fresh(folder).model.activation_fn).__name__
    assert read(folder).use_activation == is_sigmoid == (theirs == "Sigmoid")


@pytest.mark.parametrize(
    ("name", "file", "changes", "message"),
    [
        (EMBEDDERS[0], POOLING, {"pooling_mode_lasttoken": False}, "declares mean pooling"),
        (EMBEDDERS[0], POOLING, {"pooling_mode_cls_token": True}, "cls and lasttoken pooling"),
        (EMBEDDERS[0], POOLING, {"pooling_mode": ["weightedmean"]}, "weightedmean pooling"),
        (EMBEDDERS[0], DENSE, {"activation_function": "mine.Swish"}, "activation mine.Swish"),
        (EMBEDDERS[0], DENSE, {"use_residual": True}, "use_residual"),
        (EMBEDDERS[0], DENSE, {"module_input_name": "token_embeddings"}, "module_input_name"),
        (EMBEDDERS[0], DENSE, {"in_features": 64}, "gets 96 values"),
        (EMBEDDERS[0], DENSE, {"out_features": "8"}, "out_features in 2_Dense"),
        (EMBEDDERS[0], SETTINGS, {"default_prompt_name": "passage"}, "default_prompt_name 'passage'"),
        (EMBEDDERS[0], SETTINGS, {"prompts": ["a"]}, "prompts in"),
        (EMBEDDERS[0], SETTINGS, {"truncate_dim": 0}, "truncate_dim"),
        (EMBEDDERS[0], TRANSFORMER, {"do_lower_case": True}, "do_lower_case"),
        (EMBEDDERS[0], TRANSFORMER, {"query_expansion": {"length": 32}}, "query_expansion"),
        (EMBEDDERS[0], TRANSFORMER, {"transformer_task": "fill-mask"}, "fill-mask"),
        (EMBEDDERS[0], TRANSFORMER, {"processing_kwargs": {"text": {"split": True}}}, "split"),
        (EMBEDDERS[0], TRANSFORMER, {"modality_config": {"text": {"method": "encode"}}}, "from encode"),
        (EMBEDDERS[0], "config.json", {"is_causal": False}, "bidirectional"),
        (EMBEDDERS[0], "config.json", {"auto_map": {"AutoModel": "mine.Model"}}, "mine.Model"),
        (EMBEDDERS[1], TRANSFORMER, {"processing_kwargs": {"image": {"do_pad": True}}}, "do_pad"),
        (EMBEDDERS[1], TRANSFORMER, {"processing_kwargs": {"image": {"max_pixels": "a"}}}, "max_pixels"),
        (EMBEDDERS[1], TRANSFORMER, {"processor_kwargs": {"max_pixels": 9000}}, "max_pixels"),
        (RERANKERS[0], SCORE, {"true_token_id": 9693}, "outside the model's 512 tokens"),
        (RERANKERS[0], SCORE, {"true_token_id": ...}, "true_token_id"),
        (RERANKERS[0], SETTINGS, {"activation_fn": "torch.nn.Tanh"}, "activation torch.nn.Tanh"),
        (
            RERANKERS[0],
            "config.json",
            {"architectures": ["Qwen3ForSequenceClassification"]},
            "classification",
        ),
    ],
)
def test_an_unsupported_declaration_is_refused_by_name(name, file, changes, message, copy):
    folder = copy(name)
    if file == DENSE:
        add_dense(folder, (8, "Tanh", True))
    edit_json(folder / file, **changes)
    with pytest.raises(ModelError, match=message):
        read(folder)


def test_unknown_misplaced_and_missing_modules_are_refused(copy):
    folder = copy(EMBEDDERS[0])
    for kinds, message in [
        (("Pooling", "LayerNorm"), "the module LayerNorm"),
        (("Pooling", "Normalize", "Dense"), "Pooling, Normalize, Dense"),
        (("Pooling", "Dense"), "lacks 2_Dense/config.json"),
    ]:
        write_modules(folder, *kinds, is_old=True)
        with pytest.raises(ModelError, match=message):
            read(folder)
    for listed, message in [
        ([{"type": "custom_st.Transformer", "path": ""}], "the module custom_st.Transformer"),
        ([{"type": "sentence_transformers.models.Pooling", "path": "../other"}], "outside the checkpoint"),
        ({"type": "Pooling"}, "must list"),
    ]:
        (folder / "modules.json").write_text(json.dumps(listed))
        with pytest.raises(ModelError, match=message):
            read(folder)


def test_a_missing_template_is_refused(copy):
    folder = copy(RERANKERS[1])
    shutil.rmtree(folder / "additional_chat_templates")
    with pytest.raises(ModelError, match=r"lacks additional_chat_templates/reranker\.jinja"):
        read(folder)


def test_a_reranker_without_modules_json_is_never_taken_for_an_embedder(checkpoint, copy):
    folder = copy(RERANKERS[0], "Qwen3-Reranker")
    (folder / "modules.json").unlink()
    for settings in ({"runner": "pooling"}, {"task": "score"}):
        with pytest.raises(ConfigError, match="classifier_from_token"):
            read(folder, **settings)
    with pytest.raises(ConfigError, match="'yes', which is not a token"):
        read(folder, hf_overrides={"classifier_from_token": [NO, "yes"]})
    given, declared = (
        read(folder, hf_overrides={"classifier_from_token": [NO, YES]}),
        read(checkpoint(RERANKERS[0])),
    )
    assert (given.true_token_id, given.false_token_id) == (declared.true_token_id, declared.false_token_id)
    assert given.use_activation  # vLLM, whose setting this is, applies the sigmoid.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"convert": "classify"}, "'classify' is not supported"),
        ({"task": "reward"}, "'reward' is not supported"),
        ({"pooler_config": {"pooling_type": "MEAN"}}, "pooling_type 'MEAN'"),
        ({"override_pooler_config": {"normalize": False}}, "use_activation"),
    ],
)
def test_vllms_other_kinds_of_pooling_are_refused(settings, message, checkpoint):
    with pytest.raises(ConfigError, match=message):
        read(checkpoint(EMBEDDERS[0]), **settings)


def test_the_hub_supplies_the_sub_folders_that_are_declared(copy, tmp_path, monkeypatch):
    hub = {name: copy(name, f"hub/{name}") for name in (EMBEDDERS[0], RERANKERS[1])}
    add_dense(hub[EMBEDDERS[0]], (8, "Tanh", True))
    edit_json(hub[EMBEDDERS[0]] / "onnx/config.json", unused=True)

    def download(name, allow_patterns, ignore_patterns, **_):
        source, cache = hub[name.removeprefix("owner/")], tmp_path / name
        for file in (str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()):
            is_ignored = any(fnmatch(file, pattern) for pattern in ignore_patterns or ())
            if any(fnmatch(file, pattern) for pattern in allow_patterns) and not is_ignored:
                (cache / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / file, cache / file)
        return cache

    monkeypatch.setattr(checkpoint_module, "snapshot_download", download)
    monkeypatch.setattr(checkpoint_module, "hf_hub_download", lambda *_, **__: None)
    assert read(f"owner/{RERANKERS[1]}") == read(hub[RERANKERS[1]])
    (dense,) = read(f"owner/{EMBEDDERS[0]}").dense
    fetched = {path.name for path in dense.weights.parents[1].iterdir()}
    assert {"1_Pooling", "2_Dense"} <= fetched
    assert not {"onnx", "model.safetensors"} & fetched


def test_each_declaring_file_is_a_part_of_the_models_identity(copy):
    folder = copy(RERANKERS[1])
    seen = [list(settings_files(Checkpoint(str(folder))))]
    for file in ("modules.json", SETTINGS, TRANSFORMER, SCORE, "additional_chat_templates/reranker.jinja"):
        with (folder / file).open("a") as opened:
            opened.write("\n")
        seen.append(list(settings_files(Checkpoint(str(folder)))))
        assert seen[-1] != seen[-2]
