"""Provides a fake model and device for the scheduler, whose answers depend on every cache slot that is read.

The device works from the real packer's buffer, and knows nothing of block ids or sequences. Like a card, it
runs its launches in order, and only when the host waits for them.
"""

import random
from collections import deque
from functools import partial

import numpy as np

from hpu_mm import SamplingParams
from hpu_mm.bucketing.shapes import cross_attention_shape, self_attention_shape
from hpu_mm.config.speculative import SpeculativeConfig
from hpu_mm.inputs.turn_marker import last_turn_start
from hpu_mm.media import Media, MediaPiece
from hpu_mm.request import UNTIL_THE_END, Adapter, MediaSpan, Request
from hpu_mm.runner.layout import Layout
from hpu_mm.runner.packer import Packer, query_starts
from hpu_mm.runner.placement import Placement
from hpu_mm.spec import TOKEN_CACHES, CacheKind
from hpu_mm.speculation.proposer import Proposer
from hpu_mm.speculation.speculator import Speculator
from hpu_mm.step import MAX_ROW_SNAPSHOTS, NO_MEDIA, SampledToken, StepOutput

LENGTH, IMAGE_TOKEN, TURN_TOKEN, MEDIA_BLOCK = 40, 9, 1, 2
POOLED_VALUES = 2**24
ITEMS = [
    Media(
        tuple(MediaPiece(np.zeros((tiles, 1), np.uint8)) for tiles in pieces),
        slots=range(MEDIA_BLOCK * sum(pieces)),
        key=bytes([key]),
    )
    for key, pieces in enumerate([(1,), (1,), (2,), (2, 1), (2, 1)])
]


ADAPTERS = [None, *(Adapter(bytes([key]), {}) for key in range(3))]


def make_request(parts, cross, adapter=None):
    """Builds a request from `parts`, which are token ids and media items.

    With `cross`, tokens cross-attend to an item until the next item. Otherwise the item is spliced in.
    """
    tokens, spans = [], []
    for part in parts:
        start = len(tokens)
        if not isinstance(part, Media):
            tokens.append(part)
        elif len(spans) < 2 and cross:
            spans = [
                *(MediaSpan(s.media, s.start, start) for s in spans),
                MediaSpan(part, start, UNTIL_THE_END),
            ]
            tokens.append(IMAGE_TOKEN)
        elif len(spans) < 2:
            tokens += [IMAGE_TOKEN] * part.num_blocks * MEDIA_BLOCK
            spans.append(MediaSpan(part, start, len(tokens), tuple(range(start, len(tokens)))))
    turn = last_turn_start(tokens, TURN_TOKEN)
    return Request(tuple(tokens), SamplingParams(), tuple(spans), adapter=adapter, last_turn_start=turn)


def state_of(position, token, contexts, tiles, adapter):
    """Returns what the fake model caches for a token, given the states that it sees in each cache."""
    return position, hash((token, *map(tuple, contexts), tuple(sorted(tiles)), adapter))


def advanced(recurrent, token, tiles, adapter):
    """Returns the fake recurrent state after one more token, which is a hash of all that it has consumed."""
    return hash((recurrent, token, tuple(sorted(tiles)), adapter))


def answer_alone(request, count, bounds, vocab_size=3):
    """Returns the prompt and the `count` tokens that the fake model generates without a scheduler."""
    tokens, states, recurrent = list(request.token_ids), [], 0
    while len(tokens) < len(request.token_ids) + count:
        for position in range(len(states), len(tokens)):
            seen = []
            for span in (span for span in request.spans if span.start <= position < span.end):
                tiles = (
                    [(position - span.start) // MEDIA_BLOCK]
                    if span.positions
                    else range(span.media.num_blocks)
                )
                seen += [(span.media.key[0], tile) for tile in tiles]
            contexts = [
                states[max(0, position + 1 - window) if window else 0 :] for window in bounds.windows.values()
            ]
            recurrent = advanced(recurrent, tokens[position], seen, request.adapter_key)
            contexts += [[recurrent]] * bounds.has_states
            states.append(state_of(position, tokens[position], contexts, seen, request.adapter_key))
        tokens.append(states[-1][1] % vocab_size)
    return tokens


def vector_alone(request, bounds):
    """Returns the one value that the fake model pools from the prompt without a scheduler."""
    return answer_alone(request, 1, bounds, POOLED_VALUES)[-1]


class Oracle(Proposer):
    """This proposer knows the fake model's answers. It has a guess, and is right, with these chances."""

    def __init__(self, bounds, guesses=0.8, right=0.8):
        self.bounds, self.guesses, self.right, self.rng = bounds, guesses, right, random.Random(0)

    def has_guess(self, sequence):
        return self.rng.random() < self.guesses

    def propose(self, requests):
        answers = (answer_alone(s.request, s.num_output_tokens + n, self.bounds)[-n:] for s, _, n in requests)
        return [[(token + (self.rng.random() >= self.right)) % 3 for token in answer] for answer in answers]


def speculator_of(scheduler, **chances):
    count = scheduler.bounds.limits.num_speculative_tokens
    config = SpeculativeConfig("ngram", num_speculative_tokens=count, adaptive=False)
    return Speculator(config, Oracle(scheduler.bounds, **chances), scheduler, pads=False)


class Device:
    def __init__(self, scheduler, speculator=None):
        self.speculator = speculator
        self.scheduler, self.bounds = scheduler, scheduler.bounds
        self.size = self.bounds.limits.block_size
        self.memory = [{} for _ in CacheKind]  # Each place holds a block's states by offset, or a tile.
        self.placements = [Placement(self.bounds.cache_size(cache)) for cache in CacheKind]
        self.layout = Layout(4 * LENGTH, 4 * LENGTH, [24 * LENGTH] * len(CacheKind), 1)
        sizes = [MEDIA_BLOCK if cache is CacheKind.MEDIA else self.size for cache in CacheKind]
        self.packer = Packer(
            self.layout,
            self.bounds.windows,
            sizes,
            self.placements,
            self.compact,
            0,
            self.bounds.shares_within_step,
        )
        self.vectors = {}  # This holds each pooled sequence's value, by its id.
        self.adapters, self.launches, self.tokens, self.in_flight = {0: b""}, deque(), [], None
        self.swaps = 0
        self.recurrent = {}  # This holds the state cache's blocks, which never move.
        self.verified = []  # This holds the recurrent state after each token of the last verify step.

    def step(self, overlaps=False, await_masks=lambda: None):
        """Schedules and runs a step in the engine's order, and returns it.

        With `overlaps`, the step is launched while the one before it has not run yet.
        """
        add_drafts = None
        if self.speculator and (not self.in_flight or self.speculator.expects_drafts()):
            self.collect(len(self.launches))
            await_masks()
            add_drafts = partial(self.speculator.add_drafts, mask_timeout=None)
        earlier = len(self.launches)
        if step := self.scheduler.has_work and self.scheduler.schedule(add_drafts):
            self.launch(step)
        self.collect(earlier)
        await_masks()
        self.in_flight = step
        if not overlaps or (step and step.has_drafts):
            self.collect(len(self.launches))
        return step

    def collect(self, launches):
        for _ in range(launches):
            self.launches.popleft()()
        if (step := self.in_flight) and self.bounds.limits.is_pooling:
            ended = self.scheduler.update_pooled(step, StepOutput((), {}, self.tokens))
            self.vectors |= {sequence.id: vector for sequence, vector in ended}
        elif step:
            output = StepOutput(list(map(SampledToken, self.tokens)), {})
            if step.has_drafts and self.bounds.has_states:
                rows = zip(step.rows, query_starts(step.rows), step.kept_tokens(output.tokens), strict=False)
                self.recurrent |= {row.state.block: self.verified[i + len(kept) - 1] for row, i, kept in rows}
            if self.speculator:
                self.speculator.record(step, output)
            self.scheduler.update(step, output)
        self.in_flight = None

    def launch(self, step):
        later = self.launches.append
        later(partial(self.adapters.update, {slot: adapter.key for slot, adapter in step.load_adapters}))
        for cache, *blocks in step.block_copies:
            later(partial(self.copy, cache, [self.placements[cache].places(blocks)]))
        for work in step.encode:
            pieces = ITEMS[work.key[0]].pieces
            first = sum(len(piece.tiles) for piece in pieces[: pieces.index(work.piece)])
            places = self.placements[CacheKind.MEDIA].places(work.blocks)
            tiles = {place: {0: (work.key[0], first + index)} for index, place in enumerate(places)}
            later(partial(self.memory[CacheKind.MEDIA].update, tiles))
        extents = self.extents(step)
        later(partial(self.forward, step, step.rows and self.packer.pack(step, extents), extents))

        # Whatever is free after this step is wiped, so that a later read of it cannot give the right answer.
        caches = self.scheduler.caches
        pools = {cache: manager.pool for cache, manager in caches.paged.items()}
        for cache, pool in (pools | {CacheKind.MEDIA: caches.media.cache}).items():
            wiped = {place: {} for place in self.placements[cache].places(pool._empty).tolist()}
            later(partial(self.memory[cache].update, wiped))
        if caches.states:
            later(partial(self.recurrent.update, dict.fromkeys(caches.states.pool._empty)))

    def extents(self, step):
        if step.has_drafts or not (step.is_decode and self.bounds.decodes_in_place):
            return {}
        find, size = self.scheduler.buckets.find, self_attention_shape(step.rows, True, self.bounds)
        bucket, cross = size._replace(shape=find(*size)), cross_attention_shape(step.rows, True)
        extents = bucket.shape[1], find(*cross)[1] if cross else 0, self.bounds.window_blocks_in(bucket)
        assert all(extents[cache] <= self.bounds.cache_size(cache) for cache in TOKEN_CACHES)
        return dict(zip(TOKEN_CACHES, extents, strict=True))

    def compact(self, cache, blocks, extent):
        for swap in self.placements[cache].compact(blocks, extent):
            self.swaps += 1
            self.launches.append(partial(self.copy, cache, [swap, swap[::-1]]))

    def copy(self, cache, pairs):
        memory = self.memory[cache]
        memory |= {target: dict(memory.get(source, {})) for source, target in pairs}

    def read_states(self, step):
        """Returns the states that the rows start from, and checks the rules that `RowState` sets."""
        if not self.bounds.has_states:
            return {}
        states = [row.state for row in step.rows]
        written = [x.block for state in states for x in (state, *state.snapshots)]
        assert all(written)
        assert len(set(written)) == len(written)
        assert not {x.source for x in states if x.source != x.block} & set(written)
        for row, state in zip(step.rows, states, strict=True):
            assert len(state.snapshots) <= (0 if step.is_decode else MAX_ROW_SNAPSHOTS)
            assert all(0 < x.tokens <= len(row.token_ids) for x in state.snapshots)
            assert state.source == state.block if step.is_decode else not state.is_repeat
        return {x.source: self.recurrent[x.source] if x.source else 0 for x in states}

    def forward(self, step, buffer, extents):
        def column(column):
            return column.of(buffer, column.capacity).tolist()

        def table(cache):
            ids, *columns = map(column, self.layout.caches[cache].block_table)
            places = range(1, 1 + extents[cache]) if extents else ids
            return [entry for entry in zip(places, *columns, strict=False) if entry[1]]

        if not step.rows:
            self.tokens = []
            return
        layout, starts = self.layout, query_starts(step.rows)
        tables = {cache: table(cache) for cache in (*self.bounds.windows, CacheKind.MEDIA)}
        slot_mappings = {cache: column(layout.caches[cache].slot_mapping) for cache in self.bounds.windows}
        crossing = column(layout.cross_token_indices)[
            : max((e[3] for e in tables[CacheKind.MEDIA]), default=0)
        ]
        inputs = layout.token_ids, layout.pending_token_index, layout.positions, layout.chunk_start
        states, self.verified = [], []
        rows = [(row, offset) for row in step.rows for offset in range(len(row.token_ids))]
        sources = self.read_states(step)
        for index, token, pending, position, chunk_start, media_slot, adapter_slot in zip(
            range(starts[-1]), *map(column, (*inputs, layout.media_slots, layout.adapter_slots)), strict=False
        ):
            contexts = []
            for cache, window in self.bounds.windows.items():
                written = divmod(slot_mappings[cache][index], self.size)
                seen = [
                    self.memory[cache][place][offset]
                    for place, slots, start, end in tables[cache]
                    if start <= index < end
                    for offset in range(slots)
                    if (place, offset) != written
                ]
                seen += [] if step.is_decode else states[chunk_start:]
                contexts.append(sorted(x for x in seen if not window or x[0] > position - window))
            places = [media_slot // MEDIA_BLOCK] if media_slot != NO_MEDIA else []
            if index in crossing:
                places = [
                    p for p, _, start, end in tables[CacheKind.MEDIA] if start <= crossing.index(index) < end
                ]
            tiles = [self.memory[CacheKind.MEDIA][place][0] for place in places]
            token = self.tokens[pending - 1] if pending else token
            if self.bounds.has_states:
                row, offset = rows[index]
                recurrent = self.recurrent[row.state.block] if offset else sources[row.state.source]
                if not row.state.is_repeat:
                    recurrent = advanced(recurrent, token, tiles, self.adapters[adapter_slot])
                written = [x.block for x in row.state.snapshots if x.tokens == offset + 1]
                self.recurrent |= dict.fromkeys([row.state.block, *written], recurrent)
                contexts.append([recurrent])
                self.verified.append(recurrent)
            states.append(state_of(position, token, contexts, tiles, self.adapters[adapter_slot]))
            for cache, slots in slot_mappings.items():
                place, offset = divmod(slots[index], self.size)
                assert place, "a token was written to the null block"
                self.memory[cache].setdefault(place, {})[offset] = states[-1]
        sampled = states if step.has_drafts else [states[starts[row + 1] - 1] for row in step.sampled_rows]
        self.tokens = [
            state[1] % (POOLED_VALUES if self.bounds.limits.is_pooling else 3) for state in sampled
        ]
