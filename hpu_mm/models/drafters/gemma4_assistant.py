"""This module implements Gemma 4's assistant, a narrow Gemma 4 of a few layers that drafts for a whole one.

The assistant's layers have only queries. Each attends to the KV cache of the target's last layer of its kind,
windowed or global, so the assistant has no cache and no prefill.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hpu_mm.backends.attention import KVCache
from hpu_mm.config import Limits
from hpu_mm.errors import ModelError
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.embedding import Head
from hpu_mm.layers.linear import Linear
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.configs import read_config
from hpu_mm.loading.quantization import read_quantization
from hpu_mm.loading.tensor_sources import TensorFiles
from hpu_mm.models.drafters.fit import misfit, require_divisible, require_equal
from hpu_mm.models.drafters.protocol import DraftHead, HeadFamily
from hpu_mm.models.gemma4.config import SINCE, Gemma4Config
from hpu_mm.models.gemma4.text import Gemma4Decoder, Gemma4Layer
from hpu_mm.models.protocol import Decoder
from hpu_mm.spec import AttentionSpec, HeadSpec, ModelSpec


class AssistantConfig(Gemma4Config):
    """The assistant's config adds the target's width and the token clusters to Gemma 4's options."""

    def __init__(self, config: Any) -> None:
        super().__init__(config.text_config, config.tie_word_embeddings)
        self.kinds: list[str] = config.text_config.layer_types
        self.target_size: int = config.backbone_hidden_size
        self.num_clusters: int = config.num_centroids if config.use_ordered_embeddings else 0
        self.top_clusters: int = config.centroid_intermediate_top_k
        if config.use_ordered_embeddings and not (
            0 < self.top_clusters <= self.num_clusters and self.vocab_size % self.num_clusters == 0
        ):
            raise ModelError(
                f"the assistant's config scores {self.top_clusters} of {self.num_clusters} equal clusters of "
                f"{self.vocab_size} tokens, which is not possible; restore config.json"
            )

    def _attention_specs(self, kinds: list[str], by_layer: list[Any]) -> list[AttentionSpec]:
        """Returns each layer's sizes. The target's layer whose cache it reads decides all else."""
        return [AttentionSpec("self", x.num_key_value_heads, x.head_dim) for x in by_layer]


class ClusteredHead:
    """This LM head ranks clusters of tokens by their centroids, and scores only the best clusters' tokens.

    The E sizes so read 1/64 of the matrix for a row. Every rank holds the matrix whole, as it is narrow.
    """

    def __init__(self, weights: Weights, matrix: Tensor, config: AssistantConfig) -> None:
        """Loads the clusters from `weights`. `matrix` has a row for each token, and is on the host."""
        backend = weights.backend
        vocab_size, width = matrix.shape
        in_order = torch.arange(vocab_size)
        ordering = weights.source.read_integers(f"{weights.prefix}token_ordering", vocab_size)
        if ordering is None:
            ordering = in_order
        elif not ordering.sort().values.equal(in_order):
            raise ModelError(
                "the assistant's tensor token_ordering does not list each token once; download the file again"
            )
        centroids = weights.at("centroids")
        self.centroids = Linear.of(centroids, centroids.read("weight", config.num_clusters, width))
        # Each cluster is one row of these two tables, so that a few contiguous reads fetch the best ones.
        self.token_ids = backend.place(ordering.view(config.num_clusters, -1), torch.int64)
        self.embeddings = backend.place(matrix[ordering].view(config.num_clusters, -1), backend.dtype)
        self.top_clusters = config.top_clusters
        self.vocab_size = vocab_size

    def __call__(self, hidden: Tensor, adapters: AdapterMask) -> Tensor:
        rows, width = hidden.shape
        best = self.centroids(hidden, adapters).topk(self.top_clusters).indices.flatten()
        embeddings = self.embeddings.index_select(0, best).view(rows, -1, width).to(hidden.dtype)
        scores = (embeddings @ hidden[:, :, None]).view(rows, -1)
        logits = scores.new_zeros(rows, self.vocab_size) - torch.inf
        return logits.scatter_(1, self.token_ids.index_select(0, best).view(rows, -1), scores)


class AssistantHead(DraftHead):
    """The assistant projects a pair down to its own width, and its result back up to the next state."""

    def __init__(
        self, weights: Weights, config: AssistantConfig, target: Gemma4Decoder, spec: HeadSpec
    ) -> None:
        width = config.hidden_size
        trunk = weights.at("model")
        self.target = target
        self.pre_projection = Linear.load(weights, 2 * config.target_size, {"pre_projection": width})
        self.layers = [
            Gemma4Layer(trunk.at(f"layers.{i}"), config, x, i) for i, x in enumerate(spec.attention)
        ]
        self.attention = [layer.attn for layer in self.layers]
        self.rotary_tables = target.rotary_tables  # The queries must turn as the target's keys have turned.
        self.norm = config.norm(trunk.at("norm"), width)
        self.post_projection = Linear.load(weights, width, {"post_projection": config.target_size})
        # The assistant's `embed_tokens` embeds nothing. It is only the matrix to which the LM head is tied.
        head, table = weights.at("lm_head"), trunk.at("embed_tokens")
        if config.tied and not head.is_untied_from(table):
            head = table
        self.lm_head: Head | ClusteredHead
        if config.num_clusters:
            matrix = head.read("weight", config.vocab_size, width)
            self.lm_head = ClusteredHead(weights.at("masked_embedding"), matrix, config)
        else:
            self.lm_head = Head(head, config.vocab_size, width)

    def states(self, tapped: Sequence[Tensor]) -> Tensor:
        return self.target.norm(tapped[0])

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.target.embed_tokens(token_ids) * self.target.embedding_scale

    def forward(
        self, states: Tensor, embeddings: Tensor, batches: Sequence[ForwardBatch], caches: Sequence[KVCache]
    ) -> tuple[Tensor, Tensor]:
        hidden = self.pre_projection(torch.cat((embeddings, states), 1), None)
        for layer, batch, cache in zip(self.layers, batches, caches, strict=True):
            hidden = layer.forward(hidden, batch, cache)
        hidden = self.norm(hidden)
        return hidden, self.post_projection(hidden, None)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden, None)


class Gemma4Assistant(HeadFamily):
    """This family loads the assistants of every size of Gemma 4."""

    unused_tensors = r"^model\.embed_tokens\."  # An untied assistant never reads its embedding.

    def __init__(self, checkpoint: Checkpoint, target: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._target = target
        config = read_config(checkpoint, SINCE)
        if config.text_config is None:
            raise ModelError(f"the config.json of {checkpoint.name} has no text_config; restore the file")
        self._config = AssistantConfig(config)
        self._format = read_quantization(checkpoint)
        self._target_kinds: list[str] = read_config(target, SINCE).get_text_config().layer_types

    def describe(self, target: ModelSpec, ranks: int) -> HeadSpec:
        config, pair = self._config, (self._checkpoint, self._target)
        require_equal(*pair, "hidden size", config.target_size, target.hidden_size)
        require_equal(*pair, "vocabulary", config.vocab_size, target.vocab_size)
        target_layers = enumerate(zip(self._target_kinds, target.attention, strict=True))
        owners = {kind: index for index, (kind, layer) in target_layers if layer.kv_layer is None}
        layers = []
        for kind, own in zip(config.kinds, config.attention, strict=True):
            if kind not in owners:
                raise misfit(*pair, f"it reads the cache of a {kind} layer, and the model has none")
            shared = target.attention[owners[kind]]
            require_divisible(self._checkpoint, ranks, config.num_heads, own.num_kv_heads)
            require_equal(*pair, f"{kind} head size", own.head_dim, shared.head_dim)
            own_heads = own.sharded(ranks).num_kv_heads
            require_equal(*pair, f"per-rank count of {kind} KV heads", own_heads, shared.num_kv_heads)
            layers.append(replace(shared, kv_layer=owners[kind]))
        taps = (len(target.attention),)
        return HeadSpec(taps, target.hidden_size, tuple(layers), output_size=self._config.hidden_size)

    def tensor_files(self, widened_dtype: torch.dtype) -> TensorFiles:
        return TensorFiles(self._checkpoint.weight_files(), self._format, widened_dtype)

    def load(self, weights: Weights, target: Decoder, spec: HeadSpec, limits: Limits) -> DraftHead:
        assert isinstance(target, Gemma4Decoder)
        return AssistantHead(weights, self._config, target, spec)
