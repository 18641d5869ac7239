from itertools import takewhile

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hpu_mm.media import Media, MediaPiece
from hpu_mm.scheduler.caches.block_pool import BlockPool
from hpu_mm.scheduler.caches.encoder_cache import EncoderCache


def item(key, tiles):
    return Media((MediaPiece(np.zeros((tiles, 1), np.uint8)),), key=bytes([key]))


def cached_prefix(pool, keys):
    return list(takewhile(bool, map(pool.lookup, keys)))


def encode(cache, media):
    """Holds and encodes the media item, and returns whether it was missing from the cache."""
    cache.hold([media])
    work = list(cache.pending_work(media))
    for one in work:
        cache.record(one)
    return bool(work)


@given(st.lists(st.binary(max_size=4).map(lambda text: bytes(byte % 2 for byte in text)), max_size=40))
def test_a_cached_block_holds_what_its_key_says(prompts):
    """Allocates blocks for each prompt in turn. An empty prompt stands for freeing the oldest prompt."""
    pool, held, content = BlockPool(8), [], {}
    for prompt in prompts:
        keys = [prompt[: end + 1] for end in range(len(prompt))]
        shared = cached_prefix(pool, keys)
        assert [content[block] for block in shared] == keys[: len(shared)]
        if not prompt and held:
            pool.free(held.pop(0))
        elif prompt and pool.can_allocate(len(keys) - len(shared), shared):
            blocks = pool.allocate(len(keys) - len(shared), shared)
            assert not set(blocks[len(shared) :]) & {block for other in held for block in other}
            for block, key in zip(blocks, keys, strict=True):
                content[block] = key
                pool.cache_block(block, key)
            held.append(blocks)
        assert pool.num_free == 8 - len({block for blocks in held for block in blocks})


def test_the_end_of_the_oldest_prefix_is_evicted_first():
    pool = BlockPool(4)
    for keys in ([b"a", b"ab"], [b"x", b"xy"]):
        blocks = pool.allocate(2)
        for block, key in zip(blocks, keys, strict=True):
            pool.cache_block(block, key)
        pool.free(blocks)
    pool.allocate(1)
    assert [len(cached_prefix(pool, keys)) for keys in ([b"a", b"ab"], [b"x", b"xy"])] == [1, 2]


@given(st.lists(st.none() | st.integers(0, 5), max_size=40))
def test_held_media_never_share_a_block(choices):
    cache, held = EncoderCache(6), []
    for choice in choices:
        if choice is None and held:
            cache.release(held.pop(0))
        elif choice is not None and cache.can_hold([media := item(choice, 1 + choice % 3)]):
            encode(cache, media)
            held.append(media)
        blocks = [block for media in {m.key: m for m in held}.values() for block in cache.blocks(media)]
        assert len(set(blocks)) == len(blocks) == 6 - cache.num_free


def test_a_limit_on_idle_blocks_keeps_a_shared_prefix_and_touches_few_blocks():
    pool, cache, kv_blocks, media_blocks = (
        BlockPool(999, max_idle=4),
        EncoderCache(999, max_idle=4),
        set(),
        set(),
    )
    for page in range(50):
        keys = [b"system", b"%d a" % page, b"%d b" % page]
        shared = cached_prefix(pool, keys)
        assert len(shared) == min(page, 1)
        blocks = pool.allocate(3 - len(shared), shared)
        for block, key in zip(blocks, keys, strict=True):
            pool.cache_block(block, key)
        pool.free(blocks)
        encode(cache, media := item(page, 2))
        kv_blocks.update(blocks)
        media_blocks.update(cache.blocks(media))
        cache.release(media)
    assert (len(kv_blocks), len(media_blocks), pool.num_free, cache.num_free) == (7, 6, 999, 999)


def test_media_that_a_queued_request_needs_is_evicted_last():
    cache, (awaited, other, new) = EncoderCache(4), (item(key, 2) for key in range(3))
    cache.expect([awaited])
    for media in (awaited, other, new):
        assert encode(cache, media)
        cache.release(media)
    assert not encode(cache, awaited)
    assert encode(cache, other)
