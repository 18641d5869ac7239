"""A shadow is a draft model's copy of one of the target's sequences, with blocks in the drafter's caches.

A shadow's `token_ids` holds only tokens that the target has accepted. Drafts are computed in the slots after
them, and count as computed only once the target has produced the same tokens. A rejected draft therefore
never enters the drafter's prefix cache or slides a window. A recurrent state cannot be rewound, so each token
of a round writes a spare state, and the shadow later keeps the one after its last accepted token.
"""

from collections import abc
from dataclasses import replace

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import Phase
from hpu_mm.bucketing.shapes import cross_attention_shape, self_attention_shape
from hpu_mm.request import MediaSpan, Request
from hpu_mm.scheduler.rows import decode_row
from hpu_mm.scheduler.scheduler import Scheduler
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.step import Row, RowState, StepPlan
from hpu_mm.worker.worker import DrafterReport

_STAND_IN = 0  # The drafter reads this token in place of one that it does not know.
# A shadow that lacks more tokens than this catches up by prefill. After a round whose drafts were all
# accepted, it lacks two: the last draft, and the target's token after it.
_MAX_DECODED_LAG = 2


class Shadow(Sequence):
    """A shadow follows its `target` sequence, and has the same id."""

    def __init__(self, target: Sequence, drafter: DrafterReport) -> None:
        request = _request_for(drafter, target.request)
        super().__init__(target.id, request, seed="", max_tokens=0)
        self.target = target
        self.fed_ids: list[int] = []  # The latest round computed these tokens after `num_computed_tokens`.
        self.spare_states: tuple[int, ...] = ()  # These blocks hold the state after each of `fed_ids`.
        self._foreign_ids = drafter.foreign_ids
        self._num_left_out = len(target.request.token_ids) - len(request.token_ids)

    @property
    def full_length(self) -> int:
        """Returns the shadow's length once it has read all the target's known tokens."""
        return self.target.num_known_tokens - self._num_left_out

    @property
    def lag(self) -> int:
        """Returns how many of `token_ids` are not computed yet."""
        return len(self.token_ids) - self.num_computed_tokens

    def read(self, length: int) -> None:
        """Cuts `token_ids` to `length`, or extends it with the target's tokens."""
        del self.token_ids[length:]
        new = self.target.token_ids[self._num_left_out + len(self.token_ids) : self._num_left_out + length]
        self.token_ids += _readable(new, self._foreign_ids)


class ShadowScheduler(Scheduler):
    """This scheduler keeps the shadows in the drafter's caches, and plans the steps that catch them up.

    Prefill stops before a sequence's last token and samples nothing, so all drafts come from decode steps.
    Nothing is preempted. If a cache is full, a shadow is dropped, and is built again when it is next wanted.
    """

    def __init__(self, drafter: DrafterReport, prefix_caching: bool) -> None:
        super().__init__(drafter.bounds, drafter.buckets, prefix_caching)
        self._drafter = drafter

    def clear(self) -> None:
        super().clear()
        self.shadows: dict[int, Shadow] = {}  # The keys are sequence ids.
        self._wanted: set[int] = set()  # The current round drafts for the sequences with these ids.

    def remove(self, sequence: Sequence) -> None:
        """Drops the shadow that has this sequence's id, if there is one."""
        if shadow := self.shadows.pop(sequence.id, None):
            self._free_states(shadow.spare_states)
            super().remove(shadow)

    def follow(self, targets: abc.Sequence[Sequence]) -> None:
        """Starts a round for these sequences: settles the last round's drafts, and adds missing shadows.

        A sequence that has outgrown the drafter's context gets no shadow.
        """
        self._wanted = {target.id for target in targets}
        for shadow in list(self.shadows.values()):
            if shadow.is_decoding and (shadow.spare_states or shadow.id in self._wanted):
                self._settle(shadow)
            elif shadow.id not in self.running and shadow.id not in self._wanted:
                self.remove(shadow)  # It would take the room that a wanted shadow needs.
        for target in targets:
            if target.id not in self.shadows:
                self.shadows[target.id] = Shadow(target, self._drafter)
                self.add(self.shadows[target.id])
            if (shadow := self.shadows[target.id]).full_length >= self._limits.max_model_len:
                self.remove(shadow)
            elif shadow.id not in self.running:
                shadow.read(shadow.full_length - 1)

    def is_caught_up(self, shadow: Shadow) -> bool:
        return shadow.is_decoding and shadow.lag <= _MAX_DECODED_LAG

    def catch_up_step(self) -> StepPlan | None:
        """Plans a prefill step for the shadows that lag, and counts it as computed."""
        for sequence_id in self._wanted:
            shadow = self.shadows.get(sequence_id)
            if shadow and shadow.is_decoding and not self.is_caught_up(shadow):
                self._resume_prefill(shadow)
        if (step := self._schedule_prefill()) is None:
            return None
        step = self._advance(step)
        for index in step.sampled_rows:
            shadow = self.shadows[step.rows[index].sequence_id]
            shadow.token_ids.pop()  # The target's token takes the place of a sampled one.
            shadow.num_placeholders = shadow.pending_token_index = 0
            if shadow.is_decoding:
                self._settle(shadow)
            else:
                self.remove(shadow)
        return step._replace(sampled_rows=())

    def rows_for_drafts(self, shadow: Shadow, limit: int) -> list[Row]:
        """Reserves room for up to `limit` drafts, and returns the shadow's row for each step of the round.

        The first `shadow.lag` rows have their tokens, and the caller fills in a draft for each later row. The
        last draft is never fed, so it needs no row. A shadow without room for any draft gets no rows.
        """
        start, length = shadow.num_computed_tokens, len(shadow.token_ids)
        end = min(length + limit, self._limits.max_model_len) - 1
        while (reserved := self.caches.reserve(shadow, end)) < end and self._drop_unwanted():
            pass
        if reserved < length:
            self.remove(shadow)  # Its blocks would otherwise keep the other shadows from growing too.
            return []
        first = decode_row(shadow, self.caches)
        states = [first.state] * (reserved - start)
        if self.caches.states:
            pool = self.caches.states.pool
            shadow.spare_states = pool.allocate(min(len(states), pool.num_free))
            states = list(map(RowState, (first.state.block, *shadow.spare_states), shadow.spare_states))
        positions = shadow.request.positions
        rows = [
            first._replace(
                token_ids=shadow.token_ids[index : index + 1],
                start=index,
                positions=positions.get(index, index + 1, index + 1) if positions else (),
                state=state,
            )
            for index, state in enumerate(states, start)
        ]
        return rows if len(rows) >= shadow.lag else []

    def num_fitting(self, rows: abc.Sequence[Row]) -> int:
        """Returns how many of the leading rows a decode bucket holds.

        That is all of them unless they share blocks, which a step lists once for each row.
        """
        budgets = {x: self._fitter.block_budget(x, len(rows)) for x in (Phase.DECODE, Phase.CROSS_DECODE)}
        for count, row in enumerate(rows):
            cross = cross_attention_shape([row], is_decode=True) if self._fitter.has_cross_phases else None
            for phase, (_, blocks) in filter(None, (self_attention_shape([row], True, self.bounds), cross)):
                budgets[phase] -= blocks
            if min(budgets.values()) < 0:
                return count
        return len(rows)

    def _settle(self, shadow: Shadow) -> None:
        """Reads the target's new tokens, and keeps the last round's work as far as it agrees with them."""
        old, new = len(shadow.token_ids), shadow.full_length
        positions = shadow.request.positions
        is_stale = positions and positions.version(old) != positions.version(new)  # LongRoPE has switched.
        if is_stale or new >= self._limits.max_model_len:
            self.remove(shadow)
            return
        shadow.read(new)
        # The last token is always fed again, because its logits give the first draft.
        accepted = shadow.token_ids[shadow.num_computed_tokens : -1]
        agrees = [fed == token for fed, token in zip(shadow.fed_ids, accepted, strict=False)]
        num_kept = [*agrees, False].index(False)
        spare = list(shadow.spare_states)
        if num_kept and self.caches.states:
            self.caches.states.replace_block(shadow, spare.pop(num_kept - 1))
        self._free_states(spare)
        shadow.fed_ids, shadow.spare_states = [], ()
        shadow.num_computed_tokens += num_kept
        self.caches.commit(shadow)

    def _resume_prefill(self, shadow: Shadow) -> None:
        """Returns a shadow to prefill with the blocks that an admitted prompt has, or else drops it."""
        shadow.read(len(shadow.token_ids) - 1)
        for cache, manager in self.caches.paged.items():
            first = self.bounds.first_visible_block(cache, shadow.num_computed_tokens)
            length = min(len(shadow.token_ids), (first + self.bounds.blocks_held(cache)) * self._block_size)
            while manager.reserve(shadow, length) < length:
                if not self._drop_unwanted():
                    self.remove(shadow)
                    return
        shadow.is_decoding = False

    def _admit(self, sequence: Sequence) -> bool:
        while not super()._admit(sequence):
            if not self._drop_unwanted():
                return False
        return True

    def _drop_unwanted(self) -> bool:
        """Drops the newest decoding shadow that this round does not need, and returns whether there was one.

        Such a shadow's target may have been preempted, or may have been left out of the step.
        """
        unwanted = (x for x in reversed(self.running.values()) if x.is_decoding and x.id not in self._wanted)
        if shadow := next(unwanted, None):
            self.remove(shadow)
        return shadow is not None

    def _free_states(self, blocks: abc.Sequence[int]) -> None:
        if self.caches.states:
            self.caches.states.pool.free(blocks)


def _request_for(drafter: DrafterReport, request: Request) -> Request:
    """Returns the request as the drafter reads it: without the adapter, and without media that it cannot see.

    A drafter that can see all the request's media shares the target's tiles and positions.
    """
    request = replace(request, adapter=None, constraint=None)
    if _can_see(drafter.bounds, request.spans):
        return replace(request, token_ids=tuple(_readable(request.token_ids, drafter.foreign_ids)))
    spliced = {index for span in request.spans if span.positions for index in range(span.start, span.end)}
    is_text = [i not in spliced and x not in drafter.foreign_ids for i, x in enumerate(request.token_ids)]
    text = tuple(token for token, is_kept in zip(request.token_ids, is_text, strict=True) if is_kept)
    last_turn_start = sum(is_text[: request.last_turn_start])
    return replace(
        request, token_ids=text or (_STAND_IN,), spans=(), positions=None, last_turn_start=last_turn_start
    )


def _can_see(bounds: StepBounds, spans: abc.Sequence[MediaSpan]) -> bool:
    """Returns whether a drafter with these bounds takes each item's kind, and was sized for all the items.

    Requests are checked against the target's sizes, which are larger if only the target takes some kind.
    """
    limits = bounds.limits
    if not (limits.allows_media and all(limits.max_items.get(span.media.kind) for span in spans)):
        return False
    pieces = (piece for span in spans for piece in span.media.pieces)
    runs = (run for span in spans for run in span.bidirectional_runs) if bounds.whole_item_tokens else ()
    return (
        sum(span.media.num_blocks for span in spans)
        <= (bounds.cross_tiles_per_sequence or bounds.media_blocks)
        and all(len(piece.tiles) <= bounds.towers[bounds.phase_of(piece)].piece_tiles for piece in pieces)
        and all(len(run) <= limits.max_num_batched_tokens for run in runs)
    )


def _readable(token_ids: abc.Sequence[int], foreign_ids: frozenset[int]) -> list[int]:
    return [_STAND_IN if token in foreign_ids else token for token in token_ids]
