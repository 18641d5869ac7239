"""The runner executes one step on one rank, in three calls: `forward`, `sample` and `collect`.

`forward` and `sample` only launch work on the device, and `collect` waits for the sampled tokens. The
exception is prompt logprobs, for which `sample` waits too.

Steps can overlap. The next step's `forward` may come before this step's `collect`, because a decode row can
read its input token on the device. The next step's `sample` must come after `collect`, so that penalties and
token masks know every earlier token.

A pooling model has no sampler. Its steps call `pool` in place of `sample`, and `collect` returns vectors.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import BucketPlan, Phase
from hpu_mm.models.drafters.protocol import DraftHead
from hpu_mm.models.protocol import Model
from hpu_mm.runner.alignment import AlignmentStage
from hpu_mm.runner.caches import Caches, NumBlocks
from hpu_mm.runner.copier import CopyStage
from hpu_mm.runner.encoder import EncoderStage
from hpu_mm.runner.forward import Forward
from hpu_mm.runner.graphs import Graphs
from hpu_mm.runner.head.drafter import HeadDrafter
from hpu_mm.runner.packer import query_starts, verify_token_indices
from hpu_mm.runner.pooler import PendingVectors, PoolerStage
from hpu_mm.runner.sampler import PendingTokens, SamplerStage
from hpu_mm.spec import CacheKind
from hpu_mm.step import Row, SampledToken, SamplingRow, StepOutput, StepPlan


class LoadedModel(NamedTuple):
    """A `LoadedModel` is a model with its weights on a device. Profiling and serving share the same one."""

    model: Model
    backend: Backend
    weights_bytes: int
    encoder_graphs: bool  # The encoder is captured in graphs only if this is True.
    head: DraftHead | None = None  # `weights_bytes` includes this draft head's.


class Runner:
    """A runner owns one rank's caches and graphs, and runs the scheduler's steps on them."""

    def __init__(
        self,
        loaded: LoadedModel,
        bounds: StepBounds,
        buckets: BucketPlan,
        blocks: NumBlocks,
        stand_in_caches: bool = False,
    ) -> None:
        model = loaded.model
        backend = loaded.backend
        block_size = bounds.limits.block_size
        self.backend = backend
        self.spec = model.spec
        self.adapters = model.adapters
        self.bounds = bounds
        self.graphs = graphs = Graphs(backend, buckets, block_size)
        self.caches = caches = Caches(model.spec, backend, block_size, blocks, stand_in_caches)
        self._copier = copier = CopyStage(backend, caches, graphs)
        self._encoder = None
        if model.encoder:
            self._encoder = EncoderStage(model, backend, caches, graphs, bounds, loaded.encoder_graphs)
        last_token_ids = None
        if model.pooler:
            self._pooler = PoolerStage(model.pooler, backend, graphs)
            self.max_pending_bytes = self._pooler.max_pending_bytes
        else:
            self._sampler = SamplerStage(model, backend, graphs, bounds.limits)
            self.max_pending_bytes = self._sampler.max_pending_bytes
            last_token_ids = self._sampler.last_token_ids
        self._alignment = None
        query_buffers = {}
        if model.spec.alignment_heads:
            self._alignment = AlignmentStage(model.spec, backend, caches, graphs, bounds.query_len)
            self.max_pending_bytes += self._alignment.max_pending_bytes
            query_buffers = self._alignment.query_buffers
        head = loaded.head
        self._forward = Forward(
            model, backend, caches, graphs, copier, bounds, last_token_ids, query_buffers, head
        )
        self.head_drafter = None
        if head:
            self.head_drafter = HeadDrafter(head, model.spec, backend, caches, graphs, copier, bounds)
        # This holds the last forwarded step and its hidden states, for `sample` or `pool`.
        self._forwarded: tuple[StepPlan, Tensor] | None = None
        self._pending_tokens: PendingTokens | None = None
        self._pending_vectors: PendingVectors | None = None
        self._sampled_drafts: StepPlan | None = None  # The pending tokens verify this step's drafts.
        self._prompt_logprobs: dict[int, list[SampledToken]] = {}
        self._warm_compilations = self._warm_fallbacks = 0
        backend.synchronize()

    def start_serving(self) -> None:
        """Marks the end of warm-up. Any later compilation or CPU fallback is counted in `stats`."""
        self.backend.synchronize()
        self._warm_compilations = self.backend.compilations()
        self._warm_fallbacks = self.backend.fallbacks()
        self.graphs.serving = True

    def stats(self) -> dict[str, Any]:
        """Returns the compilations and CPU fallbacks since warm-up, and each bucket's use and padding.

        The two counts are maxima over the tensor-parallel ranks, so every rank must make this call.
        """
        # The card's counter misses a capture that reuses a recipe, and a recipe that is loaded from the disk
        # cache. The count of late buckets covers both.
        late = max(len(self.graphs.late_buckets), self.backend.compilations() - self._warm_compilations)
        usage = self.graphs.usage
        return {
            "late_compilations": self.backend.group.all_max(late),
            "late_buckets": list(map(str, self.graphs.late_buckets)),
            "cpu_fallbacks": self.backend.group.all_max(self.backend.fallbacks() - self._warm_fallbacks),
            "padding": usage.by_phase(),
            "buckets": usage.by_bucket(),
        }

    @torch.inference_mode()
    def forward(self, step: StepPlan) -> dict[bytes, str]:
        """Loads the step's adapters, copies its blocks, encodes its media and launches the forward pass.

        Returns an error message for each media item on which the encoder failed, by the item's key.
        """
        for slot, adapter in step.load_adapters:
            assert self.adapters is not None
            self.adapters.load(slot, adapter.factors)
        self._copier.duplicate(step.block_copies)
        works = [work._replace(blocks=self._media_places(work.blocks)) for work in step.encode]
        failed_media = self._encoder(works) if self._encoder and works else {}
        self._forwarded = (step, self._forward(step)) if step.rows else None
        return failed_media

    @torch.inference_mode()
    def sample(self, rows: Sequence[SamplingRow]) -> None:
        """Launches sampling for the last forwarded step, and computes its prompt logprobs.

        `rows` holds the sampling parameters for each of that step's `sampled_rows`. In a verify step, it
        holds them for each token of each row.
        """
        self._pending_tokens = self._sampled_drafts = None
        self._prompt_logprobs = {}
        if self._forwarded is None:
            return
        step, hidden = self._forwarded
        starts = query_starts(step.rows)
        for index, row in enumerate(() if step.is_decode else step.rows):
            if row.next_token_ids:
                self._prompt_logprobs[index] = self._score_prompt(hidden, row, starts[index])
        if rows:
            if step.has_drafts:
                indices = verify_token_indices(step, self.backend.pads)
                owners = [row for row in step.rows for _ in row.token_ids]
            else:
                indices = [starts[index + 1] - 1 for index in step.sampled_rows]
                owners = [step.rows[index] for index in step.sampled_rows]
            pending = self._sampler(hidden, indices, [row.adapter_slot for row in owners], rows)
            if self._alignment and (
                asking := [i for i, row in enumerate(rows) if row.returns_cross_attention]
            ):
                blocks = [owners[i].cross[0].blocks[0] for i in asking]
                weights = self._alignment(
                    pending.bucket, [indices[i] for i in asking], self._media_places(blocks)
                )
                pending = pending._replace(cross_attention=(asking, weights))
            self._pending_tokens = pending
            self._sampled_drafts = step if step.has_drafts else None

    @torch.inference_mode()
    def pool(self) -> None:
        """Launches the pooler on the last token of each prompt that the last forwarded step finished."""
        self._pending_vectors = None
        if self._forwarded and self._forwarded[0].sampled_rows:
            step, hidden = self._forwarded
            starts = query_starts(step.rows)
            self._pending_vectors = self._pooler(hidden, [starts[i + 1] - 1 for i in step.sampled_rows])

    def collect(self) -> StepOutput:
        """Waits for the tokens of the last `sample` call, and returns them with the prompt logprobs.

        After a verify step, it also commits the accepted tokens, so no `forward` may come before it. After
        `pool`, it waits for the vectors instead.
        """
        if vectors := self._pending_vectors:
            self._pending_vectors = None
            return StepOutput((), {}, vectors.download())
        pending = self._pending_tokens
        self._pending_tokens = None
        tokens = pending.download() if pending else []
        if step := self._sampled_drafts:
            self._sampled_drafts = None
            self.commit([len(kept) for kept in step.kept_tokens(tokens)])
        return StepOutput(tokens, self._prompt_logprobs)

    @torch.inference_mode()
    def commit(self, counts: Sequence[int]) -> None:
        """Launches the work that follows a verify step whose rows each keep their first `counts` tokens."""
        self._forward.commit(counts)

    def _media_places(self, blocks: Sequence[int]) -> list[int]:
        """Returns where these blocks lie in the encoder cache now, as in-place decode moves them about."""
        return self.caches.placements[CacheKind.MEDIA].places(blocks).tolist()

    def _score_prompt(self, hidden: Tensor, row: Row, query_start: int) -> list[SampledToken]:
        """Returns the prompt logprobs of a prefill row, whose first token is `hidden[query_start]`.

        The tokens are scored a slice at a time, so the logits of a whole chunk are never in memory at once.
        """
        settings = SamplingRow(logprobs=row.num_prompt_logprobs)
        size = self.graphs.buckets.max_size(Phase.SAMPLER, "batch")
        scored = []
        for start in range(0, len(row.next_token_ids), size):
            # An image token's id may lie beyond the vocabulary that has logits, so ids are clamped.
            token_ids = [
                min(token, self.spec.vocab_size - 1) for token in row.next_token_ids[start : start + size]
            ]
            indices = range(query_start + start, query_start + start + len(token_ids))
            rows = [settings] * len(token_ids)
            scored += self._sampler(
                hidden, indices, [row.adapter_slot] * len(rows), rows, token_ids
            ).download()
        return scored
