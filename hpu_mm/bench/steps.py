"""This module times each phase of a step at a few unpadded sizes, beside the device's roofline bound."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import Bucket, BucketPlan, Method, Phase
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.planning.cost_model.step_costs import StepCosts
from hpu_mm.utils.numbers import cdiv
from hpu_mm.worker.worker import Worker

_SHORT_PROMPT = 128  # The short prefill has this many tokens.
_CONTEXT = 1024  # Each decoding sequence has this many tokens of context.


def benchmark_steps(builder: EngineBuilder) -> dict[str, Any]:
    """Returns the measured time of each step, with its FLOPs, its bytes and the least time that they need."""
    with closing(builder.executor()) as executor:
        report, rates = executor.call(Worker.start_cold)
        sizes = list(dict.fromkeys(_unpadded_shapes(report.bounds, report.buckets)))
        times = executor.call(Worker.time_steps, sizes)
    costs = StepCosts(builder.resolved, report.dtype, report.memory.blocks)
    steps = []
    for size, seconds in zip(sizes, times, strict=True):
        cost = costs.of(size)
        floor = cost.floor_seconds(rates)
        steps.append(
            {
                "phase": size.phase.value,
                "shape": size.shape,
                "seconds": seconds,
                "flops": cost.flops,
                "bytes": cost.streamed_bytes,
                "floor_seconds": floor,
                "bound_by": "bandwidth"
                if floor == cost.streamed_bytes / rates.bytes_per_second
                else "matmul",
            }
        )
    return {"device": report.device, "dtype": report.dtype, **rates._asdict(), "steps": steps}


def _unpadded_shapes(bounds: StepBounds, buckets: BucketPlan) -> Iterator[Bucket]:
    """Yields a small and a large shape for each phase that the model has, as far as the limits allow."""
    longest = bounds.longest_chunk(0)
    lengths = (min(_SHORT_PROMPT, longest), longest)
    batches = () if bounds.limits.is_pooling else (1, min(bounds.limits.max_num_seqs, bounds.kv_blocks))
    row_blocks = cdiv(_CONTEXT, bounds.limits.block_size)
    for phase, tower in bounds.towers.items():
        yield from (Bucket(phase, shape) for shape in (min(buckets.shapes[phase]), (tower.piece_tiles,)))
    yield from (Bucket(Phase.PREFILL, (1, tokens, 0)) for tokens in lengths)
    if bounds.limits.is_pooling:
        yield Bucket(Phase.POOLER, (bounds.limits.max_num_prefill_seqs,))
    for batch in batches:
        yield Bucket(Phase.DECODE, (batch, min(batch * row_blocks, bounds.max_decode_blocks(batch))))
    if bounds.cross_tiles_per_sequence:
        yield from (Bucket(Phase.CROSS_PREFILL, (tokens, bounds.item_tiles)) for tokens in lengths)
        for batch in batches:
            tiles = min(batch * bounds.item_tiles, bounds.max_cross_decode_tiles(batch))
            yield Bucket(Phase.CROSS_DECODE, (min(batch, tiles), tiles))
    for batch in batches:
        for method in (Method.GREEDY, Method.TOP_P):
            yield Bucket(Phase.SAMPLER, (batch, int(method), 0, 0, int(bounds.masks_every_row)))
