"""This module allocates the device tensors of each kind of cache, and sizes their blocks."""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.attention import KVCache, Slots
from hpu_mm.backends.base import Backend
from hpu_mm.backends.delta_rule import StateCache
from hpu_mm.backends.kernels import FP8
from hpu_mm.runner.placement import Placement
from hpu_mm.spec import CacheKind, DeltaNetSpec, ModelSpec


class NumBlocks(NamedTuple):
    """A `NumBlocks` counts the blocks of each `CacheKind`, in that order, without their null blocks."""

    kv: int
    media: int
    window: int = 0
    state: int = 0


class _TensorSpec(NamedTuple):
    """This tuple describes one tensor of a cache, such as a layer's keys."""

    layer: int | None  # This layer attends to the tensor. A feature that is added or spliced in has none.
    slot_shape: tuple[int, ...]
    is_fp8: bool
    block_slots: int = 0  # If this is not 0, a block has this many slots, whatever the cache's block size.


def _tensor_specs(spec: ModelSpec, cache: CacheKind) -> list[_TensorSpec]:
    """Returns the tensors of a cache: the model's own, and then those of any draft head.

    A head's attention counts as the layer after the model's last. Its states are the very last tensor.
    """
    tensors = _model_tensors(spec, cache)
    head = spec.head
    if head and head.has_cache and cache is CacheKind.KV:
        (layer,) = head.attention
        tensors += [
            _TensorSpec(len(spec.attention), (layer.num_kv_heads, layer.head_dim), layer.fp8_cache)
        ] * 2
    if head and cache is spec.head_state_cache:
        tensors.append(_TensorSpec(None, (head.state_size,), False, head.states_per_block))
    return tensors


def _model_tensors(spec: ModelSpec, cache: CacheKind) -> list[_TensorSpec]:
    """Returns a model's tensors in a cache: one for each media feature, or the two of each of its layers."""
    if cache is CacheKind.STATE:
        return [
            _TensorSpec(index, shape, False)
            for index, layer in enumerate(spec.attention)
            if isinstance(layer, DeltaNetSpec)
            for shape in layer.state_shapes
        ]
    if cache is CacheKind.MEDIA:
        features = spec.media.features if spec.media else ()
        return [
            _TensorSpec(x.layer if x.use == "cross_kv" else None, x.shape, spec.is_fp8(x)) for x in features
        ]
    return [
        _TensorSpec(index, (layer.num_kv_heads, layer.head_dim), layer.fp8_cache)
        for index, layer in enumerate(spec.attention)
        if spec.cache_of(layer) is cache and layer.kv_layer is None
        for _ in KVCache._fields
    ]


def _block_sizes(spec: ModelSpec, block_size: int) -> list[int]:
    """Returns the number of slots in a block of each `CacheKind`."""
    others = {CacheKind.MEDIA: spec.media.block_size if spec.media else 0, CacheKind.STATE: 1}
    return [others.get(cache, block_size) for cache in CacheKind]


class BlockBytes(NamedTuple):
    """A `BlockBytes` gives the bytes that one block takes in each `CacheKind`, in that order."""

    kv: int
    media: int
    window: int = 0
    state: int = 0

    @classmethod
    def of(
        cls,
        spec: ModelSpec,
        block_size: int,
        itemsize: int,
        combine: Callable[[list[int]], int] = sum,
        state_itemsize: int = 4,
    ) -> "BlockBytes":
        """Returns the bytes of one block of each cache, summed over the cache's tensors.

        With `combine=max`, returns the bytes that one block takes in each cache's largest tensor instead.
        """
        totals = []
        for cache, slots in zip(CacheKind, _block_sizes(spec, block_size), strict=True):
            block_bytes = [0]
            size = state_itemsize if cache is CacheKind.STATE else itemsize
            for _, shape, is_fp8, own_slots in _tensor_specs(spec, cache):
                # An FP8 cache has one byte for each value, and a second tensor with a scale for each slot.
                slot_bytes = [math.prod(shape), size] if is_fp8 else [math.prod(shape) * size]
                block_bytes += [(own_slots or slots) * x for x in slot_bytes]
            totals.append(combine(block_bytes))
        return cls(*totals)


class Caches:
    """`Caches` allocates the device tensors behind the scheduler's blocks.

    Each tensor starts with the null block. All tensors are zeroed, because padding reads unwritten slots.

    With `is_stand_in`, all layers of a kind share one pair of tensors. That gives wrong answers, but lets the
    profile run read caches of their full size before it knows that they fit.
    """

    def __init__(
        self, spec: ModelSpec, backend: Backend, block_size: int, blocks: NumBlocks, is_stand_in: bool = False
    ) -> None:
        self.block_sizes = _block_sizes(spec, block_size)
        self.placements = [Placement(count) for count in blocks]
        self.num_places = [1 + count for count in blocks]
        self.tensors: list[list[Slots]] = []  # Like the three lists above, this is indexed by `CacheKind`.
        self.stand_in_bytes = 0
        by_layer: dict[int, list[Slots]] = {}
        for cache in CacheKind:
            dtype = backend.state_dtype if cache is CacheKind.STATE else backend.dtype
            allocated: dict[Hashable, Slots] = {}
            self.tensors.append([])
            for index, (layer, shape, is_fp8, own_slots) in enumerate(_tensor_specs(spec, cache)):
                count = self.num_places[cache] * (own_slots or self.block_sizes[cache])
                key = (shape, is_fp8, index % len(KVCache._fields)) if is_stand_in else index
                if key not in allocated:
                    allocated[key] = _empty(backend, count, shape, FP8 if is_fp8 else dtype)
                self.tensors[cache].append(allocated[key])
                if layer is not None:
                    by_layer.setdefault(layer, []).append(allocated[key])
            if is_stand_in:
                self.stand_in_bytes += sum(x.nbytes for s in allocated.values() for x in s if x is not None)
        # Each layer attends to its part of one cache.
        owners = (index if x.kv_layer is None else x.kv_layer for index, x in enumerate(spec.attention))
        self.layers: list[KVCache | StateCache] = [
            StateCache(*(slots.data for slots in by_layer[index]))
            if spec.attention[index].source == "state"
            else KVCache(*by_layer[index])
            for index in owners
        ]

        self.head_layers: list[KVCache] = []  # Each layer of a draft head attends to one of these.
        self.head_states: Tensor | None = None
        if spec.head:
            owners = (len(spec.attention) if x.kv_layer is None else x.kv_layer for x in spec.head.attention)
            self.head_layers = [KVCache(*by_layer[index]) for index in owners]
            self.head_states = self.tensors[spec.head_state_cache][-1].data

        self.features = self.tensors[CacheKind.MEDIA]  # The encoder cache has one for each `FeatureSpec`.
        self.embeddings: Tensor | None = None  # This feature replaces the placeholder tokens' embeddings.
        self.additions: dict[int, Tensor] = {}  # These features are added to hidden states, by layer.
        for feature, slots in zip(spec.media.features if spec.media else (), self.features, strict=True):
            if feature.use == "replace":
                self.embeddings = slots.data
            elif feature.use == "add":
                self.additions[feature.layer] = slots.data

    def touch(self, blocks: NumBlocks) -> None:
        """Writes zeros to the first blocks of each cache, so that host memory really backs them.

        The operating system maps all unwritten pages to one page of zeros, which would make timed reads too
        fast.
        """
        for tensors, count, places in zip(self.tensors, blocks, self.num_places, strict=True):
            for slots in tensors:
                slots.data[: (1 + count) * len(slots.data) // places].zero_()


def _empty(backend: Backend, count: int, shape: tuple[int, ...], dtype: torch.dtype) -> Slots:
    return Slots(backend.zeros(count, *shape, dtype=dtype), backend.zeros(count, 1) if dtype is FP8 else None)
