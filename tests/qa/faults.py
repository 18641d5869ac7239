"""This module holds the seeded faults that QA must catch. Each is a function of pytest's monkeypatch."""

from dataclasses import replace

from hpu_mm.bucketing.buckets import Bucket, BucketPlan, Phase
from hpu_mm.inputs.media_loader import MediaLoader
from hpu_mm.layers.sampler import Settings
from hpu_mm.models.mllama.images import MllamaPrompter
from hpu_mm.request import UNTIL_THE_END
from hpu_mm.runner.sampler import SamplerStage
from hpu_mm.scheduler import scheduler
from hpu_mm.scheduler.caches.block_pool import BlockPool
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.worker import worker


def wrap(patch, owner, name, replacement):
    """Replaces `owner.name` with `replacement`, which gets the real function as its first argument."""
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *args: replacement(real, *args))


def only_the_last_image(patch):
    def load(real, *args):
        for window in real(*args):
            yield {kind: items[-1:] * len(items) for kind, items in window.items()}

    wrap(patch, MediaLoader, "load", load)


def cross_mask_off_by_one(patch):
    def request(real, *args):
        built = real(*args)
        shifted = [replace(s, start=s.start + 1, end=min(s.end + 1, UNTIL_THE_END)) for s in built.spans]
        return replace(built, spans=tuple(shifted))

    wrap(patch, MllamaPrompter, "place", request)


def prefix_hash_without_images(patch):
    patch.setattr(
        Sequence, "block_hash", lambda self, index, size: repr(self.token_ids[: (index + 1) * size]).encode()
    )


def stale_graph_output(patch):
    """Makes each sampler bucket of several rows keep returning the logprobs of its first call."""
    first = {}

    def run(real, stage, method, logprobs, hidden, table, masks):
        sampled = real(stage, method, logprobs, hidden, table, masks)
        if stage._graphs.serving and logprobs and table[1:, len(Settings._fields)].any():
            sampled[:, 1] = first.setdefault((method, logprobs, table.shape), sampled[:, 1].clone())
        return sampled

    wrap(patch, SamplerStage, "_sample", run)


def bucket_missing_from_warm_up(patch):
    def warm_up(real, runner):
        warmed = real(runner)
        del runner.graphs._graphs[next(key for key in runner.graphs._graphs if key[0] is Phase.CROSS_DECODE)]
        return warmed

    wrap(patch, worker, "warm_up", warm_up)


def halved_profile_batch(patch):
    def largest(real, plan, phase):
        buckets = real(plan, phase)
        if phase not in (Phase.PREFILL, Phase.CROSS_PREFILL):
            return buckets
        return [Bucket(phase, (*rows, tokens // 2, blocks)) for _, (*rows, tokens, blocks) in buckets]

    wrap(patch, BucketPlan, "largest", largest)


def leaked_block(patch):
    leaked = set()

    def release(real, pool, blocks):
        real(pool, blocks if pool in leaked else blocks[:-1])
        leaked.add(pool)

    wrap(patch, BlockPool, "free", release)


def wrong_positions_after_a_chunk(patch):
    def row(real, sequence, count, *more):
        built = real(sequence, count, *more)
        return built._replace(positions=[range(count)])

    wrap(patch, scheduler, "prefill_row", row)


def decode_positions_off_by_one(patch):
    def row(real, *args):
        built = real(*args)
        return built._replace(positions=[[built.start + 1]])

    wrap(patch, scheduler, "decode_row", row)


FAULTS = {
    only_the_last_image: "images",
    cross_mask_off_by_one: "parity",
    prefix_hash_without_images: "invariance",
    stale_graph_output: "parity",
    bucket_missing_from_warm_up: "shapes",
    halved_profile_batch: "memory",
    leaked_block: "leaks",
    wrong_positions_after_a_chunk: "invariance",
    decode_positions_off_by_one: "parity",
}
