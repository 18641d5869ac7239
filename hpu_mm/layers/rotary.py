"""Rotary position embeddings."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.errors import ModelError


class Angles(NamedTuple):
    cos: Tensor
    sin: Tensor


def frequencies(settings: Mapping[str, Any], head_dim: int) -> Tensor:
    """Radians per position, for each pair of channels."""
    plain = 1.0 / settings["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    kind = settings.get("rope_type") or settings.get("type") or "default"
    if kind == "default":
        return plain
    if kind == "linear":
        return plain / settings["factor"]
    if kind == "llama3":  # slow channels are stretched, fast ones kept, and those between blended
        turns = plain * settings["original_max_position_embeddings"] / (2 * math.pi)
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return (1 - kept) * plain / settings["factor"] + kept * plain
    raise ModelError(f"the rope type {kind} is not supported; default, linear and llama3 are")


class RotaryTable:
    """Computed on the host, so that large angles do not depend on the device's sine."""

    def __init__(self, backend: Backend, frequencies: Tensor, positions: int) -> None:
        angles = torch.outer(torch.arange(positions).float(), frequencies).repeat(1, 2)[:, None]
        self.cos = backend.place(angles.cos())
        self.sin = backend.place(angles.sin())

    def __call__(self, positions: Tensor) -> Angles:
        return Angles(self.cos.index_select(0, positions), self.sin.index_select(0, positions))
