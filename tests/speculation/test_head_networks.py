"""These tests compare the logits of each draft head with a plain reference's, and check the refusals.

A wrong head would still give right answers, so no test of the engine's answers could notice one. Here the
head gets the target's states from transformers, so that only the head's own network is under test.
"""

import functools
import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GenerationConfig

from hpu_mm.backends.attention import AttentionInputs, BlockTable, KVCache, Slots
from hpu_mm.backends.cpu import CpuBackend
from hpu_mm.backends.meta import MetaBackend
from hpu_mm.config import EngineConfig
from hpu_mm.config.speculative import SpeculativeConfig
from hpu_mm.errors import ConfigError, ModelError
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.tensor_sources import TensorSource
from hpu_mm.models.drafters import open_head
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support import chats
from tests.support.checkpoints.heads import HEADS, LAYER, LAYER_IDS, Drafted, build_head
from tests.support.checkpoints.parts import tensor_shapes, write_json
from tests.support.marks import cases
from tests.support.speculation.head_references import open_reference
from tests.support.weights import fp8, int4

CONFIGS = Path(chats.__file__).with_name("configs")
ANSWER = [300, 71, 412, 98, 333]
DRAFTS = 4
SLOTS = 512  # One block of this size holds a whole sequence.
TOLERANCE = 5e-4
QUICK = ("eagle3-angelslim", "eagle3-redhat-qwen3", "mtp-moe", "assistant-e-text")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return functools.cache(lambda name: build_head(name, tmp_path_factory.mktemp("head")))


@pytest.fixture(scope="module")
def traced(built):
    return functools.cache(lambda name: trace_of(built(name)))


def trace_of(drafted):
    """Runs the reference on a chat that is longer than every window, with a picture if the target sees."""
    sees = "vision_config" in (drafted.target / "config.json").read_text()
    picture = [chats.picture(0, (130, 70))] * sees
    chat = [chats.user("what is", *picture, chats.words(random.Random(0), 6))]
    return open_reference(drafted).read(chat, ANSWER)


def open_pair(drafted, ranks=1):
    """Returns the target's resolved config, the head's family and the head's spec."""
    resolved = ResolvedConfig.read(EngineConfig(model=str(drafted.target), max_model_len=SLOTS))
    family = open_head(SpeculativeConfig.of(drafted.speculation), resolved.checkpoint, None)
    return resolved, family, family.describe(resolved.spec.sharded(ranks), ranks)


def load(drafted):
    """Returns the head's spec, the head and the target's decoder, and checks that every tensor was read."""
    resolved, family, spec = open_pair(drafted)
    own, shared = family.tensor_files(torch.float32), resolved.tensor_files()
    backend = CpuBackend("float32")
    decoder, _ = resolved.family.load(Weights(shared, backend), resolved.spec, resolved.limits)
    head = family.load(Weights(own or shared, backend), decoder, spec, resolved.limits)
    (own or shared).require_all_read(family.unused_tensors)
    return spec, head, decoder


def cache_with(keys, values):
    return KVCache(
        *(Slots(torch.cat([x, x.new_zeros(SLOTS - len(x), *x.shape[1:])])) for x in (keys, values))
    )


def logits_of(drafted, trace, token_ids):
    """Returns our head's logits for each draft after the whole answer, when it is fed these drafts."""
    spec, head, _ = load(drafted)
    last = len(trace.token_ids) - 1
    states = head.states([trace.hidden[tap][:last] for tap in spec.taps])
    embeddings = trace.hidden[0][1:] if spec.embeds_media else head.embed(torch.tensor(trace.token_ids[1:]))
    if spec.has_cache:
        rope = head.rotary_tables[0](trace.positions[:, : last - 1])
        caches = [cache_with(*head.keys_and_values(states[:-1], embeddings[:-1], rope))]
    else:
        kinds = ["sliding_attention" if x.window else "full_attention" for x in spec.attention]
        firsts = [last + 1 - x.window if x.window else 0 for x in spec.attention]
        stored = [trace.shared[kind][:, :, first:last] for kind, first in zip(kinds, firsts, strict=True)]
        caches = [cache_with(*x.transpose(1, 2)) for x in stored]

    state, embedding, logits = states[-1:], embeddings[-1:], []
    for depth, token in enumerate(token_ids):
        batches = []
        for index, attention in enumerate(head.attention):
            if spec.has_cache:
                position, length = trace.positions[:, last - 1 : last] + depth, last + depth
            else:
                position, length = trace.positions[:, last:], last - firsts[index]
            table = BlockTable(*torch.tensor([[0], [length], [0], [1]]))
            inputs = AttentionInputs(True, 1, SLOTS, table, torch.tensor([length - 1]))
            rope = head.rotary_tables[attention.spec.rope_table](position)
            batches.append(ForwardBatch(rope, attention.prepare(inputs)))
        hidden, state = head.forward(state, embedding, batches, caches)
        logits.append(head.logits(hidden)[0])
        embedding = head.embed(torch.tensor([token]))
    return torch.stack(logits)


def error_of(drafted, trace):
    """Returns the largest difference from the reference's logits, or infinity if others are scored."""
    token_ids, expected = trace.drafts(len(ANSWER), DRAFTS)
    logits = logits_of(drafted, trace, token_ids)
    return float(torch.where(logits == expected, 0, logits - expected).abs().max())


def changed(drafted, folder, config=None, tensors=None):
    """Returns a copy of the pair in which two functions have edited the head's config and tensors."""
    source = Path(drafted.speculation.get("model", drafted.target))
    shutil.copytree(source, folder, dirs_exist_ok=True)
    if config:
        content = json.loads((source / "config.json").read_text())
        config(content)
        (folder / "config.json").write_text(json.dumps(content))
    if tensors:
        state_dict = folder / "pytorch_model.bin"
        content = torch.load(state_dict) if state_dict.exists() else fp8.tensors_of(source)
        tensors(content)
        for file in [*folder.glob("*safetensors*"), *folder.glob("*.bin")]:
            file.unlink()
        save_file({name: x.contiguous() for name, x in content.items()}, folder / "model.safetensors")
    if "model" in drafted.speculation:
        return Drafted(drafted.target, drafted.speculation | {"model": str(folder)})
    return Drafted(folder, drafted.speculation)


def sets(section=None, **keys):
    return {"config": lambda config: (config[section] if section else config).update(keys)}


def maps(name, function):
    return {"tensors": lambda tensors: tensors.update({name: function(tensors[name])})}


def drops(prefix):
    return {
        "tensors": lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]
    }


def swapped(matrix):
    """Returns the matrix that a head would need if it joined its two inputs in the other order."""
    return matrix.roll(matrix.shape[1] // 2, 1)


@pytest.mark.parametrize("name", cases(HEADS, quick=lambda name: name in QUICK))
def test_a_head_gives_the_logits_of_its_reference(built, traced, name):
    assert error_of(built(name), traced(name)) < TOLERANCE


FAULTS = {
    "embedding and state swapped": ("eagle3-angelslim", maps("midlayer.self_attn.v_proj.weight", swapped)),
    "layers in another order": ("eagle3-angelslim", maps("fc.weight", lambda x: x.roll(96, 1))),
    "last layer off by one": ("eagle3-angelslim", sets(**{LAYER_IDS: [2, 4, 6]})),
    "d2t not applied": ("eagle3-angelslim", maps("d2t", torch.zeros_like)),
    "norm before the residual": ("eagle3-angelslim", sets(norm_before_residual=True)),
    "the target's rope_theta": ("eagle3-angelslim", sets(rope_theta=10000)),
    "state before the final norm": ("eagle3-redhat-qwen3", sets(norm_output=False)),
    "the target's embedding": ("eagle3-redhat-qwen3", drops("embed_tokens")),
    "no M-RoPE": ("eagle3-angelslim-vl", sets(rope_scaling=None)),
    "layers counted by inputs": ("eagle3-angelslim-vl", sets(**{LAYER_IDS: [0, 1, 2]})),
    "no window": ("eagle3-redhat-window", sets("transformer_layer_config", layer_types=None)),
    "MTP's inputs swapped": ("mtp-moe", maps("mtp.fc.weight", swapped)),
    "MTP's state without the final norm's weight": (
        "mtp-moe",
        maps("model.language_model.norm.weight", torch.zeros_like),
    ),
    "assistant's inputs swapped": ("assistant-e-text", maps("pre_projection.weight", swapped)),
    "assistant's next state lost": ("assistant-e-text", maps("post_projection.weight", torch.zeros_like)),
    "clusters not ordered": ("assistant-e-text", maps("masked_embedding.token_ordering", torch.msort)),
}


@pytest.mark.lengthy
@pytest.mark.parametrize("fault", FAULTS)
def test_the_comparison_notices_a_seeded_fault(built, traced, tmp_path, fault):
    name, edit = FAULTS[fault]
    assert error_of(changed(built(name), tmp_path, **edit), traced(name)) > 100 * TOLERANCE


def test_the_assistants_reference_drafts_as_transformers_candidate_generator_does(traced):
    reference = traced("assistant-e-text").head  # This skips the test if transformers is too old.
    from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

    model = reference.target.model
    # The generator's window takes in whatever keys its cache has kept, so the chat must be shorter than that.
    trace = reference.read([chats.user("a")], ANSWER[:1])
    assert len(trace.token_ids) < model.config.sliding_window
    reference.model.generation_config.num_assistant_tokens = DRAFTS
    generator = SinglePositionMultiTokenCandidateGenerator(
        reference.model, model.get_input_embeddings(), GenerationConfig(max_length=SLOTS)
    )
    token_ids = torch.tensor([trace.token_ids])
    outputs = model(token_ids[:, :-1], **generator.model_kwargs_overrides)
    candidates, logits = generator.get_candidates(token_ids, {}, outputs, False, 0)
    drafts = trace.drafts(1, DRAFTS)
    assert candidates[0, -DRAFTS:].tolist() == drafts.token_ids
    scored = drafts.logits.isfinite()
    torch.testing.assert_close(logits[0][scored], drafts.logits[scored], rtol=0, atol=TOLERANCE)


QUANTIZERS = {
    "fp8-block": functools.partial(fp8.write, "fp8-block"),
    "fp8-dynamic": functools.partial(fp8.write, "dynamic"),
    "gptq": functools.partial(int4.write, scheme=int4.Scheme("gptq", symmetric=True)),
    # Most 4-bit checkpoints leave the head in 16 bits.
    "awq": functools.partial(int4.write, scheme=int4.Scheme("awq"), unpacked=f"{int4.TOWERS_AND_HEADS}|mtp"),
}


@pytest.mark.parametrize(
    ("name", "form"),
    cases(
        ("mtp-moe", "mtp-dense"),
        QUANTIZERS,
        usual=lambda name, form: name == "mtp-moe" and form in ("fp8-block", "gptq"),
        quick=lambda *_: False,
    ),
)
def test_the_mtp_head_of_a_quantized_checkpoint_has_the_values_that_it_stands_for(
    built, tmp_path, name, form
):
    target, speculation = built(name)
    narrow, plain = QUANTIZERS[form](target, tmp_path)
    assert error_of(Drafted(narrow, speculation), trace_of(Drafted(plain, speculation))) < TOLERANCE


def test_an_mtp_head_is_found_in_a_second_file_that_only_the_index_names(built, traced, tmp_path):
    drafted = changed(built("mtp-moe"), tmp_path, **drops("mtp."))
    head = {name: x for name, x in fp8.tensors_of(built("mtp-moe").target).items() if name.startswith("mtp.")}
    save_file(head, tmp_path / "model_mtp.safetensors")
    files = dict.fromkeys(load_file(tmp_path / "model.safetensors"), "model.safetensors")
    files |= dict.fromkeys(head, "model_mtp.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert error_of(drafted, traced("mtp-moe")) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "is_shared"),
    [("eagle3-redhat", True), ("eagle3-angelslim", True), ("eagle3-redhat-qwen3", False)],
)
def test_an_eagle3_head_holds_an_embedding_only_if_it_differs_from_the_targets(built, name, is_shared):
    _, head, decoder = load(built(name))
    assert (head.embed_tokens is decoder.embed_tokens) == is_shared


@pytest.mark.parametrize("name", QUICK)
def test_a_head_has_fp8_caches_if_its_target_has(built, name):
    resolved, family, spec = open_pair(built(name))
    fp8_spec = family.describe(resolved.spec.with_fp8_caches(), 1)
    assert fp8_spec.attention == tuple(replace(x, fp8_cache=True) for x in spec.attention) != spec.attention


def elements_at_true_size(target, **speculation):
    """Builds a head for a published config on meta tensors, and returns the size of each tensor it read."""
    resolved, family, spec = open_pair(Drafted(CONFIGS / target, speculation))
    backend, source = MetaBackend("bfloat16", 0, 1, graphs=False), TensorSource()
    decoder, _ = resolved.family.load(Weights(TensorSource(), backend), resolved.spec, resolved.limits)
    family.load(Weights(source, backend), decoder, spec, resolved.limits)
    return spec, source.elements_read


# Each count is that of the published checkpoint, less that of transformers' model, which has no head.
MTP_PARAMETERS = {
    "qwen3.5-27b": 27_781_427_952 - 27_356_728_560,
    "qwen3.5-35b-a3b": 35_951_822_704 - 35_107_181_936,
}


@pytest.mark.lengthy
@pytest.mark.parametrize("target", MTP_PARAMETERS)
def test_the_mtp_head_has_the_published_number_of_parameters(target):
    pytest.importorskip("transformers.models.qwen3_5")
    assert sum(elements_at_true_size(target, method="mtp")[1].values()) == MTP_PARAMETERS[target]


@pytest.mark.lengthy
def test_the_assistant_of_e2b_reads_all_its_tensors_and_the_last_caches_of_its_target(tmp_path):
    pytest.importorskip("transformers.models.gemma4_assistant")
    text = json.loads((CONFIGS / "gemma-4-e2b/config.json").read_text())["text_config"]
    text |= {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 4}
    text |= {"num_hidden_layers": 4, "num_kv_shared_layers": 4, "layer_types": text["layer_types"][-4:]}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": 1536, "use_ordered_embeddings": True}
    write_json(tmp_path / "config.json", config | {"text_config": text})
    spec, elements = elements_at_true_size("gemma-4-e2b", method="mtp", model=str(tmp_path))
    assert [layer.kv_layer for layer in spec.attention] == [13, 13, 13, 14]
    shapes = tensor_shapes(tmp_path, {"": ""}, AutoModelForCausalLM)
    del shapes["lm_head.weight"]
    assert elements == {name: shape.numel() for name, shape in shapes.items()}


NESTED = "transformer_layer_config"
REFUSALS = [
    ("eagle3-angelslim", sets(hidden_size=128), "expects a hidden size of 128, and the model's is 96"),
    ("eagle3-angelslim", sets(vocab_size=600), "expects a vocabulary of 600, and the model's is 512"),
    ("eagle3-angelslim", sets(**{LAYER_IDS: [2, 4, 9]}), r"layers \[2, 4, 9\], and the model has 8"),
    ("eagle3-angelslim", sets(**{LAYER_IDS: [-1, 4, 5]}), r"layers \[-1, 4, 5\]"),
    ("eagle3-angelslim", sets(**{LAYER_IDS: [2, 4]}), r"fc.weight is \[96, 288\], but config.json implies"),
    ("eagle3-angelslim", sets(**{LAYER_IDS: "2,4,5"}), f"{LAYER_IDS} in the config.json of .* must be"),
    ("eagle3-angelslim", sets(target_model_type="qwen3_vl"), "trained for qwen3_vl, and not for qwen3"),
    ("eagle3-angelslim", sets(num_hidden_layers=2), "has 2 layers, which is not supported"),
    ("eagle3-angelslim", sets(parallel_drafting=True), "drafts in parallel"),
    ("eagle3-angelslim", sets(eagle_config={"use_aux_hidden_state": False}), "only the target's last layer"),
    ("eagle3-angelslim", sets(intermediate_size=None), "has no intermediate_size"),
    ("eagle3-angelslim", sets(num_key_value_heads=3), "3 KV heads"),
    ("eagle3-angelslim", sets(rope_scaling={"mrope_section": [4, 4, 4]}), "add up to 16"),
    ("eagle3-angelslim", sets(rope_scaling={"rope_type": "dynamic", "factor": 2.0}), "rope type dynamic"),
    ("eagle3-angelslim", sets(rope_theta="high"), "rope_theta in the config.json of .* must be"),
    ("eagle3-angelslim", sets(eagle_config=[1]), "eagle_config in the config.json of .* must be"),
    ("eagle3-angelslim", sets(draft_vocab_size=None, architectures=["LlamaForCausalLM"]), "no EAGLE-3 head"),
    ("eagle3-angelslim", drops("d2t"), "has no tensor d2t"),
    ("eagle3-angelslim", maps("d2t", lambda x: x + torch.arange(len(x))), "d2t does not map its 200 tokens"),
    ("eagle3-angelslim", maps("d2t", lambda x: -torch.arange(len(x))), "d2t does not map its 200 tokens"),
    ("eagle3-redhat-qwen3", sets(fc_norm=False), "does not set fc_norm; set that key to true"),
    ("eagle3-redhat-qwen3", sets(fc_norm="yes"), "fc_norm in the config.json of .* must be"),
    ("eagle3-redhat-qwen3", sets(speculators_model_type="dflash"), "type dflash, and is no EAGLE-3 head"),
    ("eagle3-redhat-qwen3", sets(**{NESTED: LAYER | {"hidden_size": 64}}), "expects a hidden size of 64"),
    ("mtp-moe", drops("mtp."), "has no MTP head: its files have no tensors under mtp"),
    ("mtp-moe", sets("text_config", mtp_num_hidden_layers=0), "has no MTP head: its config sets"),
    ("mtp-moe", sets("text_config", mtp_num_hidden_layers=2), "has several layers"),
    ("assistant-e-text", sets(backbone_hidden_size=128), "expects a hidden size of 128"),
    ("assistant-e-text", sets("text_config", vocab_size=1024), "expects a vocabulary of 1024"),
    ("assistant-e-text", sets("text_config", global_head_dim=64), "full_attention head size of 64"),
    ("assistant-e-text", sets("text_config", num_key_value_heads=2), "sliding_attention KV heads of 2"),
    ("assistant-e-text", sets(num_centroids=30), "5 of 30 equal clusters of 512 tokens"),
    ("assistant-e-text", maps("masked_embedding.token_ordering", torch.zeros_like), "each token once"),
]


@pytest.mark.lengthy
@pytest.mark.parametrize(("name", "edit", "reason"), REFUSALS, ids=[reason for *_, reason in REFUSALS])
def test_a_head_that_does_not_fit_is_refused_with_the_reason(built, tmp_path, name, edit, reason):
    with pytest.raises((ConfigError, ModelError), match=reason):
        load(changed(built(name), tmp_path, **edit))


@pytest.mark.parametrize(
    ("target", "method", "drafter", "reason"),
    [
        ("eagle3-angelslim", "mtp", None, "drafts for Qwen3.5 and Gemma 4, .* use the method eagle3, draft_"),
        ("mtp-moe", "eagle3", "head", "drafts for Llama, Qwen3 and Qwen3-VL, .* use the method mtp, draft_"),
        ("mtp-moe", "mtp", "head", "leave model out of speculative_config"),
        ("assistant-e-text", "mtp", None, "Gemma 4 drafts with its assistant"),
        ("assistant-e-text", "mtp", "head", "Gemma 4 drafts with its assistant"),
        ("eagle3-angelslim", "eagle3", "target", "has the type qwen3, and is no EAGLE-3 head"),
    ],
)
def test_a_method_that_does_not_suit_the_models_is_refused(built, target, method, drafter, reason):
    model = drafter and str(built("eagle3-angelslim").target.with_name(drafter))
    with pytest.raises(ConfigError, match=reason):
        open_pair(Drafted(built(target).target, {"method": method, "model": model}))


def test_qwen3_5_may_be_named_as_its_own_drafter(built):
    target, speculation = built("mtp-moe")
    assert (
        open_pair(Drafted(target, speculation | {"model": f"{target}/"}))[2] == open_pair(built("mtp-moe"))[2]
    )


@pytest.mark.parametrize(("name", "ranks"), [("eagle3-angelslim", 6), ("assistant-e-text", 4)])
def test_ranks_that_split_the_target_but_not_its_head_are_refused(built, name, ranks):
    with pytest.raises(ConfigError, match=f"tensor_parallel_size {ranks} does not divide .* of the drafter"):
        open_pair(built(name), ranks)


@pytest.mark.parametrize("name", ["eagle3-authors", "eagle3-redhat-qwen3", "assistant-e-text"])
def test_a_head_that_is_given_as_the_model_is_refused(built, name):
    speculation = built(name).speculation
    with pytest.raises(ModelError, match=f"cannot answer by itself.* the method {speculation['method']}"):
        ResolvedConfig.read(EngineConfig(model=speculation["model"]))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ({"fc.weight": Path("any")}, "holds more than tensors"),
        ([1], "does not map names"),
        (None, "is damaged"),
    ],
)
def test_a_state_dict_that_holds_anything_but_tensors_is_refused(built, tmp_path, content, reason):
    drafted = changed(built("eagle3-angelslim"), tmp_path)
    file = tmp_path / "pytorch_model.bin"
    if content:
        torch.save(content, file)
    else:
        file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(ModelError, match=reason):
        load(drafted)
