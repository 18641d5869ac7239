"""Counts the time of the encoder's calls at true size, on one Gaudi 2 and on two. Nothing runs on a card.

Run it with `python -m benchmarks.encoder_calls`.
"""

import functools
import logging

from hpu_mm.bucketing.buckets import Phase
from hpu_mm.bucketing.encoder_calls import EncoderCalls
from hpu_mm.config import EngineConfig
from hpu_mm.planning.cost_model.devices import CARDS
from hpu_mm.planning.simulation.step_counter import StepCounter
from hpu_mm.step import NULL_BLOCK, EncodeWork, StepPlan
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support.published import CONFIGS

# Each model is listed with some steps, which are given as the tiles of their images.
STEPS = {
    "llama-3.2-11b-vision": [(1,), (1,) * 4, (4,), (4, 4)],
    "gemma-3-27b": [(1,), (1,) * 4],
    "qwen3-vl-8b": [(4,), (4,) * 4, (1024,)],
}


@functools.cache
def counter_of(name, ranks):
    config = EngineConfig(model=CONFIGS / name, max_model_len=32768, tensor_parallel_size=ranks)
    return StepCounter(config, blocks=ResolvedConfig.read(config).min_blocks)


def describe(name, ranks, images):
    """Returns the milliseconds and the launches of encoding the images, and the steps that it takes."""
    counter = counter_of(name, ranks)
    if len(images) == 1:
        cost = counter.phase(Phase.ENCODER, *images).cost
    else:
        piece = counter.resolved.spec.media.largest.pieces[0]
        works = [EncodeWork(b"", piece.first(tiles), [NULL_BLOCK] * tiles) for tiles in images]
        cost = counter.step(StepPlan(False, [], works)).cost
    parts = EncoderCalls(counter.resolved.bounds(counter.blocks), counter.buckets).parts(max(images))
    milliseconds = 1e3 * CARDS["gaudi2"].seconds(cost, ranks, copies=True)
    return f"{milliseconds:.1f} ms, {cost.launches} launches" + f", {parts} steps" * (parts > 1)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for name, steps in STEPS.items():
        for images in steps:
            one, two = (describe(name, ranks, images) for ranks in (1, 2))
            print(f"{name}, {len(images)} x {images[0]} tiles: one card {one}; two cards {two}")
