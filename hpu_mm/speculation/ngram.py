"""The n-gram proposer drafts by prompt lookup: it copies what followed the latest tokens the last time."""

from collections import abc
from itertools import count, takewhile

from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.speculation.proposer import DraftRequest, Proposer

# One lookup indexes at most this many n-grams, so that a long prompt stalls no step. The rest follow later.
_MAX_INDEXED_AT_ONCE = 2**14


class NgramIndex:
    """An n-gram index finds the latest earlier occurrence of the end of a growing list of tokens.

    Each token is indexed once, so a lookup takes the same time however long the list is.
    """

    def __init__(self, lengths: range) -> None:
        # For each n, longest first, this maps the hash of an n-gram to the index of the token after it. A
        # hash takes less memory than the n-gram, and a collision only makes a wrong draft.
        self._followers: dict[int, dict[int, int]] = {length: {} for length in reversed(lengths)}
        self._num_indexed = 0  # The n-grams before each of this many leading tokens are indexed.

    def find(self, token_ids: list[int], end: int) -> int | None:
        """Returns the index of the token that followed the longest repeated suffix of `token_ids[:end]`."""
        self._index(token_ids, min(end, self._num_indexed + _MAX_INDEXED_AT_ONCE // len(self._followers)))
        for length, followers in self._followers.items():
            if length < end and (follower := followers.get(hash(tuple(token_ids[end - length : end])))):
                return follower
        return None

    def _index(self, token_ids: list[int], end: int) -> None:
        for length, followers in self._followers.items():
            if (start := max(self._num_indexed, length)) < end:
                columns = (token_ids[start - back : end - back] for back in range(length, 0, -1))
                followers.update(zip(map(hash, zip(*columns, strict=True)), count(start)))
        self._num_indexed = end


class NgramProposer(Proposer):
    """This proposer looks for each sequence's latest tokens in its own prompt and answer."""

    def __init__(self, lengths: range, vocab_size: int) -> None:
        self._lengths = lengths
        self._vocab_size = vocab_size
        self._indexes: dict[int, NgramIndex] = {}  # The keys are sequence ids.

    def propose(self, requests: abc.Sequence[DraftRequest]) -> list[list[int]]:
        return [self._continuation(request.sequence, request.limit) for request in requests]

    def has_guess(self, sequence: Sequence) -> bool:
        return self._find(sequence) is not None

    def forget(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence.id, None)

    def clear(self) -> None:
        self._indexes.clear()

    def _find(self, sequence: Sequence) -> int | None:
        if (index := self._indexes.get(sequence.id)) is None:
            index = self._indexes[sequence.id] = NgramIndex(self._lengths)
        return index.find(sequence.token_ids, sequence.num_known_tokens)

    def _continuation(self, sequence: Sequence, limit: int) -> list[int]:
        """Returns the tokens after the match. A match near the end is a loop, so its tokens repeat."""
        if (start := self._find(sequence)) is None:
            return []
        period = len(sequence.token_ids) - start
        drafts = (sequence.token_ids[start + offset % period] for offset in range(limit))
        # A prompt's image token may lie beyond the vocabulary that has logits, and so is never sampled.
        return list(takewhile(self._vocab_size.__gt__, drafts))
