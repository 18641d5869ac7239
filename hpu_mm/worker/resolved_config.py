"""This module combines the engine's settings with the model's config files, without weights or a device."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import torch

from hpu_mm import env
from hpu_mm.bucketing.bounds import StepBounds, TowerBounds
from hpu_mm.bucketing.buckets import BucketPlan
from hpu_mm.bucketing.defaults import default_buckets
from hpu_mm.bucketing.given import GivenBuckets
from hpu_mm.bucketing.plan_file import given_buckets
from hpu_mm.config import DEFAULT_MAX_MODEL_LEN, INSTEAD_OF_INC, EngineConfig, Limits
from hpu_mm.errors import ConfigError, DoesNotFitError, ModelError
from hpu_mm.loading.checkpoint import ADAPTER_CONFIG, Checkpoint, Repository
from hpu_mm.loading.pooling import Pooling, read_pooling
from hpu_mm.loading.quantization import Fp8Format, Int4Format, read_quantization, require_method
from hpu_mm.loading.tensor_sources import TensorFiles
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.lora.conventions import changed_preprocessing
from hpu_mm.lora.peft_files import PeftAdapter
from hpu_mm.media import Media
from hpu_mm.models import open_family
from hpu_mm.models.drafters import open_head
from hpu_mm.models.drafters.protocol import HeadFamily
from hpu_mm.models.protocol import Family
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.spec import CacheKind, MediaSpec, ModelSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvedConfig:
    """A `ResolvedConfig` joins the settings to a checkpoint, and derives the limits, spec and buckets."""

    config: EngineConfig
    checkpoint: Checkpoint
    family: Family
    given_buckets: GivenBuckets | None
    stored_format: Fp8Format | Int4Format | None  # This is set if the checkpoint's weights are quantized.
    merged_adapter: PeftAdapter | None  # This LoRA adapter is merged into the weights during loading.
    pooling: Pooling | None  # This is set if the model embeds or reranks, and so generates nothing.
    is_drafter: ClassVar[bool] = False

    @classmethod
    def read(cls, config: EngineConfig) -> "ResolvedConfig":
        """Reads the model's config files, and raises if the settings cannot work with that model."""
        checkpoint, adapter, stored_format = _open_model(config)
        if config.quantization and config.quantization != "fp8":
            require_method(config.quantization, stored_format, checkpoint.name)
            config = replace(config, quantization=None)  # From here on, the setting means only FP8.
        if adapter and (trained := changed_preprocessing(adapter, checkpoint, config)):
            logger.info("Using the mm_processor_kwargs that the adapter was trained with: %s", trained)
            config = replace(config, mm_processor_kwargs={**trained, **(config.mm_processor_kwargs or {})})
        family = open_family(checkpoint, config.mm_processor_kwargs or {})
        pooling = _pooling_of(config, checkpoint, family, adapter)
        given = given_buckets(config.bucket_plan, is_pooling=pooling is not None)
        merged_adapter = PeftAdapter(adapter, family.current_name) if adapter else None
        resolved = cls(config, checkpoint, family, given, stored_format, merged_adapter, pooling)
        if env.has_inc_config():
            if not resolved.has_fp8_weights:
                raise ConfigError(
                    f"QUANT_CONFIG is set, but hpu-mm does not read it; unset the variable, "
                    f"or {INSTEAD_OF_INC}"
                )
            logger.warning("QUANT_CONFIG is not read: hpu-mm's FP8 needs no calibration")
        override = config.num_gpu_blocks_override
        request = resolved.largest_request
        if override and override < request.kv:
            raise DoesNotFitError(
                f"one request of max_model_len {resolved.limits.max_model_len} needs {request.kv} KV blocks, "
                f"and num_gpu_blocks_override is {override}; raise the override, or lower max_model_len"
            )
        resolved.require_coverage(resolved.min_blocks)
        return resolved

    def with_settings(self, **changes: Any) -> "ResolvedConfig":
        """Returns the same model under other settings, without asking the hub for its draft head again."""
        changed = replace(self, config=replace(self.config, **changes))
        if "speculative_config" not in changes:
            vars(changed)["head"] = self.head  # This fills the cached property.
        return changed

    @cached_property
    def limits(self) -> Limits:
        """Returns the engine's limits, adjusted with a warning if the model cannot run with them."""
        config = self.config
        max_positions = self.family.max_positions
        if self.family.context_is_fixed and (config.max_model_len or 0) > max_positions:
            logger.warning(
                "This model's context is fixed at %d tokens, so max_model_len is lowered to match",
                max_positions,
            )
            config = replace(config, max_model_len=max_positions)
        if self.pooling and not config.max_model_len and (declared := self.pooling.format.max_seq_length):
            config = replace(config, max_model_len=min(declared, max_positions, DEFAULT_MAX_MODEL_LEN))
        family = self.family
        limits_with = partial(
            config.limits,
            max_positions,
            family.inputs,
            max_items=family.default_max_items,
            is_pooling=self.pooling is not None,
        )
        limits = limits_with(prefill_seqs=family.default_prefill_seqs)
        # It takes many short prompts to fill a pooling step. They are packed, so their number costs nothing
        # unless each has a recurrent state.
        if self.pooling and not family.describe(limits).has_states:
            limits = limits_with(prefill_seqs=config.max_num_seqs)
        item_tokens = min(self.family.whole_item_tokens, limits.max_model_len)
        if limits.allows_media and limits.max_num_batched_tokens < item_tokens:
            logger.warning(
                "An image must fit in one prefill step, so max_num_batched_tokens is raised to %d",
                item_tokens,
            )
            limits = replace(limits, max_num_batched_tokens=item_tokens)
        return limits

    @cached_property
    def head(self) -> HeadFamily | None:
        """Returns the family of the draft head, if the method of speculation has one."""
        speculation = self.config.speculation
        if self.is_drafter or not speculation or speculation.method not in ("mtp", "eagle3"):
            return None
        return open_head(speculation, self.checkpoint, self.config.download_dir)

    @cached_property
    def spec(self) -> ModelSpec:
        """Returns the spec of the model and of any draft head, for one tensor-parallel rank."""
        ranks = self.config.tensor_parallel_size
        spec = self.family.spec(self.limits, ranks)
        if self.config.kv_cache_dtype == "fp8":
            spec = spec.with_fp8_caches()
        if self.head:
            spec = spec.with_head(self.head.describe(spec, ranks), self.limits.num_speculative_tokens)
        return spec

    @property
    def fp8_format(self) -> Fp8Format | None:
        return self.stored_format if isinstance(self.stored_format, Fp8Format) else None

    @property
    def int4_format(self) -> Int4Format | None:
        return self.stored_format if isinstance(self.stored_format, Int4Format) else None

    @property
    def has_fp8_weights(self) -> bool:
        return bool(self.config.quantization or self.fp8_format)

    @property
    def unused_tensors(self) -> str:
        """Returns a regular expression for the checkpoint's tensors that need not be loaded.

        The expression also matches the tensors of any tower whose media the limits forbid, and an embedder's
        LM head.
        """
        unused = f"{self.family.unused_tensors}|{self.family.idle_tower_tensors(self.limits)}"
        return rf"{unused}|\blm_head\." if self.pooling and self.pooling.task == "embed" else unused

    def tensor_files(self, widened_dtype: torch.dtype = torch.float32) -> TensorFiles:
        """Opens the checkpoint's weights, whose 4-bit matrices will be widened to `widened_dtype`."""
        paths = self.checkpoint.weight_files()
        return TensorFiles(paths, self.stored_format, widened_dtype, may_be_bare=self.pooling is not None)

    @cached_property
    def tokenizer_files(self) -> Repository:
        """Returns the repository that holds the tokenizer, which by default is the checkpoint."""
        config = self.config
        if not (config.tokenizer or config.tokenizer_revision):
            return self.checkpoint
        return Repository(config.tokenizer or config.model, config.tokenizer_revision, config.download_dir)

    def load_tokenizer(self) -> Tokenizer:
        """Loads the tokenizer, with the tokens and chat templates of any merged adapter."""
        merged = self.merged_adapter.repository if self.merged_adapter else None
        return Tokenizer(self.tokenizer_files, merged, self.config.chat_template)

    @property
    def running_states(self) -> int:
        """Returns how many blocks of a recurrent model's state cache the running sequences may hold."""
        return self.limits.max_num_seqs

    @property
    def largest_request(self) -> NumBlocks:
        """Returns the blocks of each cache that the largest allowed request needs."""
        bounds = self.bounds(NumBlocks(0, 0))
        held = {cache: bounds.blocks_held(cache) for cache in bounds.windows}
        media = self.spec.media.request_blocks if self.spec.media else 0
        return NumBlocks(held[CacheKind.KV], media, held.get(CacheKind.WINDOW, 0), int(bounds.has_states))

    @property
    def min_blocks(self) -> NumBlocks:
        """Returns the smallest cache sizes: one largest request, or else `num_gpu_blocks_override`.

        The state cache holds a state for every sequence that may run. With prefix caching, each prompt of a
        prefill step can also read one snapshot and write one.
        """
        request = self.largest_request
        if request.state:
            step = 2 * self.limits.max_num_prefill_seqs
            snapshots = max(step, self.config.num_state_snapshots or 0) * self.config.enable_prefix_caching
            request = request._replace(state=self.running_states + snapshots)
        if override := self.config.num_gpu_blocks_override:
            return request._replace(kv=override, window=override if request.window else 0)
        return request

    def bounds(self, blocks: NumBlocks) -> StepBounds:
        """Returns the bounds on a step's size when the caches have these numbers of blocks."""
        bounds = StepBounds(
            self.limits,
            self.spec.vocab_size,
            blocks.kv,
            window_blocks=blocks.window,
            windows=self.spec.windows,
            decodes_in_place=self.config.decode_attention == "in_place" and not self.pooling,
            has_states=self.spec.has_states,
            state_blocks=blocks.state,
            max_cached_tokens=self.config.max_cached_tokens,
        )
        if not (media := self.spec.media):
            return bounds
        has_cross_phases = self.spec.has_cross_attention and not self.spec.fuses_cross_attention
        tower = self._tower_bounds(media, media.largest)
        audio = media.largest_audio
        return replace(
            bounds,
            media_blocks=blocks.media,
            piece_tiles=tower.piece_tiles,
            item_tiles=tower.item_tiles,
            cross_tiles_per_sequence=media.request_blocks if has_cross_phases else 0,
            media_block_size=media.block_size,
            attends_to_media=self.spec.has_cross_attention,
            masks_every_row=self.spec.num_logits_processor_args > 0,
            whole_item_tokens=len(media.largest.slots) if self.spec.has_bidirectional_media else 0,
            encoder=tower.spec,
            audio_tower=self._tower_bounds(media, audio) if audio else None,
        )

    def _tower_bounds(self, media: MediaSpec, largest: Media) -> TowerBounds:
        """Returns the bounds of the tower whose largest item is `largest`."""
        return TowerBounds(
            self.family.encoder_within(self.limits, media, largest, self.config.tensor_parallel_size),
            piece_tiles=min(media.request_blocks, max(len(piece.tiles) for piece in largest.pieces)),
            item_tiles=min(media.request_blocks, largest.num_blocks),
        )

    def buckets(self, blocks: NumBlocks) -> BucketPlan:
        """Returns the user's bucket plan, or else the default one, for caches of these sizes."""
        return (self.given_buckets.buckets if self.given_buckets else default_buckets)(self.bounds(blocks))

    def require_coverage(self, blocks: NumBlocks) -> None:
        """Raises `ConfigError` if the user's buckets miss a step that caches of these sizes allow."""
        if self.given_buckets:
            self.given_buckets.require_coverage(self.bounds(blocks))


def _pooling_of(
    config: EngineConfig, checkpoint: Checkpoint, family: Family, adapter: Repository | None
) -> Pooling | None:
    """Returns how the model pools, if it does. A speech model cannot, nor can a model with speculation."""
    if family.needs_media and config.runner == "pooling":
        raise ConfigError(
            f"{checkpoint.name} is a speech model, which cannot embed or rerank; set runner to generate"
        )
    pooling = read_pooling(checkpoint, config, adapter, takes_media=bool(family.inputs))
    if pooling and config.speculation:
        raise ConfigError(
            f"{checkpoint.name} embeds or reranks, and generates no tokens to draft; "
            "leave out speculative_config"
        )
    return pooling


def _open_model(config: EngineConfig) -> tuple[Checkpoint, Repository | None, Fp8Format | Int4Format | None]:
    """Returns the base model's checkpoint, the adapter to merge into it, and the checkpoint's quantization.

    If `config.model` is itself an adapter, the checkpoint is the base model that the adapter names. Raises
    `ConfigError` if `merge_lora` is set as well, or if it is unset for a repository that holds both a model
    and an adapter.
    """
    given = Checkpoint(config.model, config.revision, config.download_dir, config.hf_overrides)
    if base := given.base_of_adapter():
        if config.merge_lora:
            raise ConfigError(
                f"{given.name} is an adapter itself; use its base as the model, or leave out merge_lora"
            )
        try:
            return base, given, read_quantization(base)
        except ModelError as error:
            raise ModelError(
                f"the adapter's base is {base.name}, and {error}. Give the base model as the model, "
                "and the adapter as merge_lora"
            ) from None
    has_adapter = given.has(ADAPTER_CONFIG) and any(
        file.startswith("adapter_model.") for file in given.file_names()
    )
    if has_adapter and not config.merge_lora:
        raise ConfigError(
            f"{given.name} holds both a model and an adapter, which the weights may or may not include; "
            f"set merge_lora to {given.name} to apply the adapter, or to none to leave it out"
        )
    adapter = (
        Repository(name, download_dir=config.download_dir) if (name := config.adapter_to_merge) else None
    )
    return given, adapter, read_quantization(given)
