"""This module implements Qwen3, which has a norm on each query and key head, and may have experts."""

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
    """The Qwen3 config adds QK norm, sliding windows and experts to Llama's options."""

    def __init__(self, config: Any, tied: bool) -> None:
        super().__init__(config, tied)
        self.qk_norm = True
        self.enable_sliding_windows()
        self.num_experts = getattr(config, "num_experts", 0)
        if self.num_experts:
            if config.hidden_act != "silu":
                raise ModelError(
                    f"experts with the activation {config.hidden_act} are not supported; they must use silu"
                )
            self.head_counts += (self.num_experts,)

    def mlp(self, weights: Weights, layer: int = 0) -> Callable[[Tensor, AdapterMask], Tensor]:
        """Loads a mixture of experts if the config marks this layer as sparse, and a dense MLP otherwise."""
        config = self._config
        if (
            not self.num_experts
            or layer in (config.mlp_only_layers or ())
            or (layer + 1) % config.decoder_sparse_step
        ):
            return super().mlp(weights)
        sizes = (self.hidden_size, config.moe_intermediate_size, self.num_experts, config.num_experts_per_tok)
        # Qwen3-VL always renormalizes the weights of the top-k experts, whatever `norm_topk_prob` says.
        renormalizes = config.model_type != "qwen3_moe" or config.norm_topk_prob
        return SparseMlp(weights, *sizes, renormalizes)


class Qwen3(Qwen2):
    """This family loads Qwen3 text checkpoints, both dense and mixture-of-experts."""

    def text_config(self, config: Any) -> TextConfig:
        return Qwen3Config(config, config.tie_word_embeddings)
