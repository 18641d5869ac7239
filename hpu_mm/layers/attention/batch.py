"""The per-step inputs that a decoder layer gets beside its hidden states and its cache."""

from typing import Any, NamedTuple

from torch import Tensor

from hpu_mm.layers.attention.rotary import CosSin


class ForwardBatch(NamedTuple):
    """The inputs of one forward pass that all the layers with the same `AttentionSpec` share."""

    rope: CosSin | None  # the RoPE angles of the step's tokens; None for a layer without RoPE
    attention: Any  # the attention metadata (masks and block tables) that `Attention.prepare` returned
    adapters: Tensor | None = None  # the `AdapterMask` that selects each token's LoRA slot
    query_buffer: Tensor | None = None  # a cross-attention layer copies its queries here, for word timestamps
