"""These tests compare the n-gram proposer with a search of the whole context."""

from hypothesis import given
from hypothesis import strategies as st

from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.speculation import ngram
from hpu_mm.speculation.ngram import NgramIndex, NgramProposer
from hpu_mm.speculation.proposer import DraftRequest
from tests.support.fake_device import make_request


def searched(tokens, lengths):
    for length in reversed(lengths):
        for follower in range(len(tokens) - 1, length - 1, -1):
            if tokens[follower - length : follower] == tokens[-length:]:
                return follower
    return None


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), max_size=12),
    st.integers(1, 4),
    st.integers(1, 4),
)
def test_the_index_finds_the_latest_longest_match(steps, shortest, count):
    lengths, tokens = range(shortest, shortest + count), []
    index = NgramIndex(lengths)
    for new_tokens in steps:
        tokens += new_tokens
        assert index.find([*tokens, 0], len(tokens)) == searched(tokens, lengths)  # The 0 is a placeholder.


def test_a_lookup_reads_a_bounded_number_of_tokens():
    class Counted(list):
        read = 0

        def __getitem__(self, part):
            found = super().__getitem__(part)
            self.read += len(found)
            return found

    tokens, index, reads = Counted([*range(50_000), *range(40_000, 40_030)]), NgramIndex(range(3, 6)), []
    for end in range(50_010, 50_030):
        tokens.read = 0
        found = index.find(tokens, end)
        reads.append(tokens.read)
    assert found == 40_029
    assert max(reads) < 5 * ngram._MAX_INDEXED_AT_ONCE
    assert reads[-1] < 25


def drafts_after(tokens, limit=5):
    sequence = Sequence(0, make_request(tokens, cross=False), "", 9)
    (drafts,) = NgramProposer(range(2, 4), vocab_size=9).propose([DraftRequest(sequence, None, limit)])
    return drafts


def test_the_drafts_follow_the_match():
    assert drafts_after([1, 2, 3, 4, 5, 6, 1, 2], limit=3) == [3, 4, 5]
    assert drafts_after([1, 2, 1, 2]) == [1, 2, 1, 2, 1]
    assert drafts_after([1, 2, 3, 9, 4, 1, 2]) == [3]  # The token 9 has no logit.
    assert drafts_after([1, 2, 3, 2]) == []
