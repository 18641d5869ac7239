"""The sampler stage runs the LM head and samples one token per sequence, on the device.

All per-sequence settings travel in one float32 table, so a step uploads only that and any token masks.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.backends.isolation import is_bounded
from hpu_mm.bucketing.buckets import Bucket, Phase, Shape
from hpu_mm.bucketing.shapes import sampler_shape
from hpu_mm.config import Limits
from hpu_mm.layers.sampler import (
    IN_PROMPT,
    NOT_ALLOWED,
    Settings,
    apply_bias,
    apply_penalties,
    sample,
    with_logprobs,
)
from hpu_mm.models.protocol import Model
from hpu_mm.runner.graphs import Graphs
from hpu_mm.step import NO_TOKEN, History, SampledToken, SamplingRow
from hpu_mm.utils.numbers import cdiv


class _Extras(NamedTuple):
    """These columns of the sampler's table say what each row is sampled from, and if its token is forced."""

    hidden_index: Any  # The token is sampled from this row of the forward pass's hidden states.
    adapter_slot: Any  # The LM head uses the adapter in this LoRA slot.
    forced_token_id: Any  # This token is scored in place of a sampled one, unless it is NO_TOKEN.


# The table has a row per sequence. Its columns hold the `Settings`, the `_Extras`, the arguments of the
# family's logits processor, the drafts that the penalties count, the logit bias (its token ids and then its
# shifts), and last the `logprob_token_ids`. In a verify step, the table has a row per token.
_EXTRAS_START = len(Settings._fields)
assert SamplingRow._fields[:_EXTRAS_START] == Settings._fields, "SamplingRow must start with Settings' fields"
_ARGUMENTS_START = _EXTRAS_START + len(_Extras._fields)
_PADDING = (*SamplingRow()[:_EXTRAS_START], *_Extras(0, 0, NO_TOKEN))


class PendingTokens(NamedTuple):
    """Pending tokens are a step's sampling results that are still on the device.

    They must be downloaded before the same bucket runs again, because its graph reuses the output tensor.
    """

    backend: Backend
    table: Tensor
    rows: int
    bucket: Bucket
    # This holds the indices of the rows that asked for cross-attention weights, and those rows' weights.
    cross_attention: tuple[Sequence[int], Tensor] | None = None

    def download(self) -> list[SampledToken]:
        """Waits for the device, and returns the token of each row that is not padding."""
        table = self.backend.download(self.table)[: self.rows]
        if table.shape[1] == 1:
            tokens = list(map(SampledToken, table[:, 0].int().tolist()))
        else:
            tokens = [_sampled_token(*row) for row in table.tolist()]
        if self.cross_attention:
            rows, weights = self.cross_attention
            for row, row_weights in zip(rows, self.backend.download(weights).numpy(), strict=False):
                tokens[row] = tokens[row]._replace(cross_attention=row_weights.copy())
        return tokens


def _sampled_token(token_id: float, logprob: float = 0.0, rank: float = 0, *top: float) -> SampledToken:
    """Builds a `SampledToken` from a row of floats. `top` holds the likeliest ids, then their logprobs."""
    half = len(top) // 2
    return SampledToken(int(token_id), logprob, int(rank), [int(token) for token in top[:half]], top[half:])


class SamplerStage:
    """The sampler stage turns hidden states into tokens and logprobs, with one graph per sampler bucket."""

    def __init__(self, model: Model, backend: Backend, graphs: Graphs, limits: Limits) -> None:
        self._decoder = model.decoder
        self._adapters = model.adapters
        self._vocab_size = model.spec.vocab_size
        self._drafts_start = _ARGUMENTS_START + model.spec.num_logits_processor_args
        self._max_drafts = limits.num_speculative_tokens
        self._bias_start = self._drafts_start + 2 * self._max_drafts
        self._backend = backend
        self._graphs = graphs
        self._bits = backend.place(2 ** torch.arange(8), torch.uint8)
        # The penalties need each sequence's token counts, by slot. Rows without penalties share slot 0.
        self._token_counts = backend.zeros(1 + limits.max_num_seqs, self._vocab_size, dtype=torch.float32)
        # The last step's tokens stay here, from index 1, so that the next decode step can start before the
        # host has downloaded them.
        max_rows = graphs.buckets.max_size(Phase.SAMPLER, "batch")
        self.last_token_ids = backend.zeros(1 + max_rows, dtype=torch.int64)
        self._sample_region = backend.region(self._sample)
        self._store_region = backend.region(_store_counts)

    @property
    def max_pending_bytes(self) -> int:
        """Returns the most device memory that one step's results hold while the next step runs."""
        return max(map(output_bytes, self._graphs.buckets.shapes[Phase.SAMPLER]))

    def __call__(
        self,
        hidden: Tensor,
        indices: Sequence[int],
        adapter_slots: Sequence[int],
        rows: Sequence[SamplingRow],
        forced: Sequence[int] = (),
    ) -> PendingTokens:
        """Launches sampling for each row, from the hidden state at the row's entry of `indices`.

        With `forced`, those tokens are scored in place of sampled ones, as for prompt logprobs. A row whose
        hidden state or logits are NaN or overflowing gets NO_TOKEN. On the device, the call also overwrites
        `last_token_ids`, and updates the token counts of the rows that have penalties.
        """
        bucket = self._graphs.fit(sampler_shape(rows, self._vocab_size))
        batch, method, logprobs, edits, masked = bucket.shape
        # Token ids up to 2**24 are exact in float32.
        bias_end = self._bias_start + 2 * edits
        table = np.zeros((batch, bias_end + max(0, logprobs - 1)), np.float32)
        table[:, :_ARGUMENTS_START] = _PADDING
        table[: len(rows), :_EXTRAS_START] = [row[:_EXTRAS_START] for row in rows]
        extras = _Extras(*table[: len(rows), _EXTRAS_START:_ARGUMENTS_START].T)
        extras.hidden_index[:] = indices
        extras.adapter_slot[:] = adapter_slots
        extras.forced_token_id[:] = forced or NO_TOKEN
        if edits:
            if self._max_drafts:
                self._fill_drafts(table[:, self._drafts_start : self._bias_start], rows)
            self._fill_bias(table[:, self._bias_start : bias_end], rows)
            for row in rows:
                if row.history:
                    self._store_history(bucket, row.slot, row.history)
        if logprobs > 1:
            table[:, bias_end:] = NO_TOKEN
            for index, row in enumerate(rows):
                if row.logprob_token_ids:
                    table[index, bias_end:][: len(row.logprob_token_ids)] = row.logprob_token_ids
        masks = None
        if masked:
            for index, row in enumerate(rows):
                if row.logits_processor_args:
                    table[index, _ARGUMENTS_START : self._drafts_start] = row.logits_processor_args
            masks = self._backend.upload(self._masks(rows, batch))

        graph = self._graphs.get(bucket, bucket.shape, partial(self._sample_region, method, logprobs))
        return PendingTokens(
            self._backend, graph(hidden, self._backend.upload(table), masks), len(rows), bucket
        )

    def _fill_drafts(self, columns: NDArray[np.float32], rows: Sequence[SamplingRow]) -> None:
        """Writes each row's accepted and then its unverified drafts into `columns`, padded with NO_TOKEN."""
        columns[:] = NO_TOKEN
        for entries, row in zip(columns, rows, strict=False):
            if row.accepted_ids or row.draft_ids:
                entries[: len(row.accepted_ids)] = row.accepted_ids
                entries[self._max_drafts :][: len(row.draft_ids)] = row.draft_ids

    def _fill_bias(self, columns: NDArray[np.float32], rows: Sequence[SamplingRow]) -> None:
        """Writes each row's logit bias into `columns`, padded with the token id just past the vocabulary."""
        width = columns.shape[1] // 2
        columns[:] = self._vocab_size
        for index, row in enumerate(rows):
            if row.bias:
                count = len(row.bias.token_ids)
                columns[index, :count] = row.bias.token_ids
                columns[index, width : width + count] = row.bias.shifts

    def _store_history(self, bucket: Bucket, slot: int, history: History) -> None:
        """Overwrites a slot's token counts on the device with those of a newly admitted sequence."""
        prompt_ids = np.array(history.prompt_ids, np.int64)
        counts = np.zeros(1 + self._vocab_size, np.float32)
        counts[0] = slot
        # An image placeholder token may lie beyond the vocabulary that has logits.
        counts[1 + prompt_ids[prompt_ids < self._vocab_size]] = IN_PROMPT
        np.add.at(counts[1:], np.array(history.output_ids, np.int64), 1)
        self._graphs.get(bucket, "history", self._store_region)(
            self._token_counts, self._backend.upload(counts)
        )

    def _masks(self, rows: Sequence[SamplingRow], batch: int) -> NDArray[np.uint8]:
        """Returns the packed token masks as [batch, bytes]. A row without a mask allows every token."""
        masks = np.full((batch, cdiv(self._vocab_size, 8)), 0xFF, np.uint8)
        for bits, row in zip(masks, rows, strict=False):
            if row.mask:
                bits[:] = np.frombuffer(row.mask.bits, np.uint8, len(bits))
        return masks

    def _sample(
        self, method: int, logprobs: int, hidden: Tensor, table: Tensor, masks: Tensor | None
    ) -> Tensor:
        """Runs the LM head, penalties, logit bias, token masks and sampling, as one graph on the device.

        Returns a float32 table with each row's token id, followed by its logprob, rank and top logprobs if
        `logprobs` is not 0. The sampled ids also go to `last_token_ids`, for the next decode step.
        """
        settings = Settings(*table[:, :_EXTRAS_START].split(1, 1))
        extras = _Extras(*table[:, _EXTRAS_START:_ARGUMENTS_START].split(1, 1))
        adapters = self._adapters.mask(extras.adapter_slot[:, 0].long()) if self._adapters else None
        hidden = hidden.index_select(0, extras.hidden_index[:, 0].long())
        raw_logits = self._decoder.logits(hidden, adapters)
        # The final norm turns an overflowing state into zeros, so finite logits alone prove nothing.
        is_sound = (is_bounded(hidden) & is_bounded(raw_logits))[:, None]

        logits = scored_logits = raw_logits
        top = max(0, logprobs - 1)
        bias_end = table.shape[1] - top
        if bias_end > self._bias_start:
            token_ids, shifts = table[:, self._bias_start : bias_end].chunk(2, 1)
            draft_ids = table[:, self._drafts_start : self._bias_start] if self._max_drafts else None
            logits = apply_penalties(logits, settings, self._token_counts, draft_ids)
            logits = apply_bias(logits, token_ids.long(), shifts)
        if masks is not None:
            allowed = (masks[:, :, None] & self._bits).flatten(1)[:, : self._vocab_size] > 0
            logits = torch.where(allowed, logits, NOT_ALLOWED)
            if self._drafts_start > _ARGUMENTS_START:
                arguments = table[:, _ARGUMENTS_START : self._drafts_start]
                logits = self._decoder.process_logits(logits, arguments)
                if logprobs:
                    scored_logits = self._decoder.logits_to_score(raw_logits, logits, arguments)
        tokens = torch.where(is_sound, sample(logits, settings, method, self._backend.kernels), 0.0)
        self.last_token_ids.index_copy_(
            0, torch.arange(1, 1 + len(tokens), device=tokens.device), tokens[:, 0].long()
        )
        if not logprobs:
            return torch.where(is_sound, tokens, NO_TOKEN)

        tokens = torch.where(extras.forced_token_id == NO_TOKEN, tokens, extras.forced_token_id)
        named_ids = table[:, bias_end:] if top else None
        return torch.where(is_sound, with_logprobs(tokens, scored_logits, top, named_ids), NO_TOKEN)


def output_bytes(shape: Shape) -> int:
    """Returns the size of a sampler bucket's result, which is the only memory that its graph keeps."""
    batch, _, logprobs, _, _ = shape
    return 4 * batch * (1 + 2 * logprobs)


def _store_counts(token_counts: Tensor, slot_and_counts: Tensor) -> Tensor:
    """Writes one row of `token_counts`, from a tensor that holds the slot and then the counts."""
    return token_counts.index_copy_(0, slot_and_counts[:1].long(), slot_and_counts[None, 1:])
