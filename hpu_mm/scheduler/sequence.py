"""One answer of one request, and how far it has come."""

import hashlib
from array import array

from hpu_mm.media import Media
from hpu_mm.outputs import FinishReason
from hpu_mm.request import MediaSpan, Request
from hpu_mm.scheduler.sampling_state import SamplingState
from hpu_mm.step import NO_ADAPTER, CrossView


class Sequence:
    def __init__(
        self,
        sequence_id: int,
        request: Request,
        seed: str,
        max_tokens: int,
        client: int = 0,
        scores_prompt: bool = False,
    ) -> None:
        self.id = sequence_id
        self.request = request
        self.client = client  # the sequences of one client are served in order, and clients share the slots
        self.sampling = SamplingState(request, seed)
        self.max_length = len(request.token_ids) + max_tokens
        self.finish_reason: FinishReason | None = None

        # The last `num_placeholders` stand for tokens that have been scheduled, and are not known yet.
        self.token_ids = list(request.token_ids)
        self.num_placeholders = 0
        self.pending_token_index = 0  # of the last one; see `Row`
        self.num_computed_tokens = 0  # with those of steps that have only been scheduled
        self.num_cached_tokens: int | None = None  # found in the prefix cache when it was first admitted
        self.scores_prompt = scores_prompt  # until the prompt is through
        self.is_decoding = False
        self.awaits_token_mask = False  # its grammar is late, so it sits out steps
        self.last_step = 0
        self.num_preemptions = 0
        self.slot = 0  # while it runs: which of the `max_num_seqs` places it has, from 1
        self.adapter_slot = NO_ADAPTER  # while it runs
        self.times_overtaken = 0  # by the users of other adapters, while it waited for a slot

        self.block_table: tuple[int, ...] = ()
        self.num_hashed_blocks = 0  # those that the prefix cache knows
        self.active_spans: list[MediaSpan] = []  # the media that tokens still to be computed read
        self.decode_views: list[CrossView] | None = None  # of `active_spans`, the same in every decode step
        self._block_hashes: list[bytes] = []
        self._hashed_version = 0

    @property
    def media(self) -> list[Media]:
        return [span.media for span in self.request.spans]

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_placeholders - len(self.request.token_ids)

    def block_hash(self, index: int, block_size: int) -> bytes:
        """A chained hash of what a block depends on: the cache scope, and all tokens and media so far."""
        version = self.request.positions.version(len(self.token_ids)) if self.request.positions else 0
        if version != self._hashed_version:
            self._block_hashes.clear()
            self._hashed_version = version
        while len(self._block_hashes) <= index:
            start = len(self._block_hashes) * block_size
            parent = self._block_hashes[-1] if start else bytes([version]) + self.request.cache_scope
            digest = hashlib.sha256(parent)
            digest.update(array("q", self.token_ids[start : start + block_size]))
            for span in self.request.spans:
                if start <= span.start < start + block_size:
                    digest.update(span.start.to_bytes(8, "little") + span.media.key)
            self._block_hashes.append(digest.digest())
        return self._block_hashes[index]
