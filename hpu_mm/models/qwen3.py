"""Qwen3: a norm on each head of q and k, and in some models a mixture of experts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hpu_mm.errors import ModelError
from hpu_mm.layers.experts import SparseMlp
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.weights import Weights
from hpu_mm.models.qwen2 import Qwen2
from hpu_mm.models.text_config import TextConfig


class Qwen3Config(TextConfig):
    def __init__(self, config: Any, tied: bool) -> None:
        super().__init__(config, tied)
        self.qk_norm = True
        self.enable_sliding_windows()
        self.num_experts = getattr(config, "num_experts", 0)
        if self.num_experts:
            if config.hidden_act != "silu":
                raise ModelError(
                    f"experts with the activation {config.hidden_act} are not supported; silu is"
                )
            self.head_counts += (self.num_experts,)

    def mlp(self, weights: Weights, layer: int = 0) -> Callable[[Tensor, AdapterMask], Tensor]:
        config = self._config
        if (
            not self.num_experts
            or layer in (config.mlp_only_layers or ())
            or (layer + 1) % config.decoder_sparse_step
        ):
            return super().mlp(weights)
        sizes = (self.hidden_size, config.moe_intermediate_size, self.num_experts, config.num_experts_per_tok)
        renormalizes = config.model_type != "qwen3_moe" or config.norm_topk_prob  # Qwen3-VL always does
        return SparseMlp(weights, *sizes, renormalizes)


class Qwen3(Qwen2):
    def text_config(self, config: Any) -> TextConfig:
        return Qwen3Config(config, config.tie_word_embeddings)
