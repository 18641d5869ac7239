"""This module implements EAGLE-3, a head of one Llama layer that reads several layers of its target.

The matrix `fc` fuses the target's hidden states into one state. The layer's attention reads a token's
embedding joined to that state, and the state alone is its residual stream. The LM head usually scores only
the most frequent tokens.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from hpu_mm.backends.attention import KVCache
from hpu_mm.backends.base import Backend
from hpu_mm.config import Limits
from hpu_mm.errors import ModelError
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.attention.rotary import CosSin, MRope, interleaved_axes
from hpu_mm.layers.embedding import Embedding, Head
from hpu_mm.layers.linear import Linear
from hpu_mm.layers.weights import Split, Weights
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.quantization import read_quantization
from hpu_mm.loading.tensor_sources import TensorFiles
from hpu_mm.models.drafters.eagle3_config import Eagle3Config
from hpu_mm.models.drafters.fit import misfit, require_divisible, require_equal
from hpu_mm.models.drafters.protocol import DraftHead, HeadFamily
from hpu_mm.models.llama import LlamaDecoder, LlamaLayer
from hpu_mm.models.protocol import Decoder
from hpu_mm.spec import AttentionSpec, HeadSpec, ModelSpec

_STATE_DICT = "pytorch_model.bin"
# Each of these modules changes what the head computes, and exists only if the config sets this option.
_OPTIONAL_NORMS = {"input_norm": "norm_before_fc", "fc_norm": "fc_norm"}


class Eagle3Rope:
    """The head has a RoPE of its own, which may differ from the target's in frequencies and in axes."""

    def __init__(self, backend: Backend, config: Eagle3Config, positions: int) -> None:
        """Builds a table for `positions`, although the config may give only the training texts' length."""
        self.table = config.rotary_table(backend, positions)
        self.mrope = None
        if sections := config.mrope_sections:
            axes = torch.arange(3).repeat_interleave(torch.tensor(sections))
            if config.is_interleaved:
                axes = interleaved_axes(sections, len(axes))
            self.mrope = MRope(backend, self.table, axes)

    def __call__(self, positions: Tensor) -> CosSin:
        """Looks up the target's positions. Plain RoPE follows the time axis of a target with M-RoPE."""
        if self.mrope is None or len(positions) == 1:
            return self.table(positions[:1])
        return self.mrope(positions)


class Eagle3Layer(LlamaLayer):
    """This Llama layer attends from an embedding and a state, which it normalizes apart."""

    attention_inputs = 2

    def __init__(self, weights: Weights, config: Eagle3Config, spec: AttentionSpec) -> None:
        if weights.source.is_checkpoint:
            # A flat config does not say whether its layer has Qwen3's QK norm, so the tensors decide.
            config = copy(config)
            config.qk_norm = weights.source.has_prefix(f"{weights.prefix}self_attn.q_norm.")
        super().__init__(weights, config, spec)
        self.hidden_norm = config.norm(weights.at("hidden_norm"), config.hidden_size)
        self.norm_before_residual = config.norm_before_residual

    def join(self, states: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the attention's input and the residual stream."""
        normalized = self.hidden_norm(states)
        joined = torch.cat((self.input_layernorm(embeddings), normalized), 1)
        return joined, normalized if self.norm_before_residual else states

    def draft(self, states: Tensor, embeddings: Tensor, batch: ForwardBatch, cache: KVCache) -> Tensor:
        joined, residual = self.join(states, embeddings)
        hidden = residual + self.self_attention(joined, batch, cache)
        return hidden + self.mlp(self.post_attention_layernorm(hidden), None)


class Eagle3Head(DraftHead):
    """An EAGLE-3 head is the fusion of the target's states, the layer, a final norm and an LM head."""

    def __init__(
        self, weights: Weights, config: Eagle3Config, target: LlamaDecoder, spec: HeadSpec, positions: int
    ) -> None:
        """Loads the head for a context of `positions` tokens."""
        width, taps = config.hidden_size, len(spec.taps)
        self.input_norm = None
        if config.norm_before_fc:
            self.input_norm = config.norm(weights.at("input_norm"), taps * config.target_size)
        self.tap_norms = [
            config.norm(weights.at(f"fc_norm.{tap}"), config.target_size)
            for tap in range(taps * config.fc_norm)
        ]
        # Every rank holds `fc` whole, which saves a collective in each of the target's steps.
        self.fc = Linear.load(weights, taps * config.target_size, {"fc": width})
        self.layer = Eagle3Layer(weights.at("midlayer", "layers.0"), config, spec.attention[0])
        self.attention = [self.layer.attn]
        self.rotary_tables = [Eagle3Rope(weights.backend, config, positions)]
        self.norm = config.norm(weights.at("norm"), width)
        self.norm_output = config.norm_output
        self.embed_tokens = _embedding(weights.at("embed_tokens"), config, target.embed_tokens)
        self.lm_head = _lm_head(weights.at("lm_head"), config, target.lm_head)
        self.target_ids = _target_ids(weights, config)
        self.vocab_size = config.vocab_size

    def states(self, tapped: Sequence[Tensor]) -> Tensor:
        if self.tap_norms:
            tapped = [norm(hidden) for norm, hidden in zip(self.tap_norms, tapped, strict=True)]
        joined = torch.cat(list(tapped), 1)
        return self.fc(joined if self.input_norm is None else self.input_norm(joined), None)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embed_tokens(token_ids)

    def keys_and_values(self, states: Tensor, embeddings: Tensor, rope: CosSin) -> tuple[Tensor, Tensor]:
        joined, _ = self.layer.join(states, embeddings)
        _, keys, values = self.layer.project(joined, ForwardBatch(rope, None))
        return keys, values

    def forward(
        self, states: Tensor, embeddings: Tensor, batches: Sequence[ForwardBatch], caches: Sequence[KVCache]
    ) -> tuple[Tensor, Tensor]:
        hidden = self.layer.draft(states, embeddings, batches[0], caches[0])
        normalized = self.norm(hidden)
        return normalized, normalized if self.norm_output else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden, None)
        if self.target_ids is None:
            return logits
        whole = logits.new_zeros(len(logits), self.vocab_size) - torch.inf
        return whole.index_copy_(1, self.target_ids, logits)


def _embedding(weights: Weights, config: Eagle3Config, target: Embedding) -> Embedding:
    """Returns the head's embedding, or the target's if the checkpoint has none or only a copy of that one.

    Each rank compares its own shard. A copy would often take more memory than all the rest of the head.
    """
    source = weights.source
    is_alike = config.hidden_size == config.target_size
    is_stored = source.has_prefix(weights.prefix) if source.is_checkpoint else config.trains_embedding
    if is_alike and not is_stored:
        return target
    if is_alike and source.is_checkpoint:
        shard = weights.read("weight", Split(config.vocab_size), config.hidden_size)
        if shard.to(target.table.dtype).equal(weights.backend.download(target.table)):
            source.elements_read[f"{weights.prefix}weight"] = 0  # The copy takes no memory on the device.
            return target
    return Embedding(weights, config.vocab_size, config.hidden_size)


def _lm_head(weights: Weights, config: Eagle3Config, target: Head) -> Head:
    """Returns the head's own LM head. One that scores the whole vocabulary may rely on the target's."""
    is_alike = (config.draft_vocab_size, config.hidden_size) == (config.vocab_size, config.target_size)
    if is_alike and not weights.source.has_prefix(weights.prefix):
        return target
    return Head(weights, config.draft_vocab_size, config.hidden_size)


def _target_ids(weights: Weights, config: Eagle3Config) -> Tensor | None:
    """Returns the target's id for each of the head's logits, or None if they are the same.

    The tensor `d2t` holds the difference of the two ids, and not the target's id itself.
    """
    count = config.draft_vocab_size
    if count == config.vocab_size and weights.source.shape_of("d2t") is None:
        return None
    ids = torch.arange(count)
    if (offsets := weights.source.read_integers("d2t", count)) is not None:
        ids = ids + offsets
    if ids.min() < 0 or ids.max() >= config.vocab_size or len(ids.unique()) < count:
        raise ModelError(
            f"the drafter's tensor d2t does not map its {count} tokens to different ones of the target's "
            f"{config.vocab_size}; store in it each token's id in the target minus its id in the drafter"
        )
    return weights.backend.place(ids, torch.int64)


class Eagle3(HeadFamily):
    """This family loads EAGLE-3 heads, in the flat layout and in that of the speculators library."""

    # Only training needs the mask of the reduced vocabulary, and the copies of the target's last modules.
    unused_tensors = r"^(t2d$|verifier_)"

    def __init__(self, checkpoint: Checkpoint, target: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._target = target
        self._config = config = Eagle3Config(checkpoint)
        self._format = read_quantization(checkpoint)
        found = target.read_json("config.json")["model_type"]
        if config.target_type and config.target_type.removesuffix("_moe") != found.removesuffix("_moe"):
            raise misfit(checkpoint, target, f"it was trained for {config.target_type}, and not for {found}")

    def describe(self, target: ModelSpec, ranks: int) -> HeadSpec:
        config, pair = self._config, (self._checkpoint, self._target)
        require_equal(*pair, "hidden size", config.target_size, target.hidden_size)
        require_equal(*pair, "vocabulary", config.vocab_size, target.vocab_size)
        taps = config.taps(layers := len(target.attention))
        if taps[0] < 0 or taps[-1] > layers:
            raise misfit(*pair, f"it reads the layers {list(taps)}, and the model has {layers}")
        require_divisible(self._checkpoint, ranks, config.num_heads, config.num_kv_heads)
        layer = replace(config.spec().attention[0], fp8_cache=target.attention[0].fp8_cache)
        return HeadSpec(taps, config.hidden_size, (layer.sharded(ranks),))

    def tensor_files(self, widened_dtype: torch.dtype) -> TensorFiles:
        checkpoint = self._checkpoint
        has_safetensors = any(name.endswith(".safetensors") for name in checkpoint.file_names())
        state_dict = None if has_safetensors else checkpoint.fetch(_STATE_DICT)
        files = TensorFiles(
            [state_dict] if state_dict else checkpoint.weight_files(), self._format, widened_dtype
        )
        for module, option in _OPTIONAL_NORMS.items():
            if files.has_prefix(f"{module}.") and not getattr(self._config, option):
                raise ModelError(
                    f"{checkpoint.name} has the tensors of {module}, and its config.json does not set "
                    f"{option}; set that key to true"
                )
        return files

    def load(self, weights: Weights, target: Decoder, spec: HeadSpec, limits: Limits) -> DraftHead:
        assert isinstance(target, LlamaDecoder)
        return Eagle3Head(weights, self._config, target, spec, limits.max_model_len)
