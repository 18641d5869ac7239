"""Rotary position embeddings."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.base import Backend


class CosSin(NamedTuple):
    """The cosines and sines of the RoPE angles of a step's tokens. Both are [tokens, 1, head dim]."""

    cos: Tensor
    sin: Tensor


def plain_frequencies(theta: float, dim: int) -> Tensor:
    """Radians per position, for each pair of channels."""
    return 1.0 / theta ** (torch.arange(0, dim, 2).float() / dim)


class RotaryTable:
    """Computed on the host, so that large angles do not depend on the device's sine."""

    def __init__(self, backend: Backend, runs: Sequence[tuple[Tensor, int]], scale: float = 1.0) -> None:
        """Each run is frequencies and a count of positions, from 0. The table holds the runs end to end."""
        angles = torch.cat([torch.outer(torch.arange(count).float(), rates) for rates, count in runs])
        self.cos = backend.place((scale * angles.cos()).repeat(1, 2)[:, None])
        self.sin = backend.place((scale * angles.sin()).repeat(1, 2)[:, None])

    def __call__(self, positions: Tensor) -> CosSin:
        """From [axes, tokens] to the axes' angles end to end."""
        rows = positions.flatten()
        return CosSin(self.cos.index_select(0, rows), self.sin.index_select(0, rows))


class MRope:
    """Multimodal RoPE: each frequency turns with the position in time, row or column."""

    def __init__(self, backend: Backend, table: RotaryTable, axes: Tensor) -> None:
        """`axes` has each frequency's."""
        self.table = table
        self.is_own_axis = backend.place(torch.eye(3)[:, axes].repeat(1, 2)[:, None, None])

    def __call__(self, positions: Tensor) -> CosSin:
        cos, sin = (x.unflatten(0, (3, -1)) * self.is_own_axis for x in self.table(positions))
        return CosSin(cos.sum(0), sin.sum(0))
