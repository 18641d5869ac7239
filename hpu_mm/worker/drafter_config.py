"""This module derives a draft model's settings, limits and buckets from those of its target."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import BucketPlan, Phase
from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError, DoesNotFitError, ModelError
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.quantization import read_quantization
from hpu_mm.models import open_family
from hpu_mm.models.protocol import Family
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.spec import ModelSpec
from hpu_mm.worker.resolved_config import ResolvedConfig

# A recurrent drafter has spare states for this many rows. Larger batches gain little from drafts.
_MAX_ROWS_WITH_SPARE_STATES = 32


@dataclass(frozen=True)
class DrafterConfig(ResolvedConfig):
    """A `DrafterConfig` resolves the draft model of the method `draft_model`, which runs beside `target`."""

    target: ResolvedConfig
    is_drafter = True

    @classmethod
    def of(cls, target: ResolvedConfig) -> "DrafterConfig | None":
        """Reads the draft model's config files, or returns None if the target's settings name no such model.

        Raises if the model cannot be loaded, or cannot be split over the target's ranks.
        """
        config = target.config
        speculation = config.speculation
        if not (speculation and speculation.method == "draft_model" and speculation.model):
            return None
        with blaming_the_drafter(speculation.model):
            checkpoint = Checkpoint(speculation.model, speculation.revision, config.download_dir)
            family = open_family(checkpoint, {})
            if family.needs_media and not _shared_kinds(target, family):
                raise ConfigError(
                    f"it cannot run without {' or '.join(family.inputs)}, which the target does not take; "
                    "choose a drafter with the target's tokenizer, or use the method ngram"
                )
            if config.mm_processor_kwargs and _shared_kinds(target, family):
                family = open_family(checkpoint, config.mm_processor_kwargs)
            settings = _settings(target, checkpoint, family)
            stored_format = read_quantization(checkpoint)
            drafter = cls(settings, checkpoint, family, None, stored_format, None, None, target)
            _ = drafter.spec  # Building the spec checks the number of ranks.
        return drafter

    def following(self, target: ResolvedConfig) -> "DrafterConfig":
        """Returns the same drafter for a target with other limits, without reading any file again."""
        return replace(self, config=_settings(target, self.checkpoint, self.family), target=target)

    @cached_property
    def spec(self) -> ModelSpec:
        """Returns the drafter's spec without alignment heads, since only the target times words."""
        return replace(super().spec, alignment_heads=())

    @property
    def running_states(self) -> int:
        """Returns a state for each sequence, and one for each token that a round of drafting feeds it."""
        rows = min(self.limits.max_num_seqs, _MAX_ROWS_WITH_SPARE_STATES)
        return self.limits.max_num_seqs + rows * (1 + self.target.limits.num_speculative_tokens)

    @property
    def min_blocks(self) -> NumBlocks:
        """Returns the smallest cache sizes. An override that suits the target may not hold one request."""
        return NumBlocks(*map(max, super().min_blocks, self.largest_request))

    def bounds(self, blocks: NumBlocks) -> StepBounds:
        return replace(super().bounds(blocks), resumes_prefill=True)

    def buckets(self, blocks: NumBlocks) -> BucketPlan:
        """Returns the default buckets without logprobs. A given plan suits only the target's steps."""
        shapes = super().buckets(blocks).shapes
        sampler = [
            (batch, method, 0, *features)
            for batch, method, _, *features in shapes[Phase.SAMPLER]
            if batch <= self.limits.max_num_seqs
        ]
        return BucketPlan(shapes | {Phase.SAMPLER: sampler})


@contextmanager
def blaming_the_drafter(name: str) -> Iterator[None]:
    """Names the draft model in a start-up error from inside the `with` block."""
    try:
        yield
    except (ConfigError, DoesNotFitError, ModelError) as error:
        raise type(error)(f"the draft model {name} in speculative_config: {error}") from error.__cause__


def _shared_kinds(target: ResolvedConfig, family: Family) -> set[str]:
    """Returns the kinds of media that the target's limits allow and that the drafter's family takes."""
    return {kind for kind, count in target.limits.max_items.items() if count and kind in family.inputs}


def _settings(target: ResolvedConfig, checkpoint: Checkpoint, family: Family) -> EngineConfig:
    """Returns the target's settings without those that describe its weights, and with its resolved limits."""
    limits = target.limits
    kinds = _shared_kinds(target, family)
    return replace(
        target.config,
        model=checkpoint.name,
        speculative_config=None,
        hf_overrides=None,
        quantization=None,
        merge_lora=None,
        enable_lora=False,
        tokenizer=None,
        tokenizer_revision=None,
        max_model_len=min(limits.max_model_len, family.max_positions),
        max_num_prefill_seqs=limits.max_num_prefill_seqs,
        limit_mm_per_prompt={kind: limits.max_items[kind] if kind in kinds else 0 for kind in family.inputs},
    )
