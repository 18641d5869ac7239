"""These functions make room for a decode step's drafts, build the step that verifies them, and keep them.

Drafts take only free blocks, and give back what they do not fill, so they never cause a preemption. A draft
joins its sequence's tokens only once it is accepted. A rejected one therefore never enters the prefix cache
or slides a window, and the next step overwrites its slot.
"""

from collections import abc

from hpu_mm.scheduler.caches.coordinator import CacheCoordinator
from hpu_mm.scheduler.look_ahead import Drafts
from hpu_mm.scheduler.rows import decode_row
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.step import StepPlan


def make_room(sequence: Sequence, caches: CacheCoordinator, wanted: int) -> int:
    """Reserves slots for up to `wanted` drafts after the sequence's last token, and returns how many."""
    length = len(sequence.token_ids)
    count = min(wanted, sequence.max_length - length - 1)  # The step samples one token after the drafts.
    # A sequence is recomputed when its position encoding changes, so a plain step must reach that length.
    positions = sequence.request.positions
    while count and positions and positions.version(length + count + 1) != positions.version(length):
        count -= 1
    return caches.reserve(sequence, length + count) - length


def with_drafts(
    sequences: abc.Sequence[Sequence],
    drafts: abc.Sequence[abc.Sequence[int]],
    caches: CacheCoordinator,
    query_len: int,
) -> StepPlan:
    """Returns the step that verifies each sequence's drafts, or a plain decode step if none has any."""
    rows = [decode_row(sequence, caches, ids) for sequence, ids in zip(sequences, drafts, strict=True)]
    return StepPlan(is_decode=True, rows=rows, query_len=query_len if any(drafts) else 1)


def accept_drafts(sequence: Sequence, caches: CacheCoordinator, count: int) -> None:
    """Inserts the first `count` drafts before the sequence's placeholder as computed, and drops the rest."""
    sequence.token_ids[-1:-1] = sequence.drafts.token_ids[:count]
    sequence.drafts = Drafts()
    sequence.num_computed_tokens += count
    caches.release_spare(sequence, sequence.num_computed_tokens)
    caches.commit(sequence)
