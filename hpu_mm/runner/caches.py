"""This module allocates the device tensors of the KV cache and the encoder cache, and sizes their blocks."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from hpu_mm.backends.attention import KVCache, Slots
from hpu_mm.backends.base import Backend
from hpu_mm.backends.kernels import FP8
from hpu_mm.spec import ModelSpec


class NumBlocks(NamedTuple):
    """A `NumBlocks` counts the blocks of the KV cache and of the encoder cache, without their null blocks."""

    kv: int
    media: int


class BlockBytes(NamedTuple):
    """A `BlockBytes` gives the bytes that one block takes in the KV cache and in the encoder cache."""

    kv: int
    media: int

    @classmethod
    def of(
        cls, spec: ModelSpec, block_size: int, itemsize: int, combine: Callable[[list[int]], int] = sum
    ) -> "BlockBytes":
        """Returns the bytes of one block of each cache, summed over the cache's tensors.

        With `combine=max`, returns the bytes that one block takes in each cache's largest tensor instead.
        """

        def tensor_bytes(slots: int, shape: tuple[int, ...], is_fp8: bool) -> list[int]:
            """Returns a block's bytes in the data tensor and, for FP8, in the tensor of scales."""
            return (
                [slots * math.prod(shape), slots * itemsize]
                if is_fp8
                else [slots * math.prod(shape) * itemsize]
            )

        keys = []
        for layer in spec.self_attention:
            keys += tensor_bytes(block_size, (layer.num_kv_heads, layer.head_dim), layer.fp8_cache)
        features = [0]
        if spec.media:
            for feature in spec.media.features:
                features += tensor_bytes(spec.media.block_size, feature.shape, spec.is_fp8(feature))
        return cls(combine(2 * keys), combine(features))


class Caches:
    """`Caches` allocates the device tensors behind the scheduler's KV cache and encoder cache blocks.

    Each tensor starts with the null block. All tensors are zeroed, because padding reads unwritten slots.
    """

    def __init__(self, spec: ModelSpec, backend: Backend, block_size: int, blocks: NumBlocks) -> None:
        self._spec = spec
        self._block_size = block_size
        self.features: list[Slots] = []  # The encoder cache has one tensor for each `FeatureSpec`.
        self.embeddings: Tensor | None = None  # This feature replaces the placeholder tokens' embeddings.
        self.additions: dict[int, Tensor] = {}  # These features are added to hidden states, by layer.
        cross_kv: dict[int, list[Slots]] = {}
        if spec.media:
            count = (1 + blocks.media) * spec.media.block_size
            for feature in spec.media.features:
                slots = _empty(backend, count, feature.shape, spec.is_fp8(feature))
                self.features.append(slots)
                if feature.use == "replace":
                    self.embeddings = slots.data
                elif feature.use == "add":
                    self.additions[feature.layer] = slots.data
                else:
                    cross_kv.setdefault(feature.layer, []).append(slots)

        # Each layer attends to its part of the KV cache or, for cross-attention, of the encoder cache.
        self.layers: list[KVCache] = []
        for index, layer in enumerate(spec.attention):
            shape = (layer.num_kv_heads, layer.head_dim)
            kv = (
                _empty(backend, (1 + blocks.kv) * block_size, shape, layer.fp8_cache) for _ in KVCache._fields
            )
            self.layers.append(KVCache(*cross_kv.get(index, kv)))

    def touch(self, kv_blocks: int, media_blocks: int) -> None:
        """Writes zeros to the first blocks of both caches, so that host memory really backs them.

        The operating system maps all unwritten pages to one page of zeros, which would make timed reads too
        fast.
        """
        for layer, cache in zip(self._spec.attention, self.layers, strict=True):
            for slots in cache if layer.source == "self" else ():
                slots.data[: (1 + kv_blocks) * self._block_size].zero_()
        for slots in self.features:
            assert self._spec.media is not None
            slots.data[: (1 + media_blocks) * self._spec.media.block_size].zero_()


def _empty(backend: Backend, count: int, shape: tuple[int, ...], is_fp8: bool) -> Slots:
    if is_fp8:
        return Slots(backend.zeros(count, *shape, dtype=FP8), backend.zeros(count, 1))
    return Slots(backend.zeros(count, *shape))
