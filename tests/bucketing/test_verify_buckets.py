"""These properties hold for the verify phases' buckets, in default plans and in those that a user gives."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_mm.bucketing.buckets import VERIFY_PHASES, Method, Phase
from hpu_mm.bucketing.defaults import default_buckets, max_verify_rows
from hpu_mm.bucketing.plan_file import parse_plan, write_plan
from hpu_mm.bucketing.shapes import has_buckets, verify_shapes
from hpu_mm.bucketing.vllm_settings import parse_bucket_file, parse_variables
from hpu_mm.config.speculative import MAX_SPECULATIVE_TOKENS
from hpu_mm.spec import CacheKind
from hpu_mm.step import CrossView, Row, StepPlan
from tests.bucketing.test_defaults import BOUNDS, bounds_of


def with_drafts(bounds, drafts, windows=None):
    bounds = replace(bounds, limits=replace(bounds.limits, num_speculative_tokens=drafts))
    return replace(bounds, windows=windows, window_blocks=bounds.kv_blocks) if windows else bounds


WINDOWS = st.one_of(
    st.none(),
    st.integers(1, 600).map(lambda size: {CacheKind.KV: size}),
    st.integers(1, 600).map(lambda size: {CacheKind.KV: None, CacheKind.WINDOW: size}),
)
DRAFTING = st.builds(with_drafts, BOUNDS, st.integers(1, MAX_SPECULATIVE_TOKENS), WINDOWS)
PLANS = st.sampled_from(
    [
        default_buckets,
        parse_plan('{"format": 1, "prefill": [[9, 9000, 9000]], "decode": [[300, 1000000]]}', "plan").buckets,
        parse_bucket_file("([1, 4, 300], 1, [8, 64, 1000000])", "file").buckets,
        parse_variables({"VLLM_DECODE_BS_BUCKET_STEP": "128"}).buckets,
    ]
)


def blocks_seen(row, window, size):
    """Returns how many blocks hold a token that any of the row's tokens attends to."""
    first = max(0, row.start - window + 1) if window else 0
    return len({position // size for position in range(first, row.start + len(row.token_ids))})


@settings(max_examples=80)
@given(DRAFTING, PLANS, st.randoms(use_true_random=True))
def test_every_verify_step_that_fits_the_caches_has_buckets(bounds, buckets_for, rng):
    plan, limits = buckets_for(bounds), bounds.limits
    assert max_verify_rows(bounds) >= min(8, limits.max_num_seqs)
    rows, blocks, tiles = [], 0, 0
    for index in range(rng.choice([max_verify_rows(bounds), rng.randint(1, max_verify_rows(bounds))])):
        count = min(rng.choice([bounds.query_len, rng.randint(1, bounds.query_len)]), limits.max_model_len)
        last = limits.max_model_len - count
        seen = min(rng.choice([0, 1, bounds.cross_tiles_per_sequence]), bounds.media_blocks - tiles)
        cross = [CrossView([1] * seen, 0, count)] if seen else []
        row = Row(index, [0] * count, rng.choice([last, rng.randint(0, last)]), [], cross=cross)
        if (
            blocks + (own := blocks_seen(row, bounds.windows[CacheKind.KV], limits.block_size))
            > bounds.kv_blocks
        ):
            break
        rows, blocks, tiles = [*rows, row], blocks + own, tiles + seen

    shapes = verify_shapes(rows, bounds)
    assert [size.shape[1] for size in shapes] == [blocks, *[tiles] * bool(tiles)]
    assert has_buckets(StepPlan(True, rows, query_len=bounds.query_len), bounds, plan)
    assert plan.find(Phase.SAMPLER, (len(rows) * bounds.query_len, Method.TOP_K, 21, 1024, 1))
    if window := bounds.windows.get(CacheKind.WINDOW):
        bucket = shapes[0]._replace(shape=plan.find(*shapes[0]))
        assert bounds.window_blocks_in(bucket) >= sum(blocks_seen(x, window, limits.block_size) for x in rows)


@given(DRAFTING, PLANS)
def test_verify_buckets_are_few_and_reachable_and_within_the_caches(bounds, buckets_for):
    plan = buckets_for(bounds)
    for verify, decode in zip(VERIFY_PHASES, (Phase.DECODE, Phase.CROSS_DECODE), strict=True):
        assert 1 <= len(plan.shapes[verify]) <= max(1, len(plan.shapes[decode]) / 2)
        assert all(plan.find(verify, shape) == shape for shape in plan.shapes[verify])
        assert min(map(min, plan.shapes[verify])) >= 1
    # In-place attention reads a bucket's blocks as one slice of the cache.
    assert plan.max_size(Phase.VERIFY, "blocks") <= bounds.kv_blocks
    assert plan.max_size(Phase.CROSS_VERIFY, "tiles") <= bounds.media_blocks


@given(DRAFTING)
def test_drafts_leave_the_buckets_of_plain_steps_as_they_are(bounds):
    drafting, plain = default_buckets(bounds), default_buckets(with_drafts(bounds, 0))
    assert not any(plain.shapes[phase] for phase in VERIFY_PHASES)
    for phase in set(Phase) - {*VERIFY_PHASES, Phase.SAMPLER}:
        assert drafting.shapes[phase] == plain.shapes[phase]
    for rows in {1, bounds.limits.max_num_seqs}:
        size = (rows, Method.GREEDY, 0, 0, 0)
        assert drafting.find(Phase.SAMPLER, size) == plain.find(Phase.SAMPLER, size)


def test_a_batch_too_large_for_drafts_to_pay_has_no_bucket():
    bounds = with_drafts(bounds_of(max_num_seqs=128, max_model_len=4096), 3)
    rows = [Row(index, [0, 0], 5, [1]) for index in range(65)]
    fits = [
        has_buckets(StepPlan(True, x, query_len=4), bounds, default_buckets(bounds)) for x in (rows[1:], rows)
    ]
    assert fits == [True, False]


def test_a_plan_file_serves_with_and_without_drafts(tmp_path):
    plain = bounds_of(max_model_len=4096)
    drafting = with_drafts(plain, 3)
    write_plan(str(tmp_path / "plan.json"), default_buckets(drafting), {})
    stored = parse_plan((tmp_path / "plan.json").read_text(), "plan")
    for bounds in (plain, drafting):
        assert stored.buckets(bounds).shapes == default_buckets(bounds).shapes
