"""Counts the bytes of every step in a long run of mixed traffic, under the real scheduler and runner.

The traffic is made up, and seeded. Clients come and go in waves, and hold chats of several turns about
pictures. They share a few system prompts and popular pictures, ask for several answers at once, and hang up.
Counting starts once the prefix cache is full. `python -m benchmarks.count_steps mixed` prints the result.
"""

import math
import random
from dataclasses import dataclass
from itertools import count

from hpu_mm.media import Media, MediaPiece, blank_tiles
from hpu_mm.planning.simulation.step_counter import StepCounter
from hpu_mm.request import UNTIL_THE_END, MediaSpan, Request
from hpu_mm.runner.caches import BlockBytes
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.scheduler.scheduler import Scheduler
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.step import SampledToken, StepOutput

_PARAMS = SamplingParams(temperature=0, ignore_eos=True)
_SYSTEM_PROMPTS = (0, 150, 400, 1100)  # These are their lengths in tokens.
_WAVE_STEPS = 1500  # The number of clients rises and falls once in this many steps.


@dataclass
class MixedRun:
    """A mixed run sums the bytes of its counted steps, and says how often each kind of event happened."""

    moved: int = 0  # This includes temporaries that pass through memory, and the copies and swaps of blocks.
    needed: int = 0  # This has the weights, and each row's live cache.
    # This part of `needed` is prefixes and pictures that a decode step reads for several rows.
    repeated: int = 0
    requests: int = 0
    aborts: int = 0
    preemptions: int = 0
    cached_share: float = 0.0  # This share of the prompts' tokens came from the prefix cache.

    @property
    def excess(self) -> float:
        """Returns the bytes moved over those needed, where rows that share content need it only once."""
        return self.moved / (self.needed - self.repeated)


class _Clients:
    """The clients write requests for a model that cross-attends to its pictures, or that takes none."""

    def __init__(self, scheduler: Scheduler, seed: int) -> None:
        self._scheduler = scheduler
        self._max_length = scheduler.bounds.limits.max_model_len
        self._random = random.Random(seed)
        self._ids = count(10)
        self._chats: list[Sequence] = []  # Any of these finished answers may get another turn.

    def send(self) -> list[Sequence]:
        """Sends one request, and returns a sequence for each of its answers."""
        draw = self._random
        if self._chats and draw.random() < 0.4:
            chat = self._chats.pop(draw.randrange(len(self._chats)))
            tokens, spans = chat.token_ids, chat.request.spans
        else:
            tokens = [system := draw.randrange(len(_SYSTEM_PROMPTS))] * _SYSTEM_PROMPTS[system]
            pictures = draw.choice((0, 1, 1, 2)) if self._scheduler.bounds.attends_to_media else 0
            spans = tuple(MediaSpan(self._picture(), len(tokens) + i, UNTIL_THE_END) for i in range(pictures))
        question = [next(self._ids)] * (2 + int(draw.lognormvariate(5, 1.2)))
        answer = min(1 + int(draw.lognormvariate(5.2, 0.7)), self._max_length // 4)
        request = Request(tuple([*tokens, *question][: self._max_length - answer]), _PARAMS, spans)
        sequences = [
            Sequence(next(self._ids), request, "", answer) for _ in range(draw.choice([1] * 9 + [4]))
        ]
        for sequence in sequences:
            self._scheduler.add(sequence)
        return sequences

    def answered(self, sequence: Sequence) -> None:
        if len(sequence.token_ids) < self._max_length // 2:
            self._chats = [*self._chats[-50:], sequence]

    def _picture(self) -> Media:
        key = self._random.randrange(4) if self._random.random() < 0.2 else next(self._ids)
        tiles = self._scheduler.bounds.item_tiles if key % 4 else 1
        return Media((MediaPiece(blank_tiles(tiles)),), key=b"%d" % key)


def mixed_run(counter: StepCounter, steps: int, seed: int = 0) -> MixedRun:
    """Runs the traffic until the prefix cache is full, and then counts `steps` steps of the decoder."""
    bounds = counter.resolved.bounds(counter.blocks)
    scheduler = Scheduler(bounds, counter.buckets, prefix_caching=True)
    clients, draw, run = _Clients(scheduler, seed), random.Random(seed), MixedRun()
    active: list[Sequence] = []
    written = 0  # This counts the tokens that the KV cache has taken.
    for now in count():
        wanted = bounds.limits.max_num_seqs * (0.65 + 0.55 * math.sin(2 * math.pi * now / _WAVE_STEPS))
        if len(active) < wanted:
            active += clients.send()
            run.requests += 1
        if draw.random() < len(active) / 3000:
            scheduler.remove(active.pop(draw.randrange(len(active))))
            run.aborts += 1
        if not active or (step := scheduler.schedule()) is None:
            continue
        if written < 2 * bounds.kv_blocks * bounds.limits.block_size:
            written += sum(len(row.token_ids) for row in step.rows)
        elif step.rows:
            counted = counter.step(step._replace(encode=()))
            run.moved += counted.cost.copied_bytes
            run.needed += counted.needed_bytes_unshared
            if step.is_decode:
                run.repeated += _repeated_bytes(
                    [scheduler.running[row.sequence_id] for row in step.rows], counter
                )
            steps -= 1
        for sequence, _ in scheduler.update(step, StepOutput([SampledToken(7)] * len(step.sampled_rows), {})):
            if sequence.finish_reason:
                active.remove(sequence)
                clients.answered(sequence)
        if not steps:
            break
    run.preemptions = scheduler.stats.preemptions
    run.cached_share = scheduler.stats.cached_tokens / scheduler.stats.prompt_tokens
    return run


def _repeated_bytes(sequences: list[Sequence], counter: StepCounter) -> int:
    """Returns the bytes of the full blocks and the pictures that these sequences have in common."""
    size = counter.resolved.limits.block_size
    blocks = [
        s.block_hash(index, size) for s in sequences for index in range((s.num_known_tokens - 1) // size)
    ]
    tiles = [(media.key, tile) for s in sequences for media in s.media for tile in range(media.num_blocks)]
    sizes = BlockBytes.of(counter.resolved.spec, size, itemsize=2)
    return (len(blocks) - len(set(blocks))) * sizes.kv + (len(tiles) - len(set(tiles))) * sizes.media
