"""This module implements Qwen3.5's multi-token prediction (MTP) head, which its checkpoints store as `mtp.*`.

The head is one more full-attention layer of the model, with the model's embedding, RoPE and LM head.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpu_mm.backends.attention import KVCache
from hpu_mm.config import Limits
from hpu_mm.errors import ConfigError
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.attention.rotary import CosSin
from hpu_mm.layers.linear import Linear
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.configs import read_config
from hpu_mm.loading.quantization import read_quantization
from hpu_mm.loading.stored_tensors import read_header
from hpu_mm.loading.tensor_sources import TensorFiles
from hpu_mm.models.drafters.protocol import DraftHead, HeadFamily
from hpu_mm.models.llama import LlamaDecoder
from hpu_mm.models.protocol import Decoder
from hpu_mm.models.qwen3_5 import Qwen35
from hpu_mm.models.qwen3_5.text import GatedAttention, Qwen35Config, Qwen35Layer
from hpu_mm.spec import HeadSpec, ModelSpec

_PREFIX = "mtp."


class Qwen35MtpHead(DraftHead):
    """This head's states are hidden states after a final norm: the model's at first, and then its own."""

    def __init__(self, weights: Weights, config: Qwen35Config, target: LlamaDecoder, spec: HeadSpec) -> None:
        width = config.hidden_size
        self.target = target
        self.embedding_norm = config.norm(weights.at("pre_fc_norm_embedding"), width)
        self.state_norm = config.norm(weights.at("pre_fc_norm_hidden"), width)
        # Every rank holds `fc` whole, which saves a collective in each of the target's steps.
        self.fc = Linear.load(weights, 2 * width, {"fc": width})
        self.layer = Qwen35Layer(weights.at("layers.0"), config, spec.attention[0])
        assert isinstance(self.layer.mixer, GatedAttention)
        self.self_attn = self.layer.mixer
        self.attention = [self.self_attn.attn]
        self.rotary_tables = target.rotary_tables
        self.norm = config.norm(weights.at("norm"), width)

    def states(self, tapped: Sequence[Tensor]) -> Tensor:
        return self.target.norm(tapped[0])

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.target.embed_tokens(token_ids)

    def keys_and_values(self, states: Tensor, embeddings: Tensor, rope: CosSin) -> tuple[Tensor, Tensor]:
        x = self.layer.input_layernorm(self._fuse(states, embeddings))
        _, keys, values, _ = self.self_attn.project(x, ForwardBatch(rope, None))
        return keys, values

    def forward(
        self, states: Tensor, embeddings: Tensor, batches: Sequence[ForwardBatch], caches: Sequence[KVCache]
    ) -> tuple[Tensor, Tensor]:
        hidden = self.norm(self.layer.forward(self._fuse(states, embeddings), batches[0], caches[0]))
        return hidden, hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.target.lm_head(hidden, None)

    def _fuse(self, states: Tensor, embeddings: Tensor) -> Tensor:
        return self.fc(torch.cat((self.embedding_norm(embeddings), self.state_norm(states)), 1), None)


class Qwen35Mtp(HeadFamily):
    """This family loads the MTP head of a Qwen3.5 checkpoint, dense or with experts."""

    def __init__(self, checkpoint: Checkpoint, target: Checkpoint) -> None:
        self._checkpoint = target
        config = read_config(target, Qwen35.since).get_text_config()
        self._config = Qwen35Config(config, tied=False)
        if not (layers := getattr(config, "mtp_num_hidden_layers", 1)):
            raise self._headless("its config sets mtp_num_hidden_layers to 0")
        if layers != 1 or getattr(config, "mtp_use_dedicated_embeddings", False):
            raise ConfigError(
                f"the MTP head of {target.name} has several layers or an embedding of its own, which is not "
                "supported; use the method draft_model or ngram"
            )

    def describe(self, target: ModelSpec, ranks: int) -> HeadSpec:
        taps = (len(target.attention),)
        return HeadSpec(taps, target.hidden_size, (target.self_attention[0],), embeds_media=True)

    def tensor_files(self, widened_dtype: torch.dtype) -> TensorFiles | None:
        """Returns None if the model's files hold the head, and raises `ConfigError` if no file does.

        A quantizer may add the head in a second file beside model.safetensors, which only the index names.
        """
        checkpoint = self._checkpoint
        model_files = checkpoint.weight_files()
        head_files = checkpoint.indexed_files(_PREFIX)
        if any(x.name.startswith(_PREFIX) for path in head_files or model_files for x in read_header(path)):
            if set(head_files) <= set(model_files):
                return None
            return TensorFiles(head_files, read_quantization(checkpoint), widened_dtype)
        raise self._headless("its files have no tensors under mtp, which transformers drops when it saves")

    def load(self, weights: Weights, target: Decoder, spec: HeadSpec, limits: Limits) -> DraftHead:
        assert isinstance(target, LlamaDecoder)
        return Qwen35MtpHead(weights.at("mtp"), self._config, target, spec)

    def _headless(self, reason: str) -> ConfigError:
        return ConfigError(
            f"{self._checkpoint.name} has no MTP head: {reason}; use a checkpoint that has kept the head, "
            "or the method draft_model or ngram"
        )
