"""These functions build the `Row` that tells the runner which tokens of a sequence to compute in a step."""

from bisect import bisect_left
from collections import abc

from hpu_mm.scheduler.caches.coordinator import CacheCoordinator
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.step import NO_MEDIA, CrossView, Row, RowState

_NO_STATE = RowState()


def decode_row(sequence: Sequence, caches: CacheCoordinator, draft_ids: abc.Sequence[int] = ()) -> Row:
    """Returns the row that computes the sequence's last token in a decode step, and then any drafts."""
    start = sequence.num_computed_tokens
    end = start + 1 + len(draft_ids)
    views = caches.media.decode_views(sequence) if sequence.active_spans else ()
    positions = sequence.request.positions
    return Row(
        sequence.id,
        [sequence.token_ids[start], *draft_ids],
        start,
        caches.kv.block_table(sequence),
        sequence.pending_token_index,
        [view._replace(end=end - start) for view in views] if draft_ids else views,
        positions.get(start, end, end) if positions else (),
        sequence.adapter_slot,
        window_table=caches.window.block_table(sequence) if caches.window else (),
        state=caches.states.row_state(sequence) if caches.states else _NO_STATE,
    )


def prefill_row(sequence: Sequence, num_tokens: int, caches: CacheCoordinator, media_block_size: int) -> Row:
    """Returns the row that computes the sequence's next `num_tokens` tokens in a prefill step.

    The row also says where in the encoder cache the chunk's media is: as blocks to cross-attend to, or as the
    slots of the embeddings that replace placeholder tokens.
    """
    start = sequence.num_computed_tokens
    end = start + num_tokens
    cross: list[CrossView] = []
    media_slots: list[int] = []
    runs: list[range] = []
    for span in sequence.active_spans:
        if span.start >= end:
            break
        blocks = caches.media.cache.blocks(span.media)
        if not span.positions:
            cross.append(CrossView(blocks, max(span.start, start) - start, min(span.end, end) - start))
            continue
        runs += (
            range(run.start - start, run.stop - start)
            for run in span.bidirectional_runs
            if start <= run.start and run.stop <= end
        )
        media_slots = media_slots or [NO_MEDIA] * num_tokens
        for index in range(bisect_left(span.positions, start), bisect_left(span.positions, end)):
            block, offset = divmod(span.media.slots[index], media_block_size)
            media_slots[span.positions[index] - start] = blocks[block] * media_block_size + offset
    positions = sequence.request.positions
    before = positions.get(start - 1, start, len(sequence.token_ids)) if positions and start else ()
    return Row(
        sequence_id=sequence.id,
        token_ids=sequence.token_ids[start:end],
        start=start,
        block_table=caches.kv.block_table(sequence),
        window_table=caches.window.block_table(sequence) if caches.window else (),
        state=caches.states.row_state(sequence) if caches.states else _NO_STATE,
        cross=cross,
        positions=positions.get(start, end, len(sequence.token_ids)) if positions else (),
        position_before=[axis[0] for axis in before],
        adapter_slot=sequence.adapter_slot,
        media_slots=media_slots,
        bidirectional_runs=runs,
        next_token_ids=sequence.token_ids[start + 1 : end + 1] if sequence.scores_prompt else (),
        num_prompt_logprobs=sequence.request.params.prompt_logprobs or 0,
    )
