"""This module implements the pooler, which turns a prompt's last hidden state into a vector or a score."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.layers.weights import Weights
from hpu_mm.loading.pooling import Dense, Pooling
from hpu_mm.loading.tensor_sources import TensorFiles

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "ReLU": functional.relu,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
    "Sigmoid": torch.sigmoid,
}


class _DenseLayer:
    """This layer runs a Dense module of sentence-transformers in float32. Every rank holds all of it."""

    def __init__(self, weights: Weights, dense: Dense) -> None:
        # The module has a file of its own, and its tensors have the same names as any other module's.
        source = TensorFiles([dense.weights]) if weights.source.is_checkpoint else type(weights.source)()
        linear = replace(weights, source=source).at("linear")
        place = weights.backend.place
        self.weight = place(linear.read("weight", dense.out_features, dense.in_features), torch.float32)
        self.bias = place(linear.read("bias", dense.out_features), torch.float32) if dense.has_bias else None
        source.require_all_read("(?!)")
        self.nbytes = 4 * sum(source.elements_read.values())
        self.activate = _ACTIVATIONS[dense.activation]

    def __call__(self, x: Tensor) -> Tensor:
        return self.activate(functional.linear(x, self.weight, self.bias))


class Pooler:
    """A pooler computes an embedder's whole vector or a reranker's raw score, in float32.

    What a request can change is left to the host: the vector's length, its normalization and the sigmoid.
    """

    def __init__(self, weights: Weights, pooling: Pooling, finish: Callable[[Tensor], Tensor]) -> None:
        """`finish` is the decoder's final norm, or for a reranker gives the logits of `label_ids`."""
        self.width = pooling.width
        self._finish = finish
        self._subtracts = pooling.false_token_id is not None
        self._dense = [_DenseLayer(weights, dense) for dense in pooling.dense]
        self.nbytes = sum(layer.nbytes for layer in self._dense)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Returns [rows, `width`] values for the last layer's hidden states of the prompts' last tokens."""
        x = self._finish(hidden).float()
        for layer in self._dense:
            x = layer(x)
        return x[:, :1] - x[:, 1:] if self._subtracts else x


def label_ids(pooling: Pooling) -> tuple[int, ...]:
    """Returns the tokens whose logits the pooler needs: a reranker's true and false token, or none."""
    return tuple(token for token in (pooling.true_token_id, pooling.false_token_id) if token is not None)
