"""Tells the scheduler where it may cut a prompt, and how much of a step the warmed-up buckets hold."""

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import BucketPlan, Phase
from hpu_mm.bucketing.shapes import cross_attention_shape, self_attention_shape
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.step import Row


class StepFitter:
    """The fitter answers from the bounds and the buckets alone, and changes no sequence."""

    def __init__(self, bounds: StepBounds, buckets: BucketPlan) -> None:
        self._bounds = bounds
        self._buckets = buckets
        self.has_cross_phases = bounds.cross_tiles_per_sequence > 0
        self._block_budgets: dict[tuple[Phase, int], int] = {}  # This memoizes `block_budget`.

    def chunk_length(self, sequence: Sequence, token_budget: int) -> int:
        """Returns how many of the sequence's remaining tokens to prefill within the token budget, maybe none.

        A chunk that does not finish the prompt normally ends on a block boundary, so that the next chunk's
        context has no partly filled block. It never ends inside a media item with bidirectional attention.
        """
        start = sequence.num_computed_tokens
        if len(sequence.token_ids) - start <= token_budget:
            return len(sequence.token_ids) - start
        end = start + token_budget - token_budget % self._bounds.chunk_alignment
        return self.cut_before_item(sequence, end) - start

    def cut_before_item(self, sequence: Sequence, end: int) -> int:
        """Returns `end`, moved back to the start of any image or video frame that a cut there would split.

        This applies only to models whose media tokens attend to each other bidirectionally.
        """
        spans = sequence.request.spans if self._bounds.whole_item_tokens else ()
        runs = (run for span in spans if span.start < end < span.end for run in span.bidirectional_runs)
        return next((run.start for run in runs if end in run), end)

    def has_buckets(self, rows: list[Row]) -> bool:
        """Returns whether a prefill step of these rows fits a bucket in each phase that it runs."""
        shapes = (
            self_attention_shape(rows, is_decode=False, bounds=self._bounds),
            cross_attention_shape(rows, is_decode=False) if self.has_cross_phases else None,
        )
        return all(shape is None or self._buckets.find(*shape) for shape in shapes)

    def block_budget(self, phase: Phase, num_rows: int) -> int:
        """Returns the most cache blocks that any bucket of this decode phase holds for `num_rows` rows."""
        if (budget := self._block_budgets.get((phase, num_rows))) is None:
            budget = max(
                (blocks for rows, blocks in self._buckets.shapes[phase] if rows >= num_rows), default=0
            )
            self._block_budgets[phase, num_rows] = budget
        return budget
