"""This test compares a padded verify step's attention with torch's, run on one query at a time."""

from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from hpu_mm.backends import static_attention
from hpu_mm.backends.attention import AttentionInputs, BlockTable, KVCache, Slots
from hpu_mm.backends.cpu.kernels import TorchKernels
from hpu_mm.backends.isolation import POISON
from hpu_mm.runner.layout import Layout
from hpu_mm.runner.packer import Packer, verify_token_indices
from hpu_mm.runner.placement import Placement
from hpu_mm.spec import AttentionSpec, CacheKind
from hpu_mm.step import Row, StepPlan

HEADS, KV_HEADS, DIM, BLOCK = 6, 2, 8, 4
QUERY_LEN, BATCH, ROW_BLOCKS = 6, 4, 5  # A row's drafts can span three blocks, and outrun a small window.
BLOCKS, TOKENS = BATCH * ROW_BLOCKS, BATCH * QUERY_LEN


@given(
    sizes=st.lists(st.tuples(st.integers(0, 14), st.integers(1, QUERY_LEN)), min_size=1, max_size=BATCH),
    blocks=st.permutations(range(1, 1 + BLOCKS)),
    window=st.sampled_from([None, 1, 3, 9]),
    in_place=st.booleans(),
    part_blocks=st.sampled_from([1, 3, BLOCKS]),
)
def test_each_draft_sees_the_tokens_before_it_and_no_others(sizes, blocks, window, in_place, part_blocks):
    torch.manual_seed(0)
    rows = [
        Row(index, [0] * count, start, blocks[index * ROW_BLOCKS :][:ROW_BLOCKS])
        for index, (start, count) in enumerate(sizes)
    ]
    step = StepPlan(True, rows, query_len=QUERY_LEN)
    layout = Layout(TOKENS, 0, [BLOCKS], 1, {CacheKind.KV}, row_stride=QUERY_LEN)
    placement = Placement(BLOCKS)
    packer = Packer(layout, {CacheKind.KV: window}, [BLOCK], [placement], lambda *_: None, 0)
    packed = torch.from_numpy(packer.pack(step, {CacheKind.KV: BLOCKS} if in_place else {}))
    table, slot_mapping, block_starts = layout.caches[CacheKind.KV]
    inputs = AttentionInputs(
        True,
        TOKENS,
        BLOCK,
        BlockTable(*(column.of(packed, BLOCKS) for column in table)),
        slot_mapping.of(packed, TOKENS),
        block_starts=block_starts.of(packed, BLOCKS),
        in_place=in_place,
        query_len=QUERY_LEN,
    )

    # Every slot outside the rows' contexts holds the worst that a rejected draft can leave behind.
    cache = torch.full((2, (1 + BLOCKS) * BLOCK, KV_HEADS, DIM), POISON)
    contexts = [torch.randn(2, row.start, KV_HEADS, DIM) for row in rows]
    for row, context in zip(rows, contexts, strict=True):
        cache[:, [row.block_table[i // BLOCK] * BLOCK + i % BLOCK for i in range(row.start)]] = context
    query, new = 3 * torch.randn(TOKENS, HEADS, DIM), torch.randn(2, TOKENS, KV_HEADS, DIM)
    spec = AttentionSpec("self", KV_HEADS, DIM, window=window)
    attention = static_attention.StaticAttention(spec, TorchKernels(), torch.float32)
    with mock.patch.object(static_attention, "MAX_PART_BYTES", part_blocks * QUERY_LEN * HEADS * DIM * 4):
        output = attention(query, *new, attention.prepare(inputs), KVCache(*map(Slots, cache)))

    indices = iter(verify_token_indices(step, pads=True))
    for row, seen in zip(rows, contexts, strict=True):
        for _ in row.token_ids:
            index = next(indices)
            seen = torch.cat((seen, new[:, index, None]), 1)[:, -(window or 0) :]
            wanted = scaled_dot_product_attention(
                query[index, :, None], *seen.transpose(1, 2), enable_gqa=True
            )
            torch.testing.assert_close(output[index], wanted[:, 0])
