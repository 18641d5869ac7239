"""The alignment stage computes the cross-attention weights from which word timestamps are derived.

A fused attention kernel returns no weights. So each cross-attention layer leaves its queries in a buffer, and
this stage multiplies the sampled tokens' queries with the cached keys again. The stage's graphs belong to the
sampler's buckets, and run only in steps where some row asks for the weights.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hpu_mm.backends.attention import KVCache
from hpu_mm.backends.base import Backend
from hpu_mm.bucketing.buckets import Bucket, Phase
from hpu_mm.runner.caches import Caches
from hpu_mm.runner.graphs import Graphs
from hpu_mm.spec import ModelSpec


class AlignmentStage:
    """The alignment stage recomputes the weights of the cross-attention heads that track the audio in time.

    Word timestamps are derived from these weights, which a fused attention kernel does not return.
    """

    def __init__(
        self, spec: ModelSpec, backend: Backend, caches: Caches, graphs: Graphs, query_len: int
    ) -> None:
        assert spec.media is not None
        self._backend = backend
        self._graphs = graphs
        self._block_size = spec.media.block_size
        buckets = graphs.buckets
        self.max_pending_bytes = (
            4 * buckets.max_size(Phase.SAMPLER, "batch") * len(spec.alignment_heads) * self._block_size
        )

        # Every cross-attention layer writes its queries, so that all layers share one compiled recipe. The
        # layers without an alignment head write to one spare buffer.
        layers = sorted({layer for layer, _ in spec.alignment_heads})
        attention = spec.attention[layers[0]]
        num_heads = attention.num_kv_heads
        tokens = max(
            buckets.max_size(Phase.PREFILL, "tokens"),
            buckets.max_size(Phase.DECODE, "batch"),
            buckets.max_size(Phase.VERIFY, "batch") * query_len,
        )
        spare, *buffers = (
            backend.zeros(tokens, num_heads, attention.head_dim, dtype=backend.activation_dtype)
            for _ in range(1 + len(layers))
        )
        by_layer = dict(zip(layers, buffers, strict=True))
        self.query_buffers = {
            index: by_layer.get(index, spare) for index, x in enumerate(spec.attention) if x.source == "media"
        }

        self._layers = []
        for layer in layers:
            cache = caches.layers[layer]
            assert isinstance(cache, KVCache)
            heads = torch.tensor([head for index, head in spec.alignment_heads if index == layer])
            is_local = (
                heads // num_heads == backend.group.rank
            )  # Each rank holds a contiguous range of heads.
            self._layers.append(
                (
                    by_layer[layer],
                    cache.keys,
                    backend.place(heads % num_heads, torch.int64),
                    backend.place(is_local[:, None], torch.float32),
                )
            )
        self._region = backend.region(self._weights)

    def __call__(self, bucket: Bucket, indices: Sequence[int], blocks: Sequence[int]) -> Tensor:
        """Returns the attention weights as [rows, alignment heads, encoder positions], on the device.

        Row i is the step's token at `indices[i]`, attending to the encoder cache block `blocks[i]`. Padding
        rows follow, up to the batch size of the sampler's `bucket`.
        """
        batch = bucket.shape[0]
        table = np.zeros((2, batch), np.int64)
        table[:, : len(indices)] = indices, blocks
        return self._graphs.get(bucket, ("alignment", batch), self._region)(self._backend.upload(table))

    def _weights(self, table: Tensor) -> Tensor:
        """Computes softmax(QK) for this rank's alignment heads, and all-reduces to get the other ranks'."""
        backend = self._backend
        weights = []
        for buffer, cache, heads, is_local in self._layers:
            queries = buffer.index_select(0, table[0]).index_select(1, heads).float()
            keys = cache.gather(backend.kernels, table[1], self._block_size, buffer.dtype)
            keys = keys.index_select(2, heads).float().permute(0, 2, 3, 1)
            scores = (queries[:, :, None] @ keys)[:, :, 0] * queries.shape[-1] ** -0.5
            weights.append(scores.softmax(-1) * is_local)
        joined = torch.cat(weights, 1)
        return joined if backend.group.size == 1 else backend.group.all_reduce(joined)
