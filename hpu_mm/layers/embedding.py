"""This module holds the token embedding and the LM head, which tensor parallelism splits by vocabulary."""

import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.kernels import MAX_TENSOR_BYTES
from hpu_mm.layers.linear import Linear
from hpu_mm.layers.lora import AdapterMask, Part
from hpu_mm.layers.quant.base import DenseWeight
from hpu_mm.layers.weights import Split, Weights
from hpu_mm.utils.numbers import cdiv


def _load_table(weights: Weights, tokens: int, width: int) -> Tensor:
    """Reads this rank's rows of a [tokens, width] matrix, and places them on the device."""
    return weights.backend.place(weights.read("weight", Split(tokens), width), weights.backend.dtype)


class Embedding:
    """This token embedding is split across ranks by vocabulary.

    Each rank looks up the tokens in its shard, and an all-reduce adds the results.
    """

    def __init__(self, weights: Weights, tokens: int, width: int) -> None:
        self.group = weights.backend.group
        self.dtype = weights.backend.activation_dtype
        self.share = Split(tokens).share(self.group.rank, self.group.size)
        self._load(weights, tokens, width)

    def __call__(self, token_ids: Tensor) -> Tensor:
        if self.group.size == 1:
            return self._look_up(token_ids).to(self.dtype)
        rows = token_ids - self.share.start
        local_rows = rows.clamp(0, len(self.share) - 1)
        return self.group.all_reduce(self._look_up(local_rows).to(self.dtype) * (local_rows == rows)[:, None])

    def _load(self, weights: Weights, tokens: int, width: int) -> None:
        self.table = _load_table(weights, tokens, width)

    def _look_up(self, rows: Tensor) -> Tensor:
        return self.table.index_select(0, rows)


class WideEmbedding(Embedding):
    """This embedding is stored in strips of columns, so that no tensor is larger than `MAX_TENSOR_BYTES`.

    No LM head can be tied to it.
    """

    def _load(self, weights: Weights, tokens: int, width: int) -> None:
        backend = weights.backend
        columns = MAX_TENSOR_BYTES // (len(self.share) * backend.dtype.itemsize)
        strips = weights.read("weight", Split(tokens), width).chunk(cdiv(width, columns), 1)
        self.strips = [backend.place(strip, backend.dtype) for strip in strips]

    def _look_up(self, rows: Tensor) -> Tensor:
        return torch.cat([strip.index_select(0, rows) for strip in self.strips], 1)


class Head:
    """The LM head turns hidden states into logits, and is split across ranks by vocabulary.

    With `tied_to`, the head shares that embedding's matrix.
    """

    def __init__(
        self, weights: Weights, vocab_size: int, width: int, tied_to: Embedding | None = None
    ) -> None:
        backend = weights.backend
        matrix = tied_to.table if tied_to else _load_table(weights, vocab_size, width)
        part = Part(weights.name, Split(vocab_size), width)
        self.linear = Linear(weights, [part], matrix.shape, DenseWeight(backend, matrix))
        self.group = backend.group
        self.vocab_size = vocab_size

    def __call__(self, hidden: Tensor, adapters: AdapterMask) -> Tensor:
        """Returns the whole vocabulary's logits on every rank, so that all ranks sample the same token."""
        return self.group.all_gather(self.linear(hidden, adapters))[:, : self.vocab_size]


class LabelHead(Head):
    """A pooling model's LM head has only the rows of `Weights.label_ids`, of which an embedder has none.

    Every rank holds those rows in float32, because a score is a small difference of two large logits.
    """

    def __init__(self, weights: Weights, vocab_size: int, width: int) -> None:
        """Reads the rows from `weights`, which is the view of the LM head or of a tied embedding."""
        name, source = f"{weights.prefix}weight", weights.source
        rows = [source.read(name, (vocab_size, width), (slice(x, x + 1),)) for x in weights.label_ids or ()]
        if rows:
            source.elements_read.setdefault(name, len(rows) * width)
            self.rows = weights.backend.place(torch.cat(rows), torch.float32)

    def __call__(self, hidden: Tensor, adapters: AdapterMask) -> Tensor:
        """Returns the logit of each label, in the order of `Weights.label_ids`."""
        return functional.linear(hidden.float(), self.rows)
