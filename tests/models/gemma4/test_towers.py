"""These tests build Gemma 4's towers at their true sizes, and check which towers an engine loads."""

import json
import math
import re

import pytest

from hpu_mm import ModelError, SamplingParams
from hpu_mm.backends.meta import MetaBackend
from hpu_mm.bucketing.buckets import Phase
from hpu_mm.config import EngineConfig
from hpu_mm.layers.linear import built_linears
from hpu_mm.layers.weights import Weights
from hpu_mm.worker.model_loader import load_model
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.models.test_media_sizes import with_files
from tests.models.test_true_sizes import CONFIGS, Headers
from tests.support import chats, reference, scenarios
from tests.support.checkpoints.gemma4 import gemma4
from tests.support.checkpoints.parts import tensor_shapes
from tests.support.marks import cases
from tests.support.padded import exact_llm, padded_llm
from tests.support.parity import assert_same_answers

pytest.importorskip("transformers.models.gemma4")

SHORT = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=1)
KINDS = {"gemma-4-e2b": "e", "gemma-4-31b": "dense", "gemma-4-12b": "unified"}
SIZES = [*KINDS, "gemma-4-26b-a4b"]
NO_PICTURES = {"image": 0, "video": 0}


def stored(name, file):
    return json.loads((CONFIGS / name / f"{file}.json").read_text())


def meta_load(name, **options):
    """Loads a true config from transformers' tensor names, and returns the source and the loaded model."""
    shapes = tensor_shapes(CONFIGS / name, {"": ""})
    source = Headers({key: tuple(shape) for key, shape in shapes.items() if key != "lm_head.weight"})
    resolved = ResolvedConfig.read(EngineConfig(model=CONFIGS / name, **options))
    return source, load_model(resolved, MetaBackend("bfloat16", 0, 1, graphs=False), source)


@pytest.mark.parametrize(
    "name", cases(KINDS, usual=lambda name: name == "gemma-4-e2b", quick=lambda _: False)
)
def test_one_layer_of_each_tower_at_true_width(tmp_path, name):
    config = stored(name, "config")
    one_layer = {} if KINDS[name] == "unified" else {"num_hidden_layers": 1}
    towers = {part: config[part] and config[part] | one_layer for part in ("vision_config", "audio_config")}
    gemma4(tmp_path, 0, KINDS[name], stored(name, "processor_config"), **towers)
    chat = [
        chats.user(chats.picture(0, (640, 480)), *[chats.clip(0, 6.3)] * bool(towers["audio_config"]), "so?")
    ]
    wanted = reference.fresh(tmp_path).greedy(chat, 6)
    with exact_llm(tmp_path, max_model_len=512) as llm:
        assert_same_answers(llm.chat(chat, SHORT), [wanted])


@pytest.mark.parametrize(
    "name", cases(SIZES, usual=lambda name: name == "gemma-4-e2b", quick=lambda _: False)
)
def test_every_tensor_of_a_true_size_is_read(name):
    source, _ = meta_load(name)
    assert source.elements_read == {key: math.prod(shape) for key, shape in source.shapes.items()}


@pytest.mark.lengthy
def test_fp8_leaves_the_towers_alone(monkeypatch):
    views = []
    monkeypatch.setattr(
        "hpu_mm.worker.model_loader.Weights", lambda *x, **y: views.append(Weights(*x, **y)) or views[0]
    )
    meta_load("gemma-4-e2b", quantization="fp8")
    narrow = [x.parts[0].name for x in built_linears(views[0]) if x.weight.nbytes < 2 * math.prod(x.shape)]
    assert len(narrow) > 100
    assert not [name for name in narrow if re.search("vision|audio", name)]


def test_each_tower_has_buckets_of_its_own():
    resolved = ResolvedConfig.read(EngineConfig(model=CONFIGS / "gemma-4-e2b"))
    shapes = resolved.buckets(resolved.min_blocks).shapes
    assert shapes[Phase.ENCODER] == [(1,), (2,), (4,), (8,), (16,)]
    assert shapes[Phase.AUDIO_ENCODER] == [(1,), (2,), (4,), (8,), (11,)]


@pytest.mark.slow
@pytest.mark.parametrize("name", SIZES)
def test_every_size_fits_one_gaudi_2(run, name):
    plan = json.loads(run("plan", CONFIGS / name, "--json")[1])
    assert (plan["fits"], "audio_encoder" in plan["buckets"]) == (
        True,
        name in ("gemma-4-e2b", "gemma-4-12b"),
    )


@pytest.mark.parametrize(
    ("name", "tower"),
    cases(["gemma4-tiny", "gemma4-unified-tiny"], ["vision", "audio"], quick=lambda *_: False),
)
def test_a_tower_whose_media_is_forbidden_stays_on_disk(checkpoint, monkeypatch, name, tower):
    read, real = [], Weights.read
    monkeypatch.setattr(Weights, "read", lambda view, *x: read.append(view.prefix) or real(view, *x))
    limits, part = (NO_PICTURES, chats.clip(0, 3)) if tower == "vision" else ({"audio": 0}, chats.picture(0))
    chat = [chats.user(part, "so?")]
    with padded_llm(
        checkpoint(name), max_model_len=128, max_num_batched_tokens=16, limit_mm_per_prompt=limits
    ) as llm:
        assert_same_answers(llm.chat(chat, SHORT), [reference.greedy(checkpoint(name), chat, 6)])
    assert {kind for kind in ("vision", "audio") if any(kind in x for x in read)} == {"vision", "audio"} - {
        tower
    }


@pytest.mark.slow
def test_four_ranks_split_the_vision_tower_and_each_hold_the_audio_tower(checkpoint):
    folder, chat = checkpoint("gemma4-tiny"), chats.audio_chats()[2]
    with exact_llm(folder, tensor_parallel_size=4, max_model_len=256) as llm:
        assert_same_answers(llm.chat(chat, SHORT), [reference.greedy(folder, chat, 6)])


@pytest.mark.lengthy
def test_the_profile_run_sees_both_towers(checkpoint):
    options = {"max_model_len": 300, "max_num_seqs": 2, "max_num_batched_tokens": 80}
    peaks = scenarios.report("profile", checkpoint("gemma4-tiny"), options)["step_bytes"]
    assert min(peaks["encoder"], peaks["audio_encoder"]) > 0


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config": {"model_type": "gemma4_assistant"}}, "gemma4_assistant, a draft model"),
        ({"config": {"model_type": "gemma4_unified_assistant"}}, "gemma4_unified_assistant, a draft model"),
        ({"config": {"audio_config": {"attention_context_right": 2}}}, "attention_context_right"),
        ({"config": {"vision_config": {"position_embedding_size": 64}}}, "position_embedding_size"),
        ({"processor_config": {"image_processor": {"max_soft_tokens": 99}}}, "max_soft_tokens"),
        ({"processor_config": {"video_processor": {"do_resize": False}}}, "do_resize"),
        ({"processor_config": {"feature_extractor": {"sampling_rate": 8000}}}, "sampling_rate"),
    ],
)
def test_what_cannot_run_is_refused_by_name(checkpoint, tmp_path, files, message):
    folder = with_files(checkpoint("gemma4-tiny"), tmp_path / "model", files)
    with pytest.raises(ModelError, match=message):
        ResolvedConfig.read(EngineConfig(model=folder))
