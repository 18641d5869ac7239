"""One step: encode media, run the language model, pick tokens."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.plan import BucketPlan, Phase
from hpu_mm.models.protocol import Model
from hpu_mm.runner.caches import Caches, Pools
from hpu_mm.runner.encoding import EncoderStage
from hpu_mm.runner.exact import ExactForward
from hpu_mm.runner.graphs import Graphs
from hpu_mm.runner.padded import PaddedForward
from hpu_mm.runner.sampling import PendingPicks, Query, SamplerStage
from hpu_mm.runner.tables import row_origins
from hpu_mm.step import Draw, EncodeWork, Pick, Row, StepPlan, StepResult

logger = logging.getLogger(__name__)


class Setup(NamedTuple):
    """What stays the same from the profile run to serving."""

    model: Model
    backend: Backend
    pads: bool
    encoder_graphs: bool


class PendingStep(NamedTuple):
    """A step that the device may still be running. Take its result before submitting the next."""

    sequence_ids: list[int]
    picks: PendingPicks | None
    scores: dict[int, list[Pick]]
    failed_media: dict[bytes, str]

    def result(self) -> StepResult:
        picks = self.picks.download() if self.picks else []
        return StepResult(dict(zip(self.sequence_ids, picks, strict=True)), self.scores, self.failed_media)


class Runner:
    def __init__(self, setup: Setup, bounds: StepBounds, plan: BucketPlan, pages: Pools) -> None:
        model, backend, block_size = setup.model, setup.backend, bounds.limits.block_size
        self.backend, self.spec, self.bounds = backend, model.spec, bounds
        self.graphs = graphs = Graphs(backend, plan, setup.pads, block_size)
        caches = Caches(model, backend, block_size, pages)
        self._encoder = None
        if model.encoder:
            self._encoder = EncoderStage(model.encoder, backend, caches, graphs, setup.encoder_graphs)
        self._forward = (
            PaddedForward(model, backend, caches, graphs, block_size)
            if setup.pads
            else ExactForward(model, caches, block_size)
        )
        self._sampler = SamplerStage(model, backend, graphs)
        self._warm_compilations = 0
        backend.synchronize()

    def start_serving(self) -> None:
        self._warm_compilations = self.backend.compilations()
        self.graphs.serving = True

    def stats(self) -> dict[str, Any]:
        # The card counts neither a capture that reuses a recipe nor a hit in its disk cache.
        late = max(self.graphs.late_buckets, self.backend.compilations() - self._warm_compilations)
        usage = self.graphs.usage
        return {"late_compilations": late, "padding": usage.by_phase(), "buckets": usage.by_bucket()}

    @torch.inference_mode()
    def submit(self, plan: StepPlan) -> PendingStep:
        failed_media = self._encode(plan.encode)
        if not plan.rows:
            return PendingStep([], None, {}, failed_media)
        hidden, origins = self._forward(plan), row_origins(plan.rows)
        scores = {
            row.sequence_id: self._score(hidden, row, origin)
            for row, origin in zip(plan.rows, origins, strict=False)
            if row.score_ids
        }
        ends = zip(plan.rows, origins[1:], strict=True)
        queries = {row.sequence_id: Query(end - 1, row.draw) for row, end in ends if row.draw}
        picks = self._sampler(hidden, list(queries.values())) if queries else None
        return PendingStep(list(queries), picks, scores, failed_media)

    def _encode(self, works: Sequence[EncodeWork]) -> dict[bytes, str]:
        failed = {}
        for work in works:
            assert self._encoder is not None
            try:
                self._encoder(work)
            except Exception as error:
                if not self.graphs.serving or self.backend.is_out_of_memory(error):
                    raise
                logger.exception("The encoder failed on one item")
                failed[work.key] = f"the encoder failed on an image: {error}"
        return failed

    def _score(self, hidden: Tensor, row: Row, origin: int) -> list[Pick]:
        """A slice at a time, so that a whole prompt's logits never exist."""
        draw, last = Draw(logprobs=row.score_top), self.spec.vocab_size - 1
        queries = [Query(origin + i, draw, min(token, last)) for i, token in enumerate(row.score_ids)]
        size = self.graphs.plan.most(Phase.SAMPLER, "batch")
        slices = (queries[start : start + size] for start in range(0, len(queries), size))
        return [pick for part in slices for pick in self._sampler(hidden, part).download()]
