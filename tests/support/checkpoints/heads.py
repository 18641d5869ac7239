"""This module builds small draft heads with their targets, in the published layouts and file formats."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import BUILDERS
from tests.support.checkpoints.gemma4_text import GLOBAL, WINDOWED
from tests.support.checkpoints.parts import Json, Tensors, _draw, tensor_shapes, write_json

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
DRAFT_VOCABULARY = 200
# The head's layer differs from its target's in every size but the width.
LAYER = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 144}
LAYER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 512, "rms_norm_eps": 1e-6}
ANGELSLIM = {"architectures": ["Eagle3LlamaForCausalLM"], "tie_word_embeddings": True, "head_dim": 32}
ANGELSLIM |= {"rope_theta": 300, "rope_scaling": None, "sliding_window": None, "use_sliding_window": False}
M_ROPE = {"type": "default", "rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 64}


class Drafted(NamedTuple):
    """This is a target's folder, and the `speculative_config` that names its head."""

    target: Path
    speculation: Json


def _random(shapes: dict[str, tuple[int, ...]], dtype: torch.dtype) -> Tensors:
    return {name: _draw(name, torch.Size(shape), "head").to(dtype) for name, shape in shapes.items()}


def _eagle3_tensors(options: Json, layer: Json, prefix: str, dtype: torch.dtype) -> Tensors:
    """Returns the tensors that every EAGLE-3 head has, and those of its options."""
    width, inner, vocabulary = layer["hidden_size"], layer["intermediate_size"], layer["vocab_size"]
    head_dim = layer.get("head_dim", width // layer["num_attention_heads"])
    queries, keys = layer["num_attention_heads"] * head_dim, layer["num_key_value_heads"] * head_dim
    taps = len(options.get(LAYER_IDS) or range(3))
    tap_width = options.get("target_hidden_size") or width
    inside = dict.fromkeys(("hidden_norm", "input_layernorm", "post_attention_layernorm"), (width,))
    inside |= {"self_attn.q_proj": (queries, 2 * width), "self_attn.o_proj": (width, queries)}
    inside |= {f"self_attn.{kind}_proj": (keys, 2 * width) for kind in "kv"}
    inside |= {f"self_attn.{kind}_norm": (head_dim,) for kind in "qk" if layer["model_type"] == "qwen3"}
    inside |= {
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    modules = {f"{prefix}.{name}": shape for name, shape in inside.items()}
    modules |= {"fc": (width, taps * tap_width), "norm": (width,)}
    modules |= {f"fc_norm.{tap}": (tap_width,) for tap in range(taps) if options.get("fc_norm")}
    if options.get("norm_before_fc"):
        modules["input_norm"] = (taps * tap_width,)
    if options.get("embed_requires_grad") or tap_width != width:
        modules["embed_tokens"] = (vocabulary, width)
    count = options["draft_vocab_size"]
    if count < vocabulary:
        modules["lm_head"] = (count, width)
    tensors = _random({f"{name}.weight": shape for name, shape in modules.items()}, dtype)
    if count < vocabulary:
        ids = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(0))[:count].sort().values
        tensors["d2t"] = ids - torch.arange(count)
        tensors["t2d"] = torch.zeros(vocabulary, dtype=torch.bool).index_fill(0, ids, True)
    return tensors


def flat_eagle3(directory: Path, target: Path, file: str, dtype=torch.bfloat16, **options: object) -> None:
    """Writes a head as EAGLE's authors and AngelSlim do, without an embedding unless it is narrower."""
    config = LAYER | {"draft_vocab_size": DRAFT_VOCABULARY} | options
    write_json(directory / "config.json", config)
    save = torch.save if file.endswith(".bin") else save_file
    save(_eagle3_tensors(config, config, "midlayer", dtype), directory / file)


def nested_eagle3(directory: Path, target: Path, layer: Json, **options: object) -> None:
    """Writes a head as the speculators library does, which stores even a frozen embedding."""
    verifier = {"name_or_path": "some/model", "architectures": ["LlamaForCausalLM"]}
    config = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
    config |= {"auto_map": {"": "eagle3.Eagle3SpeculatorConfig"}, "target_hidden_size": None, LAYER_IDS: None}
    config |= {"speculators_config": {"algorithm": "eagle3", "verifier": verifier}}
    config |= {"draft_vocab_size": DRAFT_VOCABULARY, "transformer_layer_config": LAYER | layer, **options}
    write_json(directory / "config.json", config)
    tensors = _eagle3_tensors(config, LAYER | layer, "layers.0", torch.bfloat16)
    stored = (item for file in target.glob("*.safetensors") for item in load_file(file).items())
    tensors.setdefault("embed_tokens.weight", next(x for name, x in stored if "embed_tokens" in name))
    save_file(tensors, directory / "model.safetensors")


def assistant(directory: Path, target: Path, has_clusters: bool) -> None:
    """Writes a Gemma 4 assistant, which is narrower than its target and has fewer query heads."""
    whole = json.loads((target / "config.json").read_text())
    text = whole.get("text_config", whole)
    config = {"model_type": text["model_type"].replace("text", "assistant"), "tie_word_embeddings": True}
    config |= {"backbone_hidden_size": text["hidden_size"], "use_ordered_embeddings": has_clusters}
    config |= {"num_centroids": 32, "centroid_intermediate_top_k": 5}
    text |= {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 2}
    text |= {"num_hidden_layers": 3, "num_kv_shared_layers": 3, "layer_types": [WINDOWED, WINDOWED, GLOBAL]}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    text |= {"enable_moe_block": False, "final_logit_softcapping": None, "use_bidirectional_attention": None}
    write_json(directory / "config.json", config | {"text_config": text})
    shapes = tensor_shapes(directory, {"": ""}, AutoModelForCausalLM)
    del shapes["lm_head.weight"]
    tensors = _random(shapes, torch.bfloat16)
    tensors["model.embed_tokens.weight"] /= 3
    if has_clusters:
        generator = torch.Generator().manual_seed(0)
        tensors["masked_embedding.token_ordering"] = torch.randperm(text["vocab_size"], generator=generator)
    save_file(tensors, directory / "model.safetensors")


class HeadCase(NamedTuple):
    """A case names a method and a small target, and writes the head unless the target's files hold it."""

    method: str
    target: str
    write: Callable[[Path, Path], None] | None = None
    layers: int | None = None  # A deeper target tells EAGLE-3's three default layers apart.


_BIN, _SAFE = "pytorch_model.bin", "model.safetensors"
HEADS = {
    # The authors' config names a plain Llama, has no RoPE settings, and gives the training texts' length.
    "eagle3-authors": HeadCase(
        "eagle3",
        "llama-tiny",
        partial(
            flat_eagle3,
            file=_BIN,
            dtype=torch.float16,
            architectures=["LlamaForCausalLM"],
            max_position_embeddings=16,
        ),
        layers=9,
    ),
    "eagle3-narrow": HeadCase(
        "eagle3", "llama-tiny", partial(flat_eagle3, file=_BIN, hidden_size=64, target_hidden_size=96)
    ),
    "eagle3-angelslim": HeadCase(
        "eagle3",
        "qwen3-tiny",
        partial(flat_eagle3, file=_BIN, target_model_type="qwen3", **ANGELSLIM),
        layers=8,
    ),
    # These ids count layers by their outputs, two of which DeepStack has added to.
    "eagle3-angelslim-vl": HeadCase(
        "eagle3",
        "qwen3-vl-tiny",
        partial(
            flat_eagle3,
            file=_SAFE,
            target_model_type="qwen3_vl",
            eagle_config={LAYER_IDS: [0, 1, 2], "use_aux_hidden_state": True},
            **ANGELSLIM | {"rope_scaling": M_ROPE},
        ),
    ),
    "eagle3-angelslim-vl-plain-rope": HeadCase(
        "eagle3",
        "qwen3-vl-moe-tiny",
        partial(flat_eagle3, file=_SAFE, target_model_type="qwen3_vl", **ANGELSLIM),
    ),
    "eagle3-redhat": HeadCase(
        "eagle3",
        "llama-tiny",
        partial(
            nested_eagle3, layer={"rope_theta": 5000.0, "rope_scaling": LLAMA3_ROPE}, norm_before_fc=True
        ),
        layers=8,
    ),
    "eagle3-redhat-qwen3": HeadCase(
        "eagle3",
        "qwen3-moe-tiny",
        partial(
            nested_eagle3,
            layer={
                "model_type": "qwen3",
                "head_dim": 16,
                "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
            },
            norm_before_residual=False,
            fc_norm=True,
            norm_output=True,
            embed_requires_grad=True,
            **{LAYER_IDS: [1, 3]},
        ),
    ),
    # This head has a sliding window, and scores the whole vocabulary with its target's LM head.
    "eagle3-redhat-window": HeadCase(
        "eagle3",
        "qwen3-vl-tiny",
        partial(
            nested_eagle3,
            layer={"layer_types": [WINDOWED], "sliding_window": 11, "num_key_value_heads": 1},
            norm_before_residual=True,
            draft_vocab_size=512,
        ),
    ),
    "mtp-dense": HeadCase("mtp", "qwen3.5-tiny"),
    "mtp-moe": HeadCase("mtp", "qwen3.5-moe-tiny"),
    "assistant-e": HeadCase("mtp", "gemma4-tiny", partial(assistant, has_clusters=True)),
    "assistant-e-text": HeadCase("mtp", "gemma4-text-tiny", partial(assistant, has_clusters=True)),
    "assistant-dense": HeadCase("mtp", "gemma4-dense-tiny", partial(assistant, has_clusters=False)),
    "assistant-moe-text": HeadCase("mtp", "gemma4-text-moe-tiny", partial(assistant, has_clusters=False)),
    "assistant-unified": HeadCase("mtp", "gemma4-unified-tiny", partial(assistant, has_clusters=False)),
}


def build_head(name: str, directory: Path) -> Drafted:
    """Writes the head `name` and its target into two folders of `directory`."""
    case = HEADS[name]
    if case.target.startswith("qwen3-vl"):
        pytest.importorskip("transformers.models.qwen3_vl")  # transformers 4.55 lacks this model.
    if case.target.startswith("gemma4"):
        pytest.importorskip("transformers.models.gemma4_assistant")
    target, head = directory / "target", directory / "head"
    target.mkdir(parents=True)
    BUILDERS[case.target](target, 0, **({"num_hidden_layers": case.layers} if case.layers else {}))
    if case.write is None:
        return Drafted(target, {"method": case.method})
    head.mkdir()
    case.write(head, target)
    return Drafted(target, {"method": case.method, "model": str(head)})
