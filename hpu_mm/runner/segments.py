"""This module splits a decoder's layers into the segments that are captured, and the regions that compile.

Consecutive self-attention layers, or consecutive cross-attention layers, form a segment. Each segment is
captured as a separate graph, and the segments pass their hidden states through one shared buffer. A graph
therefore depends on only one bucket, and a step without media skips the cross-attention segments. In a model
whose every token attends to media, all layers form one segment. Recurrent layers run with the self-attention
layers. Last layers that own no KV cache form a separate segment, the tail, which most prefill tokens skip.
"""

from collections.abc import Container, Mapping, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from torch import Tensor

from hpu_mm.backends.attention import KVCache
from hpu_mm.backends.delta_rule import StateCache, VerifyCache
from hpu_mm.models.protocol import DecoderLayer, Model
from hpu_mm.runner.caches import Caches
from hpu_mm.runner.tail import tail_start

LayerCache = KVCache | StateCache | VerifyCache


class Region(NamedTuple):
    """A region is the unit of compilation: usually one layer, or a whole segment if nothing is compiled."""

    layers: Sequence[DecoderLayer]
    # For each layer, this is the index of the region's first layer with an equal `AttentionSpec`. Such layers
    # share their attention masks and rotary embeddings.
    batch_indices: Sequence[int]
    # Each layer attends to this `CacheKind`, as a plain number because Dynamo cannot index with an enum.
    cache_kinds: Sequence[int]


class Segment(NamedTuple):
    """A segment is the unit of graph capture: consecutive layers whose shapes depend on the same bucket."""

    is_cross: bool
    is_tail: bool
    regions: list[Region]
    # The next three fields have a list for each region, with an entry for each of the region's layers.
    caches: list[Sequence[LayerCache]]
    additions: list[Sequence[Tensor | None]]  # These media features are added after each layer.
    query_buffers: list[Sequence[Tensor | None]]  # Each layer copies its queries here, for word timestamps.
    first_layers: list[int]  # This has the index of each region's first layer.


def _region_starts(layers: Sequence[int], size: int, taps: Container[int]) -> list[int]:
    """Returns the layers that start a region: one in every `size`, and those whose input a head reads."""
    return [layer for number, layer in enumerate(layers) if number % size == 0 or layer in taps]


def segments_of(
    model: Model,
    caches: Caches,
    query_buffers: Mapping[int, Tensor],
    compiles_regions: bool,
    layer_caches: Sequence[LayerCache],
) -> list[Segment]:
    """Splits the decoder's layers into segments, the units of graph capture, and those into regions.

    A region is the unit of compilation. With `compiles_regions` it has `ModelSpec.layers_per_region` layers,
    usually one, so that identical regions share a compiled recipe. Otherwise it is the whole segment.
    """
    specs = model.spec.attention
    is_fused = model.spec.fuses_cross_attention
    tail = tail_start(specs, caches.additions)
    taps = model.spec.head.taps if model.spec.head else ()
    # The first segment embeds, so it takes every token.
    segments = [Segment(False, False, [], [], [], [], [])]
    for (is_cross, is_tail), run in groupby(
        range(len(specs)), lambda i: (specs[i].source == "media" and not is_fused, i >= tail)
    ):
        if is_tail or segments[-1].is_cross != is_cross:
            segments.append(Segment(is_cross, is_tail, [], [], [], [], []))
        indices = list(run)
        size = model.spec.layers_per_region if compiles_regions else len(indices)
        for start, end in pairwise([*_region_starts(indices, size, taps), indices[-1] + 1]):
            part = slice(start, end)
            segments[-1].first_layers.append(start)
            batch_indices = [specs[part].index(spec) for spec in specs[part]]
            kinds = [int(model.spec.cache_of(spec)) for spec in specs[part]]
            segments[-1].regions.append(Region(model.decoder.layers[part], batch_indices, kinds))
            segments[-1].caches.append(layer_caches[part])
            segments[-1].additions.append([caches.additions.get(index) for index in range(len(specs))[part]])
            segments[-1].query_buffers.append([query_buffers.get(index) for index in range(len(specs))[part]])
    return segments
