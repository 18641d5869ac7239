"""These types describe one step: what the scheduler asks the runner to compute, and what comes back.

All are plain data without device tensors, so they are cheap to send to a worker in another process.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpu_mm.media import MediaPiece
from hpu_mm.request import Adapter, TokenMask
from hpu_mm.spec import CacheKind

NULL_BLOCK = 0  # This cache block is never allocated, so padding can read and write it.
NO_MEDIA = 0  # This encoder cache slot, in the null block, marks a token that no media embedding replaces.
NO_ADAPTER = 0  # This LoRA slot stands for the base model.
NO_TOKEN = -1
MAX_ROW_SNAPSHOTS = 3


class EncodeWork(NamedTuple):
    """An `EncodeWork` asks for one piece of a media item to be encoded into these cache blocks."""

    key: bytes  # The content hash of the whole media item.
    piece: MediaPiece
    blocks: Sequence[int]  # The encoder cache block for each tile of the piece.
    adapter_slot: int = NO_ADAPTER
    # A large piece is encoded in `parts` steps, each of which runs a part of the encoder's layers.
    part: int = 0
    parts: int = 1


class BlockCopy(NamedTuple):
    """A `BlockCopy` duplicates one block of a cache, for a sequence that cannot share it with another."""

    cache: CacheKind
    source: int
    target: int


class CrossView(NamedTuple):
    """A `CrossView` names a range of a row's tokens, and the encoder cache blocks that they cross-attend to.

    `start` and `end` count from the row's first token in this step, and `end` is exclusive.
    """

    blocks: Sequence[int]
    start: int
    end: int


class Snapshot(NamedTuple):
    """A `Snapshot` asks for the recurrent state after a row's first `tokens` tokens, at least one."""

    tokens: int
    block: int


class RowState(NamedTuple):
    """A `RowState` names the blocks of the state cache that a row reads and writes.

    Several rows may start from one block, but a block that a row writes must be no other row's.
    """

    source: int = NULL_BLOCK  # The row starts from this state. In prefill, the null block stands for zeros.
    block: int = NULL_BLOCK  # This block gets the state after the row's last token.
    snapshots: Sequence[Snapshot] = ()  # Only a prefill row has any, and at most `MAX_ROW_SNAPSHOTS`.
    # The state holds this decode row's token already, so the row gives the same output and does not advance.
    is_repeat: bool = False


class Row(NamedTuple):
    """A row is one sequence's part of a step: a chunk of its prompt in prefill, or one token in decode.

    In a step that verifies drafts, the row's token is followed by its drafts, if it has any.
    """

    sequence_id: int
    token_ids: Sequence[int]
    start: int  # The number of the sequence's tokens that are already in the KV cache.
    # The ids of the sequence's KV blocks, in token order. A block that has left a window is the null block.
    block_table: Sequence[int]
    # If the host has not read the row's token yet, this is the token's index in the device's
    # `last_token_ids`, and `token_ids` holds a placeholder. The index is 0 if the token is known.
    pending_token_index: int = 0
    cross: Sequence[CrossView] = ()  # The media that the row's tokens cross-attend to.
    # These are the position ids as [axes, tokens], as for M-RoPE, or empty if they are the tokens' indices.
    positions: Sequence[Sequence[int]] = ()
    adapter_slot: int = NO_ADAPTER
    # For each token, this holds the encoder cache slot of the embedding that replaces it, or NO_MEDIA.
    media_slots: Sequence[int] = ()
    # In a layer with `bidirectional_media`, the tokens in each of these ranges all attend to each other. The
    # ranges count from the row's first token.
    bidirectional_runs: Sequence[range] = ()
    next_token_ids: Sequence[int] = ()  # For prompt logprobs, this holds the token that follows each token.
    num_prompt_logprobs: int = 0  # How many top logprobs to return for each prompt token.
    window_table: Sequence[
        int
    ] = ()  # This is like `block_table`, for the model's window cache if it has one.
    state: RowState = RowState()
    # A prefill row with `positions` gives those of the token before it here, which a draft head needs.
    position_before: Sequence[int] = ()

    @property
    def cross_start(self) -> int:
        """Returns the index of the row's first token that attends to media, or the row's length if none does.

        The tokens before that index skip the cross-attention layers.
        """
        return self.cross[0].start if self.cross else len(self.token_ids)


class StepPlan(NamedTuple):
    """A `StepPlan` tells the runner which adapters to load, which media to encode and which rows to run."""

    is_decode: bool  # A decode step continues answers. A prefill step packs prompt chunks end to end.
    rows: Sequence[Row]
    encode: Sequence[EncodeWork] = ()  # These pieces are encoded before the rows.
    # These are the indices of the rows that reach the end of their sequence, and so sample a token or
    # are pooled.
    sampled_rows: Sequence[int] = ()
    load_adapters: Sequence[tuple[int, Adapter]] = ()  # These (LoRA slot, adapter) pairs are loaded first.
    block_copies: Sequence[BlockCopy] = ()  # These copies run before the step writes to any cache.
    # A decode row has at most this many tokens: one, or `num_speculative_tokens` + 1 in a verify step. A
    # verify step samples after every token of every row, and has no pending token and no repeated row.
    query_len: int = 1

    @property
    def has_drafts(self) -> bool:
        return self.query_len > 1

    def kept_tokens(self, tokens: "Sequence[SampledToken]") -> "list[Sequence[SampledToken]]":
        """Returns the tokens that each sampled row keeps, given all the tokens that the step sampled.

        A row keeps its samples up to the first that differs from its draft. Each kept token was thus sampled
        after the right tokens and with its own uniform number, exactly as it would be without drafts.
        """
        if not self.has_drafts:
            return [(token,) for token in tokens]
        kept = []
        start = 0
        for row in self.rows:
            count = 1
            while count < len(row.token_ids) and tokens[start + count - 1].token_id == row.token_ids[count]:
                count += 1
            kept.append(tokens[start : start + count])
            start += len(row.token_ids)
        return kept


class LogitBias(NamedTuple):
    """A `LogitBias` shifts some tokens' logits, for `logit_bias` and the stop token bans of `min_tokens`."""

    token_ids: Sequence[int] = ()
    shifts: Sequence[float] = ()


class History(NamedTuple):
    """A `History` lists the tokens that a sequence's repetition, presence and frequency penalties count.

    The history is sent once after each admission. From then on, the device keeps the counts up to date.
    """

    prompt_ids: Sequence[int]
    output_ids: Sequence[int]


class SamplingRow(NamedTuple):
    """A `SamplingRow` holds the parameters and state that the sampler needs for one sequence's next token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    # This number in [0, 1) is the draw's only randomness, so the rest of the batch cannot change the draw.
    uniform: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    slot: int = 0  # The sequence's row in the device's token counts, or 0 if it has no penalties.
    new_token_id: int = NO_TOKEN  # The sequence's latest token, to add to those counts before sampling.
    history: History | None = None
    bias: LogitBias | None = None
    logprobs: int | None = None
    mask: TokenMask | None = None
    # The request passes these numbers to its model family's `Decoder.process_logits`.
    logits_processor_args: tuple[float, ...] = ()
    returns_cross_attention: bool = False
    # These drafts were accepted before `new_token_id`, and are added to the device's token counts with it.
    accepted_ids: Sequence[int] = ()
    # These drafts come before the row's position. The penalties count them, but the device's counts do not
    # take them, because they may be rejected.
    draft_ids: Sequence[int] = ()
    logprob_token_ids: Sequence[int] = ()  # These tokens are scored in place of the likeliest ones.


class SampledToken(NamedTuple):
    """A `SampledToken` holds a token's id, and any logprobs and cross-attention weights computed for it."""

    token_id: int  # This is NO_TOKEN if the model computed NaN or overflowing values for the row.
    logprob: float = 0.0
    rank: int = 0
    top_ids: Sequence[int] = ()
    top_logprobs: Sequence[float] = ()
    cross_attention: NDArray[np.float32] | None = None  # [alignment heads, media slots]


class StepOutput(NamedTuple):
    """A `StepOutput` holds the results of one step, which the runner sends back to the scheduler."""

    # This has a token for each of the step's `sampled_rows`, or in a verify step for each token of each row.
    tokens: Sequence[SampledToken]
    # This maps a row's index to the logprobs of each of the row's `next_token_ids`.
    prompt_logprobs: Mapping[int, Sequence[SampledToken]]
    # A pooling model has no tokens, but the pooler's output for each of `sampled_rows`. An entry is None if
    # the model computed NaN or overflowing values for the row.
    pooled: Sequence[NDArray[np.float32] | None] = ()
