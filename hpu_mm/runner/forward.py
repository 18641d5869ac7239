"""This module runs the language model's forward pass for one step, on any back end.

The layers run in segments (`segments.py`), each of which has one graph for each bucket. The segments pass
their hidden states through one shared buffer. This module is the host's side, and `traced.py` holds what the
graphs compute.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import DECODE_PHASES, VERIFY_PHASES, Bucket, Phase
from hpu_mm.bucketing.shapes import cross_attention_calls, self_attention_shape, verify_shapes
from hpu_mm.models.drafters.protocol import DraftHead
from hpu_mm.models.protocol import Model
from hpu_mm.runner.caches import Caches, NumBlocks
from hpu_mm.runner.copier import CopyStage
from hpu_mm.runner.graphs import Graphs
from hpu_mm.runner.head.follower import HeadFollower, PackedStep
from hpu_mm.runner.layout import Layout
from hpu_mm.runner.packer import Packer, row_starts
from hpu_mm.runner.placement import Indices
from hpu_mm.runner.rollback import RollbackStage, VerifiedRows
from hpu_mm.runner.segments import segments_of
from hpu_mm.runner.states import StateSizes, pack_states
from hpu_mm.runner.tail import tail_calls
from hpu_mm.runner.traced import DECODE, PREFILL, VERIFY, GraphSizes, TracedDecoder
from hpu_mm.spec import TOKEN_CACHES
from hpu_mm.step import Row, StepPlan


class _Call(NamedTuple):
    """A call is one run of every self-attention segment, of every cross-attention segment, or of the tail."""

    bucket: Bucket
    sizes: GraphSizes
    packed_inputs: Tensor
    buffer: Indices  # This is the host's copy of the self-attention call's inputs.
    tail_indices: Tensor | None = None  # In prefill, the tail runs on only these tokens.


class Forward:
    """`Forward` packs a step's rows, picks their buckets, and runs the decoder's segments as graphs."""

    def __init__(
        self,
        model: Model,
        backend: Backend,
        caches: Caches,
        graphs: Graphs,
        copier: CopyStage,
        bounds: StepBounds,
        last_token_ids: Tensor | None,
        query_buffers: Mapping[int, Tensor],
        head: DraftHead | None = None,
    ) -> None:
        self._spec = spec = model.spec
        self._backend = backend
        self._graphs = graphs
        self._media_embeddings = caches.embeddings
        self._bounds = bounds
        self._decodes_in_place = bounds.decodes_in_place and backend.pads
        self._fuses_cross_attention = spec.fuses_cross_attention
        segments_on = partial(segments_of, model, caches, query_buffers, backend.compiles_regions)
        self._segments = self._verify_segments = segments_on(caches.layers)
        self._max_verify_rows = graphs.buckets.max_size(Phase.VERIFY, "batch")
        self._rollback = None
        if spec.has_states and self._max_verify_rows:
            layers = [layer.attn for layer in model.decoder.layers]
            self._rollback = RollbackStage(
                layers, caches.layers[: len(layers)], backend, graphs, self._max_verify_rows, bounds.query_len
            )
            self._verify_segments = segments_on(self._rollback.caches)
        self._verified: VerifiedRows | None = None  # The states of these rows wait for `commit`.
        # The layouts and packers are indexed by `GraphSizes.layout`.
        self._layouts = [Layout.of(graphs.buckets, is_decode, spec, bounds) for is_decode in (False, True)]
        if bounds.query_len > 1:
            self._layouts.append(Layout.of_verify(graphs.buckets, spec, bounds, backend.pads))
        max_tokens = max(layout.token_ids.capacity for layout in self._layouts)
        self._packers = [
            Packer(
                layout,
                bounds.windows,
                caches.block_sizes,
                caches.placements,
                copier.compact,
                max_tokens,
                bounds.shares_within_step,
            )
            for layout in self._layouts
        ]
        # The buffer has a spare last row, which the padding of a cross-attention segment reads and writes.
        self._hidden_buffer = backend.zeros(max_tokens + 1, spec.hidden_size, dtype=backend.activation_dtype)
        self._layer_inputs = None  # The embedding region leaves the per-layer embeddings in this buffer.
        if spec.layer_input_size:
            shape = (max_tokens, len(spec.attention), spec.layer_input_size)
            self._layer_inputs = backend.zeros(*shape, dtype=backend.activation_dtype)
        self._follower = None
        if head:
            assert last_token_ids is not None
            self._follower = HeadFollower(
                head, spec, backend, caches, graphs, bounds.limits, last_token_ids, self._hidden_buffer
            )
        self._traced = TracedDecoder(
            model,
            backend,
            self._segments,
            self._layouts,
            caches.block_sizes,
            self._decodes_in_place,
            last_token_ids,
            self._follower.taps if self._follower else {},
        )

    def __call__(self, step: StepPlan) -> Tensor:
        """Launches the forward pass, and returns the hidden states of the packed tokens, followed by padding.

        The result is the shared buffer, so the next step overwrites it. In a model with a tail, only the
        tokens that need logits have passed every layer.
        """
        self_call, *cross_calls = self._calls(step)
        self._verified = self._verified_rows(step, self_call)
        for index, segment in enumerate(self._verify_segments if step.has_drafts else self._segments):
            calls = cross_calls if segment.is_cross else [self_call]
            if segment.is_tail and not step.is_decode:
                calls = self._tail_calls(step, self_call)
            for bucket, sizes, packed_inputs, _, tail_indices in calls:
                if not self._graphs.runs(bucket.phase):
                    continue
                # A graph replay would copy any argument that the graph does not read, so those are None.
                media_embeddings = self._media_embeddings if index == 0 and not step.is_decode else None
                additions = None if step.is_decode else segment.additions
                graph = self._graphs.get(
                    bucket, (index, sizes), partial(self._traced.run_segment, index, sizes)
                )
                graph(
                    packed_inputs,
                    tail_indices,
                    self._hidden_buffer,
                    self._layer_inputs,
                    segment.caches,
                    segment.query_buffers,
                    media_embeddings,
                    additions,
                )
        bucket, sizes, _, buffer, _ = self_call
        if self._follower and self._graphs.runs(bucket.phase):
            starts = row_starts(step, self._backend.pads)
            layout = self._layouts[sizes.layout]
            self._follower(PackedStep(step.rows, starts, bucket, sizes.tokens, layout, buffer))
        return self._hidden_buffer

    def commit(self, counts: Sequence[int]) -> None:
        """Advances any recurrent states over each row's first `counts` tokens in the last verify step."""
        if self._rollback and self._verified:
            self._rollback.commit(self._verified, counts)
            self._verified = None

    def _verified_rows(self, step: StepPlan, self_call: _Call) -> VerifiedRows | None:
        """Returns what `commit` must know about the step, or None if the step leaves nothing to commit."""
        bucket = self_call.bucket
        if not (self._rollback and step.has_drafts and self._graphs.runs(bucket.phase)):
            return None
        rows = bucket.shape[0] if self._backend.pads else len(step.rows)
        return VerifiedRows(bucket, rows, step.rows, row_starts(step, self._backend.pads))

    def _calls(self, step: StepPlan) -> list[_Call]:
        """Picks the step's buckets and uploads its inputs. The first call is that of self-attention.

        For in-place decode, packing also launches the swaps that bring the step's blocks into its buckets.
        """
        rows, is_decode = step.rows, step.is_decode
        shape, cross = self._shapes(step)
        buckets = list(map(self._graphs.fit, (shape, *cross.values())))
        sizes = [self._sizes(bucket, rows, is_cross=index > 0) for index, bucket in enumerate(buckets)]
        extents = {}
        if is_decode and self._decodes_in_place:
            extents = {cache: max(x.blocks[cache] for x in sizes) for cache in TOKEN_CACHES}

        packer = self._packers[sizes[0].layout]
        buffer = packer.pack(step, extents)
        if sizes[0].states:
            starts = row_starts(step, self._backend.pads) if step.has_drafts else ()
            pack_states(buffer[packer.layout.states.start :], sizes[0].states, rows, starts)
        inputs = [self._backend.upload(buffer)]
        for row in cross:
            inputs.append(
                inputs[0] if row is None else self._backend.upload(packer.for_cross_row(buffer, step, row))
            )
        return [_Call(*call, buffer) for call in zip(buckets, sizes, inputs, strict=True)]

    def _shapes(self, step: StepPlan) -> tuple[Bucket, dict[int | None, Bucket]]:
        """Returns the step's size in self-attention, and its calls as `cross_attention_calls` gives them."""
        rows = step.rows
        if not step.has_drafts:
            shape = self_attention_shape(rows, step.is_decode, self._bounds)
            if self._fuses_cross_attention:
                return shape, {}
            return shape, cross_attention_calls(rows, step.is_decode, self._graphs.buckets)
        shapes = verify_shapes(rows, self._bounds)
        if not self._backend.pads:  # Each token is then a row of its own, so the batch counts tokens.
            shapes = [
                Bucket(phase, (sum(len(row.token_ids) for row in of_phase), blocks))
                for (phase, (_, blocks)), of_phase in zip(
                    shapes, (rows, [row for row in rows if row.cross]), strict=False
                )
            ]
        return shapes[0], {None: shapes[1]} if len(shapes) > 1 else {}

    def _tail_calls(self, step: StepPlan, self_call: _Call) -> list[_Call]:
        """Returns the tail's calls in a prefill step, which share the bucket and inputs of self-attention."""
        calls = tail_calls(step.rows, self_call.sizes.tokens if self._backend.pads else None)
        return [self_call._replace(tail_indices=self._backend.upload(indices)) for indices in calls]

    def _sizes(self, bucket: Bucket, step_rows: Sequence[Row], is_cross: bool) -> GraphSizes:
        """Returns the sizes of a self-attention or cross-attention segment's graph for this bucket."""
        is_decode = bucket.phase in DECODE_PHASES
        tokens, blocks = bucket.shape[-2:]  # A prefill bucket's first axis is its number of prompts.
        layout = DECODE if is_decode else PREFILL
        repeats = 1  # The block table lists each block at most this many times.
        if bucket.phase in VERIFY_PHASES:
            layout = VERIFY
            if self._backend.pads:
                tokens *= self._bounds.query_len
            else:
                repeats = self._bounds.query_len
        if is_cross:
            return GraphSizes(layout, is_decode, True, tokens, NumBlocks(0, blocks * repeats))
        rows = bucket.shape[0]
        media_blocks = rows if self._fuses_cross_attention else 0
        if is_decode and self._decodes_in_place:
            media_blocks = min(media_blocks, self._bounds.media_blocks)
        read = NumBlocks(blocks * repeats, media_blocks, self._bounds.window_blocks_in(bucket) * repeats)
        states = self._state_sizes(layout, rows, tokens, step_rows)
        return GraphSizes(layout, is_decode, False, tokens, read, rows == 1 and not blocks, states)

    def _state_sizes(
        self, layout: int, rows: int, tokens: int, step_rows: Sequence[Row]
    ) -> StateSizes | None:
        """Returns the sizes of the recurrent layers in a bucket of these rows and tokens, or None."""
        pads = self._backend.pads
        if layout == VERIFY and not pads:
            # A replayed step is padded with empty rows, so that one recording serves each number of tokens.
            is_replayed = tokens <= self._backend.max_replayed_rows
            rows = min(tokens, self._max_verify_rows) if is_replayed else len(step_rows)
        query_len = self._bounds.query_len if layout == VERIFY else 1
        states = StateSizes.padded(self._spec, layout != PREFILL, rows, tokens, query_len)
        return states.trimmed(step_rows) if states and layout == PREFILL and not pads else states
