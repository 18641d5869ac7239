"""The placement says where each of the scheduler's blocks lies in a cache's tensors.

In-place decode reads the first blocks of a cache as one slice, whose length is the bucket's. Before a step,
each of the step's blocks that lies beyond the slice swaps places with a block inside it that the step does
not read. So the blocks of decoding sequences stay dense at the low end, and cached prefixes drift above them.
A block usually moves once when its sequence starts to decode, and once when a later sequence needs its place.

The scheduler never learns of a move, because its block ids are translated only when a step is launched. The
device runs launches in order, so an earlier step has finished with a block before that block moves.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class Placement:
    """A placement is a permutation between one cache's block ids and their places. The null block stays."""

    def __init__(self, size: int) -> None:
        self._place_of = np.arange(1 + size)
        self._block_at = np.arange(1 + size)

    def places(self, blocks: Indices | Sequence[int]) -> Indices:
        return self._place_of[np.asarray(blocks, np.int64)]

    def compact(self, blocks: Indices, extent: int) -> Indices:
        """Brings `blocks` into the places 1 to `extent`, and returns the swaps as [pairs, 2] places.

        The caller must make those swaps on the device before it reads any block at its new place.
        """
        places = self._place_of[blocks]
        beyond = places[places > extent]
        if not len(beyond):
            return np.empty((0, 2), np.int64)
        is_vacant = np.ones(1 + extent, bool)
        is_vacant[0] = False
        is_vacant[places[places <= extent]] = False
        # The lowest places are taken first, so that a smaller bucket will have to move the fewest blocks.
        swaps = np.stack((beyond, np.flatnonzero(is_vacant)[: len(beyond)]), 1)
        self._block_at[swaps] = self._block_at[swaps[:, ::-1]]
        self._place_of[self._block_at[swaps]] = swaps
        return swaps
