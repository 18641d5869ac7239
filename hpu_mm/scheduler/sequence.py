"""This module holds the scheduler's state for each completion of a request."""

import hashlib
from array import array

from hpu_mm.media import Media
from hpu_mm.outputs import FinishReason
from hpu_mm.request import Constraint, MediaSpan, Request
from hpu_mm.scheduler.look_ahead import Drafts
from hpu_mm.scheduler.sampling_state import SamplingState
from hpu_mm.step import NO_ADAPTER


class Sequence:
    """A sequence is one completion of a request, with its tokens so far and how many of them are computed.

    A request with `n` completions has `n` sequences. Only the scheduler advances a sequence.
    """

    def __init__(
        self,
        sequence_id: int,
        request: Request,
        seed: str,
        max_tokens: int,
        client: int = 0,
        scores_prompt: bool = False,
        constraint: Constraint | None = None,
    ) -> None:
        self.id = sequence_id
        self.request = request
        self.client = client  # This id names the client, whose sequences share a quota; see `QueuePolicy`.
        self.sampling = SamplingState(request, seed, constraint)
        self.max_length = len(request.token_ids) + max_tokens  # The limit counts prompt and output tokens.
        self.finish_reason: FinishReason | None = None

        # `token_ids` holds the prompt and then the output. Its last `num_placeholders` entries stand for
        # tokens whose steps have been scheduled but whose values are not known yet.
        self.token_ids = list(request.token_ids)
        self.num_placeholders = 0
        # This says where the device keeps the last placeholder's value; see `Row`.
        self.pending_token_index = 0
        self.drafts = Drafts()  # The step that is being run verifies these tokens.
        # This counts the tokens in the KV cache, including those of steps that are only scheduled.
        self.num_computed_tokens = 0
        # This counts the tokens found in the prefix cache at first admission.
        self.num_cached_tokens: int | None = None
        self.scores_prompt = scores_prompt  # This is true while prompt logprobs remain to be computed.
        self.is_decoding = False
        # This is True while the sequence's token mask is late. Decode steps skip the sequence meanwhile.
        self.awaits_token_mask = False
        self.awaits_vector = False  # This is True once the step that pools the sequence has been scheduled.
        self.last_step = 0  # This is the number of the latest step that included the sequence.
        self.num_preemptions = 0
        self.slot = 0  # While the sequence runs, it holds this one of the slots 1 to `max_num_seqs`.
        self.adapter_slot = NO_ADAPTER  # While the sequence runs, its LoRA adapter is in this slot.
        # This counts the requests with other adapters that overtook the sequence while it lacked a LoRA slot.
        self.times_overtaken = 0

        # Tokens that are not computed yet still read these media spans.
        self.active_spans: list[MediaSpan] = []
        self._block_hashes: list[bytes] = []
        self._hashed_version = 0

    @property
    def media(self) -> list[Media]:
        return [span.media for span in self.request.spans]

    @property
    def num_known_tokens(self) -> int:
        """Returns the number of tokens whose ids are known, which leaves out the placeholders."""
        return len(self.token_ids) - self.num_placeholders

    @property
    def num_output_tokens(self) -> int:
        return self.num_known_tokens - len(self.request.token_ids)

    def block_hash(self, index: int, block_size: int) -> bytes:
        """Returns the prefix cache key of the sequence's block at `index`.

        The hash is chained, so it covers everything that the block's keys and values depend on: the adapter,
        the cache salt, the version of the positions, and all tokens and media up to the block's end.
        """
        version = self.request.positions.version(len(self.token_ids)) if self.request.positions else 0
        if version != self._hashed_version:
            self._block_hashes.clear()
            self._hashed_version = version
        while len(self._block_hashes) <= index:
            start = len(self._block_hashes) * block_size
            parent = self._block_hashes[-1] if start else self._scope()
            self._block_hashes.append(self._chained(parent, start, start + block_size))
        return self._block_hashes[index]

    def prefix_hash(self, length: int, block_size: int) -> bytes:
        """Returns the prefix cache key of the first `length` tokens, which may end inside a block.

        At a block's end, the key is that block's hash.
        """
        blocks, rest = divmod(length, block_size)
        parent = self.block_hash(blocks - 1, block_size) if blocks else self._scope()
        # The count keeps the key apart from that of a longer prefix, whose token ids could spell a media key.
        return self._chained(b"%d/" % rest + parent, length - rest, length) if rest else parent

    def _scope(self) -> bytes:
        """Returns the start of the hash chain: the version of the positions, the adapter and the salt."""
        positions = self.request.positions
        return bytes([positions.version(len(self.token_ids)) if positions else 0]) + self.request.cache_scope

    def _chained(self, parent: bytes, start: int, end: int) -> bytes:
        """Returns the hash of `parent`, the tokens from `start` to `end`, and the media that starts there."""
        digest = hashlib.sha256(parent)
        digest.update(array("q", self.token_ids[start:end]))
        for span in self.request.spans:
            if start <= span.start < end:
                digest.update(span.start.to_bytes(8, "little") + span.media.key)
        return digest.digest()
