"""The sizes and options of a Llama-like language model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hpu_mm.backends.base import Backend
from hpu_mm.errors import ModelError
from hpu_mm.layers.attention.rotary import RotaryTable, plain_frequencies
from hpu_mm.layers.basic import GatedMlp, RmsNorm, activation
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.weights import Split, Weights
from hpu_mm.media import Media
from hpu_mm.spec import AttentionSpec, FeatureSpec, MediaSpec, ModelSpec

_STATIC_ROPE_TYPES = ("linear", "llama3", "yarn")  # their frequencies do not depend on a sequence's length


class TextConfig:
    """A Llama-like config of any release of transformers, with nothing left implicit."""

    def __init__(self, config: Any, tied: bool, extra_tokens: int = 0, stacked: bool = False) -> None:
        self.vocab_size: int = config.vocab_size
        self.embedded_tokens = self.vocab_size + extra_tokens
        self.hidden_size: int = config.hidden_size
        self.intermediate_size: int = config.intermediate_size
        self.num_layers: int = config.num_hidden_layers
        self.num_heads: int = config.num_attention_heads
        self.num_kv_heads: int = config.num_key_value_heads or self.num_heads
        self.head_dim: int = getattr(config, "head_dim", None) or self.hidden_size // self.num_heads
        self.head_counts: tuple[int, ...] = (self.num_heads,)
        self.q_axis = Split(self.num_heads, self.head_dim)
        self.kv_axis = Split(self.num_kv_heads, self.head_dim)
        self.eps: float = config.rms_norm_eps
        self.max_positions: int = config.max_position_embeddings
        self.qkv_bias = self.output_bias = getattr(config, "attention_bias", False)
        self.mlp_bias: bool = getattr(config, "mlp_bias", False)
        self.float32_scores = False
        self.qk_norm = False
        self.num_experts = 0
        self.query_gain = 1.0  # where scores are not scaled by the head's size; it is folded into the norm
        self.norm_offset = 0.0
        self.windows: list[int | None] = [None] * self.num_layers
        self.tied = tied
        self.stacked = stacked  # the checkpoint has qkv_proj and gate_up_proj
        self.activation = activation(getattr(config, "hidden_activation", None) or config.hidden_act)
        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
        if rope.get("partial_rotary_factor", getattr(config, "partial_rotary_factor", None)) not in (None, 1):
            raise ModelError("partial_rotary_factor is not supported; this model cannot run")
        self.rope = {**rope, "rope_theta": rope.get("rope_theta") or getattr(config, "rope_theta", None)}
        self._config = config
        if (self.rope.get("rope_type") or self.rope.get("type")) == "yarn":
            # Publishers advise adding YaRN without changing max_position_embeddings.
            trained = self.rope.get("original_max_position_embeddings") or self.max_positions
            self.max_positions = max(self.max_positions, int(trained * (self.rope.get("factor") or 1)))

    def enable_sliding_windows(self) -> None:
        """For a family whose config may have a sliding window: in every layer, or by `layer_types`."""
        types = getattr(self._config, "layer_types", None) or ["sliding_attention"] * self.num_layers
        window = getattr(self._config, "sliding_window", None)
        self.windows = [window if kind == "sliding_attention" else None for kind in types]

    def spec(self, media: MediaSpec | None = None, position_axes: int = 1) -> ModelSpec:
        layers = tuple(
            AttentionSpec("self", self.num_kv_heads, self.head_dim, 0, self.float32_scores, window)
            for window in self.windows
        )
        return ModelSpec(
            self.vocab_size, self.embedded_tokens, self.hidden_size, layers, position_axes, media
        )

    def media_spec(
        self, block_size: int, largest: Media, request_blocks: int, additions: int = 0
    ) -> MediaSpec | None:
        """For media whose embeddings replace placeholder tokens. The first layers may each add more."""
        shape = (self.hidden_size,)
        features = (
            FeatureSpec(0, "replace", shape),
            *(FeatureSpec(i, "add", shape) for i in range(additions)),
        )
        return MediaSpec(block_size, largest, request_blocks, features) if request_blocks else None

    def rotary_table(self, backend: Backend, positions: int) -> RotaryTable:
        kind = self.rope.get("rope_type") or self.rope.get("type") or "default"
        if kind in ("default", "mrope"):
            return RotaryTable(
                backend, [(plain_frequencies(self.rope["rope_theta"], self.head_dim), positions)]
            )
        if kind not in _STATIC_ROPE_TYPES:
            raise ModelError(
                f"the rope type {kind} is not supported; default, {', '.join(_STATIC_ROPE_TYPES)} are"
            )
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](self._config, device=None)
        return RotaryTable(backend, [(frequencies, positions)], scale)

    def norm(self, weights: Weights, size: int, gain: float = 1) -> RmsNorm:
        return RmsNorm(weights, size, self.eps, self.norm_offset, gain)

    def mlp(self, weights: Weights, layer: int = 0) -> Callable[[Tensor, AdapterMask], Tensor]:
        sizes = (self.hidden_size, self.intermediate_size)
        return GatedMlp(weights, *sizes, self.activation, self.mlp_bias, self.stacked)
