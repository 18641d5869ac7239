"""These functions time one rank's device: its peak matmul and memory rates, and single phases of a step."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice

import torch

from hpu_mm.backends.base import Backend
from hpu_mm.backends.cost import Rates
from hpu_mm.bucketing.buckets import Bucket
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.runner.runner import Runner
from hpu_mm.spec import CacheKind
from hpu_mm.step import NULL_BLOCK, BlockCopy, Row, RowState, StepPlan
from hpu_mm.utils.progress import Progress
from hpu_mm.worker.dummy_steps import DummySteps, dummy_run

_SECONDS_EACH = 0.3  # `_median_seconds` repeats a measurement for about this long.
_ROUNDS = 3  # `bucket_seconds` goes through all buckets this many times.
_SECONDS_A_ROUND = 0.05  # In each round, a bucket is repeated for about this long.
_MIN_RUNS = 3
_MAX_RUNS = 100
_MAX_WIDTH = 8192  # The largest matmul multiplies square matrices of this width.
_MAX_STREAMED_BYTES = 2**30  # A read of this size is far larger than any processor's caches.


def step_seconds(runner: Runner, size: Bucket) -> float:
    """Returns the median seconds of one phase of a step of this size, padded as in serving.

    The timed step overwrites cache blocks, so the runner must not hold any sequences.
    """
    bucket = runner.graphs.fit(size)
    step = _on_distinct_blocks(runner, DummySteps(runner.spec, runner.bounds).filling(size))
    return _median_seconds(runner.backend, partial(dummy_run, runner, bucket, step))


def bucket_seconds(runner: Runner) -> dict[Bucket, float]:
    """Returns the median seconds of every bucket of a runner that has been warmed up.

    The buckets are timed in several rounds, so that a drift in the machine's speed affects all alike. The
    timed steps overwrite cache blocks, so the runner must not hold any sequences.
    """
    backend = runner.backend
    steps = DummySteps(runner.spec, runner.bounds)
    moved = {bucket: _on_distinct_blocks(runner, steps.filling(bucket)) for bucket in runner.graphs.buckets}
    seconds: dict[Bucket, list[float]] = {bucket: [] for bucket in moved}
    with Progress("Timing", _ROUNDS * len(moved), "run", is_shown=backend.group.rank == 0) as progress:
        for _ in range(_ROUNDS):
            for bucket, step in moved.items():
                run = partial(dummy_run, runner, bucket, step)
                first = _seconds_of(backend, run)
                more = backend.group.all_min(min(_MAX_RUNS, int(_SECONDS_A_ROUND / first)))
                seconds[bucket].append(
                    statistics.median([_seconds_of(backend, run) for _ in range(more)] or [first])
                )
                progress.advance()
    return {bucket: statistics.median(rounds) for bucket, rounds in seconds.items()}


@torch.inference_mode()
def device_rates(backend: Backend, spare_bytes: int) -> Rates:
    """Measures the device's best matmul FLOP/s and read bandwidth, using at most `spare_bytes` of memory."""
    return Rates(max(_matmul_rates(backend, spare_bytes)), max(_read_rates(backend, spare_bytes)))


def _matmul_rates(backend: Backend, spare_bytes: int) -> Iterator[float]:
    """Yields the FLOP/s of square matmuls of doubling width, until one is slow or too large.

    Each width takes the faster of `torch.matmul` and the back end's linear kernel.
    """
    width = 128
    while True:
        # The values are random because zeros draw less power, and would run unrealistically fast.
        x = backend.place(torch.randn(width, width))
        weight = backend.pack_weight(x.to(backend.dtype))
        products = (partial(torch.matmul, x, x), partial(backend.kernels.linear, x, weight, None))
        seconds = min(_median_seconds(backend, product) for product in products)
        yield 2 * width**3 / seconds
        width *= 2
        if (
            backend.group.all_max(seconds > _SECONDS_EACH / 20)
            or min(_MAX_WIDTH**2, spare_bytes // 16) < width**2
        ):
            return


def _read_rates(backend: Backend, spare_bytes: int) -> Iterator[float]:
    """Yields the bytes per second at which a sum, and then a matrix-vector product, read a large tensor.

    A card runs the two operators on different compute engines, so either may be the faster.
    """
    width = 2048
    rows = max(1, min(_MAX_STREAMED_BYTES, spare_bytes // 4) // (4 * width))
    data = backend.zeros(rows, width, dtype=torch.float32).add_(1)
    yield data.nbytes / _median_seconds(backend, data.sum)
    del data
    data = backend.zeros(rows * 4 // backend.dtype.itemsize, width).add_(1)
    row = backend.place(torch.ones(1, width))
    product = partial(backend.kernels.linear, row, backend.pack_weight(data), None)
    yield data.nbytes / _median_seconds(backend, product)


def _seconds_of(backend: Backend, function: Callable[[], object]) -> float:
    """Returns the seconds that one call of `function` takes, including the wait for the device."""
    started = time.perf_counter()
    result = function()  # The result is kept because lazy mode skips work whose result has no reference.
    backend.synchronize()
    del result
    return time.perf_counter() - started


def _median_seconds(backend: Backend, function: Callable[[], object]) -> float:
    """Returns the median seconds of repeated calls of `function`, after a call that is not timed."""
    timed = partial(_seconds_of, backend, function)
    timed()  # The first call compiles.
    # All ranks must make the same number of calls, or a collective would hang.
    runs = backend.group.all_min(int(_SECONDS_EACH / timed()))
    return statistics.median(timed() for _ in range(min(max(runs, _MIN_RUNS), _MAX_RUNS)))


def _on_distinct_blocks(runner: Runner, step: StepPlan) -> StepPlan:
    """Returns the dummy step with its null blocks replaced by distinct cache blocks, which it zeroes.

    The null block alone would stay in the processor's caches, and make the step look faster than a real one.
    """
    bounds = runner.bounds
    ids = [cycle(range(1, 1 + bounds.cache_size(cache))) for cache in CacheKind]
    used = [0 for _ in CacheKind]

    def take(cache: CacheKind, count: int) -> list[int]:
        used[cache] += count
        return list(islice(ids[cache], count))

    def table(cache: CacheKind, row: Row) -> list[int]:
        if cache not in bounds.windows:
            return []
        first = bounds.first_visible_block(cache, row.start)
        return [NULL_BLOCK] * first + take(cache, len(row.block_table) - first)

    def state() -> RowState:
        block = take(CacheKind.STATE, 1)[0] if bounds.has_states else NULL_BLOCK
        return RowState(block, block)

    rows = [
        row._replace(
            block_table=table(CacheKind.KV, row),
            window_table=table(CacheKind.WINDOW, row),
            state=state(),
            cross=[view._replace(blocks=take(CacheKind.MEDIA, len(view.blocks))) for view in row.cross],
        )
        for row in step.rows
    ]
    copies = [BlockCopy(copy.cache, *take(copy.cache, 2)) for copy in step.block_copies]
    runner.caches.touch(NumBlocks(*used))
    return step._replace(rows=rows, block_copies=copies)
