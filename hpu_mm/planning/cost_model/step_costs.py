"""Counts a step's FLOPs and bytes by running the model on meta tensors, and estimates its time on a card."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor
from torch.utils._pytree import tree_leaves

from hpu_mm.backends.cost import Cost, mark_cache
from hpu_mm.backends.meta import MetaBackend
from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import Bucket, Phase
from hpu_mm.bucketing.defaults import default_buckets
from hpu_mm.loading.tensor_sources import TensorSource
from hpu_mm.planning.cost_model.devices import DeviceSpec
from hpu_mm.planning.cost_model.step_times import KNEES, StepTimes
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.runner.runner import Runner
from hpu_mm.step import SamplingRow, StepPlan
from hpu_mm.utils.numbers import cdiv
from hpu_mm.worker.dummy_steps import DummySteps, dummy_run
from hpu_mm.worker.model_loader import load_model
from hpu_mm.worker.resolved_config import ResolvedConfig

# The sample steps have up to this many sequences, tokens and blocks, whatever the configured limits are.
_MAX_ROWS = 256
_MAX_TOKENS = 4096
_MAX_BLOCKS = 8192
# Temporaries outgrow the chip somewhere between the smallest and the largest steps, so usual decode steps are
# sampled too.
_USUAL_ROWS = 32
_USUAL_BLOCKS = 8
# Estimated step times are taken to be right to within this fraction, as those for the streamed bytes are
# for the published results of text models that were held out of the fit.
_ESTIMATE_ERROR = 0.25


class StepCosts:
    """This class counts the FLOPs, bytes, launches and collectives of steps on one tensor-parallel rank."""

    def __init__(self, resolved: ResolvedConfig, dtype: str, blocks: NumBlocks) -> None:
        self._backend = MetaBackend(dtype, 0, resolved.config.tensor_parallel_size, graphs=False)
        loaded = load_model(resolved, self._backend, TensorSource())
        bounds = resolved.bounds(blocks)
        self._has_experts = resolved.family.has_experts
        self._runner = Runner(loaded, bounds, resolved.buckets(blocks), blocks)
        self._steps = DummySteps(resolved.spec, bounds)
        for leaf in tree_leaves(self._runner.caches.layers):
            if isinstance(leaf, Tensor):
                mark_cache(leaf)

    def of(self, size: Bucket) -> Cost:
        """Returns the counted work of one phase of a step at exactly the given size, without padding."""
        return Cost.total(self.of_phase(size).values())

    def of_phase(self, size: Bucket) -> Mapping[str, Cost]:
        """Returns the same work as `of`, split by the functions that cause it."""
        run = partial(dummy_run, self._runner, size, self._steps.filling(size))
        return self._backend.count_costs(run, None)

    def of_step(self, step: StepPlan, sampling: Sequence[SamplingRow]) -> Mapping[str, Cost]:
        """Returns the work of a whole step in its buckets, split by the functions that cause it."""

        def run() -> None:
            self._runner.forward(step)
            self._runner.sample(sampling)
            if step.has_drafts:
                self._runner.commit([len(row.token_ids) for row in step.rows])

        # Only experts cost less for padding, so other models can reuse a bucket's count for any step in it.
        tokens = sum(len(row.token_ids) for row in step.rows) if self._has_experts else None
        return self._backend.count_costs(run, tokens)


def estimated_times(resolved: ResolvedConfig, device: DeviceSpec) -> StepTimes:
    """Returns the model's estimated step times on `device`, which hold for any batch and token limits.

    The times take large temporaries to pass through memory. The slow end of their range adds the estimate's
    error. The fast end keeps every temporary on the chip and takes that error off, within the peak rates.

    A phase's work is nearly a polynomial of its sizes, so a few sample steps are enough to fit it.
    """
    config = replace(
        resolved.config, max_num_seqs=_MAX_ROWS, max_num_prefill_seqs=2, max_num_batched_tokens=_MAX_TOKENS
    )
    wide = replace(resolved, config=config, given_buckets=None)
    blocks = NumBlocks(*(_MAX_ROWS * count for count in wide.largest_request))
    bounds = wide.bounds(blocks)
    costs = StepCosts(wide, config.card_dtype, blocks)
    knees = KNEES if resolved.family.has_experts else ()
    counts = {size: costs.of(size) for size in _sample_sizes(bounds, knees)}
    ranks = config.tensor_parallel_size
    streamed, copied = (
        StepTimes.of(
            {size: device.seconds(cost, ranks, copies) for size, cost in counts.items()}, knees, bounds
        )
        for copies in (False, True)
    )
    fast = streamed.scaled(max(1 - _ESTIMATE_ERROR, device.min_time_scale))
    return replace(copied, ends=(copied.scaled(1 + _ESTIMATE_ERROR), fast))


def _sample_sizes(bounds: StepBounds, knees: tuple[int, ...]) -> Iterator[Bucket]:
    """Yields step sizes of every phase that together determine each term of the step-time polynomial."""
    max_tokens = bounds.limits.max_num_batched_tokens
    context = bounds.context_blocks
    for tokens in (1, *knees, cdiv(max_tokens, 8), cdiv(max_tokens, 2), max_tokens):
        yield Bucket(Phase.PREFILL, (1, min(tokens, bounds.longest_chunk(0)), 0))
    for tokens in (2, cdiv(max_tokens, 2)):
        yield from (Bucket(Phase.PREFILL, (2, tokens, blocks)) for blocks in (0, cdiv(context, 4), context))
    for rows in sorted({1, *knees, _USUAL_ROWS, _MAX_ROWS}):
        yield Bucket(Phase.SAMPLER, (rows, 0, 0, 0, int(bounds.masks_every_row)))
        longest = min(bounds.blocks_per_sequence, _MAX_BLOCKS // rows)
        yield from (Bucket(Phase.DECODE, (rows, rows * n)) for n in (1, min(_USUAL_BLOCKS, longest), longest))
    defaults = default_buckets(bounds).shapes
    for phase in (*bounds.towers, Phase.COPY):  # These phases have few buckets, so each is counted.
        yield from (Bucket(phase, shape) for shape in defaults[phase])
    if tiles := bounds.cross_tiles_per_sequence:
        for count in (1, bounds.item_tiles, tiles):
            yield from (Bucket(Phase.CROSS_PREFILL, (n, count)) for n in (1, cdiv(max_tokens, 8), max_tokens))
            yield from (Bucket(Phase.CROSS_DECODE, (n, n * count)) for n in (1, _USUAL_ROWS, _MAX_ROWS))
