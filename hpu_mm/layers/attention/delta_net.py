"""This module implements the gated DeltaNet, which a hybrid model has in place of most attention layers."""

from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.delta_rule import StateCache, VerifyCache
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.basic import RmsNorm
from hpu_mm.layers.linear import Linear
from hpu_mm.layers.weights import Split, Weights
from hpu_mm.spec import DeltaNetSpec


class GatedDeltaNet:
    """A gated DeltaNet projects its input, applies the `DeltaRule`, and gates and projects the result.

    Tensor parallelism splits it by head, so its size must divide the key heads.
    """

    def __init__(self, weights: Weights, hidden_size: int, spec: DeltaNetSpec, eps: float) -> None:
        """Loads the tensors under `linear_attn`. `spec` describes the whole layer, before it is sharded."""
        backend = weights.backend
        keys = Split(spec.num_kv_heads, spec.head_dim)
        values = Split(spec.num_value_heads, spec.value_dim)
        heads = Split(spec.num_value_heads)
        qkv = (keys, keys, values)
        self.in_proj = Linear.load(weights, hidden_size, {"in_proj_qkv": qkv, "in_proj_z": values})
        # The gates' matrices are small, and their errors add up over a sequence, so they are not quantized.
        unquantized = replace(weights, quantizes=lambda name: False)
        self.gates_proj = Linear.load(unquantized, hidden_size, {"in_proj_b": heads, "in_proj_a": heads})
        self.decay_rates = backend.place(-weights.read("A_log", heads).float().exp(), backend.state_dtype)
        self.dt_bias = backend.place(weights.read("dt_bias", heads), backend.state_dtype)
        taps = weights.read("conv1d.weight", qkv, 1, spec.conv_size).squeeze(1).T
        self.attn = backend.delta_rule(spec.sharded(backend.group.size), taps)
        self.norm = RmsNorm(weights.at("norm"), spec.value_dim, eps)
        self.out_proj = Linear.load(weights, values, {"out_proj": hidden_size})

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: StateCache | VerifyCache) -> Tensor:
        """Returns the layer's output for normalized hidden states, and advances their rows' states."""
        projected = self.in_proj(x, batch.adapters)
        channels = self.attn.spec.channels
        b, a = self.gates_proj(x, batch.adapters).to(self.dt_bias.dtype).chunk(2, 1)
        log_decays = self.decay_rates * functional.softplus(a + self.dt_bias)
        output = self.attn(projected[:, :channels], log_decays, b.sigmoid(), batch.attention, cache)
        gated = self.norm(output).flatten(1) * functional.silu(projected[:, channels:])
        return self.out_proj(gated, batch.adapters)
