"""What the scheduler asks of the runner, and what comes back. Plain data, cheap to send elsewhere."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpu_mm.media import MediaPiece
from hpu_mm.request import Adapter, TokenMask

NULL_BLOCK = 0  # never allocated: padding reads and writes it
NO_MEDIA = 0  # a slot of the null block
NO_ADAPTER = 0  # the slot of the base model
NO_TOKEN = -1


class EncodeWork(NamedTuple):
    key: bytes
    piece: MediaPiece
    blocks: Sequence[int]  # of the encoder cache, where its results go
    adapter_slot: int = NO_ADAPTER


class CrossView(NamedTuple):
    """The row's tokens `start` to `end`, counted within the chunk, attend to these blocks of media."""

    blocks: Sequence[int]
    start: int
    end: int


class Row(NamedTuple):
    """One sequence's share of a step."""

    sequence_id: int
    token_ids: Sequence[int]
    start: int  # tokens already in the cache
    block_table: Sequence[int]
    pending_token_index: int = 0  # if its token is still on the device: where in `last_token_ids`
    cross: Sequence[CrossView] = ()
    positions: Sequence[Sequence[int]] = ()  # [axes, tokens], where they are not the tokens' indices
    adapter_slot: int = NO_ADAPTER
    media_slots: Sequence[int] = ()  # for each token: the slot of the embedding that replaces it, or NO_MEDIA
    next_token_ids: Sequence[int] = ()  # for prompt logprobs: the token that follows each
    num_prompt_logprobs: int = 0

    @property
    def cross_start(self) -> int:
        """The first token that sees any media. Those before it skip the cross-attention layers."""
        return self.cross[0].start if self.cross else len(self.token_ids)


class StepPlan(NamedTuple):
    is_decode: bool  # one token a row; otherwise chunks of prompts, packed end to end
    rows: Sequence[Row]
    encode: Sequence[EncodeWork] = ()  # runs before the rows
    sampled_rows: Sequence[int] = ()  # those that reach the end of their sequence, and so get a token
    load_adapters: Sequence[tuple[int, Adapter]] = ()  # into these slots, before all else


class LogitBias(NamedTuple):
    """A request's own, and the ban on its stop tokens before `min_tokens`."""

    token_ids: Sequence[int] = ()
    shifts: Sequence[float] = ()


class History(NamedTuple):
    """The tokens that penalties count. It is sent once, and the device keeps the counts up to date."""

    prompt_ids: Sequence[int]
    output_ids: Sequence[int]


class SamplingRow(NamedTuple):
    """How to sample one token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # the only randomness, so that the batch cannot change the result
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    slot: int = 0  # with penalties: the sequence's row of the device's token counts
    new_token_id: int = NO_TOKEN  # to be counted there first
    history: History | None = None
    bias: LogitBias | None = None
    logprobs: int | None = None
    mask: TokenMask | None = None
    masked_logprobs: bool = False  # see `Request`
    returns_cross_attention: bool = False


class SampledToken(NamedTuple):
    """A token, with its log-probabilities and cross-attention weights if the step computed them."""

    token_id: int  # NO_TOKEN if the model computed NaN or huge values for the row
    logprob: float = 0.0
    rank: int = 0
    top_ids: Sequence[int] = ()
    top_logprobs: Sequence[float] = ()
    cross_attention: NDArray[np.float32] | None = None  # [alignment heads, media slots]


class StepOutput(NamedTuple):
    tokens: Sequence[SampledToken]  # for each of the step's `sampled_rows`
    prompt_logprobs: Mapping[int, Sequence[SampledToken]]  # by row, for each of its `next_token_ids`
