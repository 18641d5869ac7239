"""These tests compare fixed-shape and exact paged attention with torch's, run on one query at a time."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from hpu_mm.backends import static_attention
from hpu_mm.backends.attention import AttentionInputs, BlockTable, KVCache, Slots
from hpu_mm.backends.cpu import CpuBackend
from hpu_mm.spec import AttentionSpec

HEADS, KV_HEADS, DIM, BLOCK = 4, 2, 8, 4
SELF = AttentionSpec("self", KV_HEADS, DIM)
MEDIA = replace(SELF, source="media")

pytestmark = pytest.mark.parametrize("pads", [True, False], ids=["static", "exact"])


def slots_of(*blocks):
    return [block * BLOCK + offset for block in blocks for offset in range(BLOCK)]


def assert_attends(
    pads, spec, is_decode, entries, visible, slot_mapping=None, starts=None, sharpness=1, in_place=False
):
    """Asserts that each query attends to just the slots that `visible` lists for it.

    With `pads`, the step also gets a padding query and a padding entry in its block table.
    """
    torch.manual_seed(0)
    backend = CpuBackend("float32")
    backend.pads = pads
    count = len(visible) + pads
    cache = torch.randn(2, 10 * BLOCK, KV_HEADS, DIM)
    query = torch.randn(count, HEADS, DIM)
    query[0] *= sharpness
    new = (None, None) if spec.source == "media" else torch.randn(2, count, KV_HEADS, DIM)
    entries = entries + [(0, 0, 0, 0)] * (pads and bool(entries))
    table = BlockTable(*torch.tensor(entries, dtype=torch.int64).view(-1, 4).T.contiguous())
    by_token = (
        None if column is None else torch.tensor(column + [0] * pads) for column in (slot_mapping, starts)
    )
    attention = backend.attention(spec)
    metadata = attention.prepare(
        AttentionInputs(is_decode, count, BLOCK, table, *by_token, in_place=in_place)
    )

    output = attention(query, *new, metadata, KVCache(*map(Slots, cache)))
    assert output.isfinite().all()  # the padding row must be finite too
    if slot_mapping:
        assert cache[:, slot_mapping].equal(new[:, : len(visible)])
    for index, slots in enumerate(visible):
        keys, values = (x[slots].transpose(0, 1) for x in cache)
        wanted = scaled_dot_product_attention(query[index, :, None], keys, values, enable_gqa=True)
        torch.testing.assert_close(output[index], wanted[:, 0])


@pytest.mark.parametrize("has_context", [False, True])
def test_prefill(pads, has_context):
    context = slots_of(5, 2)[:6] * has_context
    first, second = [10, 11, 36] if has_context else [36, 37, 38], [28, 29]
    entries = [(5, 4, 0, 3), (2, 2, 0, 3)] * has_context
    visible = [context + first[:end] for end in (1, 2, 3)] + [second[:1], second]
    assert_attends(pads, SELF, False, entries, visible, first + second, [0, 0, 0, 3, 3])


def test_decode_with_a_shared_block_and_scores_far_apart(pads):
    entries = [(5, 4, 0, 1), (2, 1, 0, 1), (5, 4, 1, 2), (7, 3, 1, 2)]
    assert_attends(
        pads, SELF, True, entries, [slots_of(5, 2)[:5], slots_of(5, 7)[:7]], [8, 30], sharpness=100
    )


@pytest.mark.parametrize("part_blocks", [1, 2, 9])
def test_decode_in_place_and_in_parts(pads, monkeypatch, part_blocks):
    """The places 1 and 4 hold blocks that no query reads. Unpadded attention gets the others as a list."""
    monkeypatch.setattr(static_attention, "MAX_PART_BYTES", part_blocks * HEADS * DIM * 4)
    unread = [(0, 0, 0, 0)] * pads
    entries = [*unread, (2, 4, 1, 2), (3, 4, 0, 1), *unread, (5, 3, 1, 2), (6, 1, 0, 1)]
    visible = [slots_of(3, 6)[:5], slots_of(2, 5)[:7]]
    for sharpness in (1, 100):
        assert_attends(pads, SELF, True, entries, visible, [24, 22], sharpness=sharpness, in_place=pads)


@pytest.mark.parametrize("part_blocks", [1, 2])
def test_a_nan_stays_in_its_row(pads, monkeypatch, part_blocks):
    monkeypatch.setattr(static_attention, "MAX_PART_BYTES", part_blocks * HEADS * DIM * 4)
    backend = CpuBackend("float32")
    backend.pads = pads
    attention = backend.attention(MEDIA)
    cache = KVCache(*map(Slots, torch.ones(2, 3 * BLOCK, KV_HEADS, DIM)))
    cache.keys.data[BLOCK], cache.values.data[BLOCK] = torch.nan, torch.inf
    table = BlockTable(*torch.tensor([(1, 4, 0, 1), (2, 4, 1, 2)]).T.contiguous())
    metadata = attention.prepare(AttentionInputs(True, 2, BLOCK, table))
    assert attention(torch.ones(2, HEADS, DIM), None, None, metadata, cache)[1].eq(1).all()


def test_cross_attention_in_prefill(pads):
    visible = [slots_of(4), slots_of(4, 6), slots_of(4, 6), slots_of(3)]
    assert_attends(pads, MEDIA, False, [(4, 4, 0, 3), (6, 4, 1, 3), (3, 4, 3, 4)], visible)


def test_cross_attention_in_decode(pads):
    assert_attends(
        pads, MEDIA, True, [(4, 4, 0, 1), (6, 4, 0, 1), (4, 4, 1, 2)], [slots_of(4, 6), slots_of(4)]
    )
