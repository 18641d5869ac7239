"""The encoder stage runs the model's vision or audio encoder, and stores the outputs in the encoder cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hpu_mm.backends.attention import Slots
from hpu_mm.backends.base import Backend
from hpu_mm.backends.isolation import quarantine
from hpu_mm.bucketing.buckets import Bucket, Phase
from hpu_mm.models.protocol import Model
from hpu_mm.runner.caches import Caches
from hpu_mm.runner.graphs import Graphs
from hpu_mm.step import NULL_BLOCK, EncodeWork


class EncoderStage:
    """The encoder stage runs the encoder on some or all of a media item's tiles, padded to a bucket."""

    def __init__(
        self, model: Model, backend: Backend, caches: Caches, graphs: Graphs, captured: bool
    ) -> None:
        self._model = model
        self._upload = backend.upload
        self._kernels = backend.kernels
        self._caches = caches
        self._graphs = graphs
        self._captured = captured
        # Padded cross-attention reads other requests' keys too, so the cache must hold no NaN or huge value.
        self._quarantines = backend.pads and model.spec.has_cross_attention
        self._mask_region = backend.region(model.adapters.mask) if model.adapters else None
        self._store_region = backend.region(self._store)

    def __call__(self, work: EncodeWork) -> None:
        """Encodes the tiles of `work`, and writes each tile's output to its block of the encoder cache.

        The outputs of padding tiles go to the null block, which belongs to no media item.
        """
        tiles = work.piece.tiles
        bucket = self._graphs.fit(Bucket(Phase.ENCODER, (len(tiles),)))
        padding = bucket.shape[0] - len(tiles)
        tiles, labels = (_padded(array, padding) for array in (tiles, work.piece.labels))
        numbers = np.array(
            [work.adapter_slot, *work.blocks, *[NULL_BLOCK] * padding, *work.piece.info], np.int64
        )
        numbers = np.concatenate((numbers, labels.flatten()))
        run = self._graphs.get(bucket, bucket.shape, self._encode, self._captured)
        run(self._upload(tiles), self._upload(numbers), self._caches.features)

    def _encode(self, tiles: Tensor, numbers: Tensor, caches: list[Slots]) -> list[Slots]:
        """Runs the encoder on the device and stores its outputs. This function is what a graph captures.

        `numbers` packs the LoRA slot, each tile's block id, and the piece's `info` and `labels` into one
        upload.
        """
        assert self._model.encoder is not None
        adapters = self._mask_region(numbers[:1]) if self._mask_region else None
        blocks = numbers[1 : 1 + len(tiles)]
        info = numbers[1 + len(tiles) :]
        self._store_region(caches, blocks, self._model.encoder(tiles, info, adapters))
        return caches

    def _store(self, caches: list[Slots], blocks: Tensor, results: Sequence[Tensor]) -> None:
        """Writes each output of the encoder to `blocks` of the matching encoder cache tensor."""
        block_size = len(results[0]) // len(blocks)
        slots = (blocks[:, None] * block_size + torch.arange(block_size, device=blocks.device)).flatten()
        for cache, result in zip(caches, results, strict=True):
            cache.write(self._kernels, slots, quarantine(result) if self._quarantines else result)


def _padded(array: NDArray[Any], tiles: int) -> NDArray[Any]:
    """Returns the array with `tiles` more tiles of zeros. An empty array stays empty."""
    return np.concatenate((array, np.zeros((tiles, *array.shape[1:]), array.dtype))) if len(array) else array
