"""This package defines the engine's settings, from which `LLM`'s arguments and the CLI's flags derive."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, StrictStr

from hpu_mm.config.limits import Limits as Limits
from hpu_mm.config.setting_types import (
    DEFAULT_MAX_ITEMS,
    KERNELS,
    CacheDtype,
    Dtype,
    ExecutorName,
    HostNames,
    ItemCounts,
    KernelNames,
    LoadFormat,
    MaxLogprobs,
    OptionalPath,
    PathText,
    Quantization,
    video_sampling,
)
from hpu_mm.config.speculative import SpeculativeConfig, notices_of_ignored_keys
from hpu_mm.config.vllm_options import (
    advice_for_unknown,
    merged_settings,
    translate_vllm_options,
    vllm_options,
    with_renamed,
)
from hpu_mm.errors import ConfigError
from hpu_mm.sampling_params import MAX_LOGPROBS
from hpu_mm.utils.validation import Integer, Number, PositiveInteger, option, validate_fields

logger = logging.getLogger(__name__)

Truncation = Literal["auto", "disabled"]

DEFAULT_MAX_MODEL_LEN = 8192
_BLOCK_SIZE = 128  # A card's decode attention needs large blocks.
# A pooling model never decodes, and only whole blocks are shared, so small ones let it share a short query.
_POOLING_BLOCK_SIZE = 16
_DECODE_PIXELS_PER_ENGINE = 3 * 2**26  # This admits five photos at once, too few for a host's cards.
_MAX_ENGINES = 64  # Each engine is a process, so a mistyped number must not exhaust the host.
INSTEAD_OF_INC = (
    "use --quantization fp8, which needs no calibration, and --kv-cache-dtype fp8; "
    "an FP8 checkpoint needs no setting"
)


def flag_name(setting: str) -> str:
    """Returns a setting's command-line flag, such as --max-num-seqs for max_num_seqs."""
    return f"--{setting.replace('_', '-')}"


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """An `EngineConfig` holds the engine's settings, and validates them on construction.

    Each field is both an argument of `LLM` and a command-line flag.
    """

    model: PathText
    revision: StrictStr | None = option(
        None, "the branch, tag or commit of the model on the Hugging Face hub"
    )
    download_dir: OptionalPath = option(
        None, "the folder for downloads from the hub (default: the Hugging Face cache)"
    )
    tokenizer: OptionalPath = option(
        None, "the hub id or folder to load the tokenizer from (default: the model's)"
    )
    tokenizer_revision: StrictStr | None = option(
        None, "the branch, tag or commit of the tokenizer on the hub"
    )
    hf_overrides: dict[Any, Any] | None = option(None, "values that replace those in the model's config.json")
    runner: Literal["auto", "generate", "pooling"] = option(
        "auto",
        "what the model does: generate, pooling to embed or rerank, "
        "or auto for pooling if the checkpoint has a modules.json",
    )
    chat_template: OptionalPath = option(
        None, "a Jinja chat template to use in place of the model's, as a file or as text"
    )
    default_chat_template_kwargs: dict[Any, Any] | None = option(
        None, "default variables for the chat template, which a request can override"
    )
    generation_config: OptionalPath = option(
        "auto",
        "the source of the default sampling parameters: auto for the model's generation_config.json, "
        "vllm for no such file, or a folder that holds one",
    )
    override_generation_config: dict[Any, Any] | None = option(
        None,
        "default sampling parameters that replace those of generation_config.json; "
        "the key max_new_tokens caps every answer",
    )
    reasoning_parser: Literal["qwen3", "deepseek_r1", "gemma4"] | None = option(
        None,
        "qwen3 or deepseek_r1 for <think> tags, or gemma4 for a thought channel, to return the thinking "
        "apart from the answer (default: Qwen3, Qwen3.5 and Gemma 4 models do so)",
    )
    device: Literal["auto", "hpu", "cpu", "cuda"] = option(
        "auto", "the device to run on: hpu, cpu, cuda, or auto for a Gaudi card if there is one, else the CPU"
    )
    dtype: Dtype = option(
        "auto", "the dtype of weights and activations: bfloat16, float32, or auto for bfloat16"
    )
    load_format: LoadFormat = option(
        "auto", "auto or safetensors to load the checkpoint's weights, or dummy to use random weights"
    )
    quantization: Quantization = option(
        None,
        "fp8, to quantize the weights while loading; an FP8 or 4-bit checkpoint needs no setting, "
        "but the name of its own method, such as awq, is accepted",
    )
    kv_cache_dtype: CacheDtype = option(
        "auto",
        "the dtype of the KV cache: auto for the model's, or fp8 for half the memory and less accuracy",
    )
    merge_lora: OptionalPath = option(None, "a LoRA adapter to merge into the weights while loading")
    enable_lora: StrictBool = option(False, "let each request choose a LoRA adapter")
    max_loras: PositiveInteger = option(1, "the maximum number of LoRA adapters in one batch")
    max_lora_rank: PositiveInteger = option(16, "the maximum rank of a LoRA adapter")
    max_model_len: Annotated[Integer, Field(ge=2)] | None = option(
        None,
        "the context length, in tokens of prompt and answer together "
        f"(default: the model's, up to {DEFAULT_MAX_MODEL_LEN})",
    )
    max_num_seqs: PositiveInteger = option(32, "the maximum number of sequences that run at once")
    max_num_prefill_seqs: PositiveInteger | None = option(
        None,
        "the maximum number of prompts in one prefill step "
        "(default: 4, or 8 for Qwen3.5, or max_num_seqs for an embedder or a reranker)",
    )
    max_num_batched_tokens: PositiveInteger = option(
        2048, "the maximum number of tokens in one prefill step; a longer prompt is prefilled in chunks"
    )
    limit_mm_per_prompt: ItemCounts | None = option(
        None,
        "the most media items of each kind in one prompt (default: image=4,video=1, and audio=4 in a chat)",
    )
    truncation: Truncation = option(
        "disabled",
        "what happens to a chat with more media than fits: disabled refuses it, and auto drops its oldest "
        "media; a request's own truncation wins",
    )
    block_size: PositiveInteger | None = option(
        None,
        "the number of tokens in a block of the KV cache "
        f"(default: {_BLOCK_SIZE}, or {_POOLING_BLOCK_SIZE} for an embedder or a reranker)",
    )
    gpu_memory_utilization: Annotated[Number, Field(gt=0, le=1)] = option(
        0.9, "the fraction of the device's total memory that the engine may use"
    )
    num_gpu_blocks_override: PositiveInteger | None = option(
        None, "the number of blocks in the KV cache (default: set by the memory profile)"
    )
    window_cache_seqs: PositiveInteger | None = option(
        None,
        "the number of sequences that the cache of sliding-window layers holds, in a model such as Gemma 3 "
        "(default: set from the limits)",
    )
    num_state_snapshots: PositiveInteger | None = option(
        None,
        "the number of recurrent states that the prefix cache keeps, in a model such as Qwen3.5 "
        "(default: a quarter of the caches' memory)",
    )
    enforce_eager: StrictBool = option(False, "run the model without HPU graphs and without torch.compile")
    encoder_graphs: StrictBool = option(
        True, "capture the media encoder in HPU graphs, like the language model"
    )
    disabled_kernels: KernelNames | None = option(
        None, f"the fused Gaudi kernels to replace with plain operators: any of {','.join(KERNELS)}"
    )
    decode_attention: Literal["in_place", "gather"] = option(
        "in_place",
        "how a card's decode step reads the caches: in_place, or gather to copy the blocks that it needs",
    )
    fast_softmax: StrictBool = option(False, "use Gaudi's faster and less exact softmax in fused attention")
    compiler_inference_mode: StrictBool = option(
        False, "turn on the inference mode of Gaudi's graph compiler, which may speed up FP8"
    )
    enable_prefix_caching: StrictBool = option(
        True, "reuse the KV cache blocks of a prefix that prompts share"
    )
    max_cached_tokens: PositiveInteger | None = option(
        None,
        "how many tokens of finished requests the prefix cache and the encoder cache keep "
        "(default: all that fit, or 8,192 in a folder run)",
    )
    speculative_config: dict[Any, Any] | None = option(
        None,
        'how to draft tokens for speculative decoding, such as {"method": "ngram", '
        '"num_speculative_tokens": 4}; the method is ngram, draft_model, mtp or eagle3',
    )
    scheduling_policy: Literal["priority", "fcfs"] = option(
        "priority",
        "the order of requests: priority, or fcfs (first come, first served), "
        "which refuses a request that sets a priority",
    )
    max_logprobs: MaxLogprobs = option(
        MAX_LOGPROBS,
        f"the maximum number of top logprobs that a request may ask for per token, up to {MAX_LOGPROBS}",
    )
    tensor_parallel_size: PositiveInteger = option(
        1, "the number of cards to split the model over, by tensor parallelism"
    )
    data_parallel_size: Annotated[Integer, Field(ge=1, le=_MAX_ENGINES)] = option(
        1, "the number of engines to run on this host, each with its own cards, by data parallelism"
    )
    distributed_executor_backend: ExecutorName = option(
        None,
        "how the workers run: mp for local processes, or ray for Ray actors (default: mp for several cards)",
    )
    mm_processor_kwargs: dict[Any, Any] | None = option(
        None, "settings for the model's image and video preprocessing, such as max_pixels"
    )
    media_io_kwargs: dict[Any, Any] | None = option(
        None, 'how frames are sampled from videos, such as {"video": {"num_frames": 16}}'
    )
    profile_dir: OptionalPath = option(
        None, "the folder for the profiler traces of start_profile (default: VLLM_TORCH_PROFILER_DIR)"
    )
    bucket_plan: OptionalPath = option(
        None, "a file with the buckets (padded shapes) to use in place of the default ones, from hpu-mm plan"
    )
    recipe_cache: OptionalPath = option(
        None, "a folder that keeps Gaudi's compiled graphs (recipes), so that later starts are faster"
    )
    record_trace: OptionalPath = option(
        None, "a CSV file to append each request's arrival time and sizes to, for hpu-mm plan"
    )
    allowed_local_media_path: OptionalPath = option(
        None, "the folder from which requests may read media by file: URLs"
    )
    allow_private_media_hosts: bool | None = option(
        None,
        "fetch media from private, loopback and link-local addresses (default: off in a server, else on)",
    )
    allowed_media_domains: HostNames | None = option(
        None, "the only hosts that media may be fetched from; a listed host may have a private address"
    )
    media_timeout: Annotated[Number, Field(gt=0, le=3600)] = option(
        20.0, "the time limit for downloading one media file, in seconds"
    )
    max_media_bytes: PositiveInteger = option(2**28, "the maximum size of one media file, in bytes")
    max_image_pixels: PositiveInteger = option(
        2**27, "the maximum number of pixels in one image, checked before the image is decoded"
    )
    max_decode_pixels: PositiveInteger | None = option(
        None,
        "the maximum number of pixels or audio samples being decoded at once, over all requests "
        "(default: 201 million for each engine)",
    )
    max_video_frames: PositiveInteger = option(256, "the maximum number of frames taken from one video")
    max_audio_seconds: PositiveInteger = option(3600, "the maximum length of one recording, in seconds")
    max_schema_bytes: PositiveInteger = option(
        2**17, "the maximum size of a structured output's schema, pattern or grammar, in bytes"
    )
    max_schema_depth: PositiveInteger = option(
        48, "the maximum nesting depth of a structured output's JSON schema"
    )
    worker_timeout: Annotated[Number, Field(gt=0, le=1e6)] = option(
        120.0, "the seconds after which a worker that does not answer counts as hung"
    )
    seed: Integer | None = option(
        0, "the random seed for requests that set none; a server draws a random one unless this is given"
    )

    @classmethod
    def from_arguments(cls, **arguments: Any) -> "EngineConfig":
        """Builds a config from the arguments of `LLM`, which may include options that only vLLM has.

        An argument of None takes its default, except that `seed=None` asks for a random seed.
        """
        known = [setting.name for setting in fields(cls)]
        foreign = {name: arguments.pop(name) for name in sorted(arguments.keys() - known)}
        for name in foreign:
            if name not in vllm_options():
                hint = (
                    advice_for_unknown(name, with_renamed(known)) or f"the arguments are {', '.join(known)}"
                )
                raise ConfigError(f"unknown argument {name}; {hint}")
        given = {name: x for name, x in arguments.items() if x is not None or name in ("model", "seed")}
        translated = translate_vllm_options(foreign)
        if server_settings := sorted(translated.keys() - known):
            raise ConfigError(
                f"{server_settings[0]} is a setting of the server, not the engine; leave it out"
            )
        config = cls(**merged_settings(given, translated))
        for notice in notices_of_ignored_keys(config.speculative_config):
            logger.warning("%s", notice)
        return config

    def __post_init__(self) -> None:
        if not self.model:
            raise ConfigError("model must be a hub id or a folder")
        if str(self.quantization) == "inc":
            raise ConfigError(
                f"quantization inc (Intel Neural Compressor) is not supported; {INSTEAD_OF_INC}"
            )
        validate_fields(self, ConfigError)
        video_sampling(self.media_io_kwargs, ConfigError)
        if self.speculative_config:
            SpeculativeConfig.of(self.speculative_config)
        if self.data_parallel_size > 1 and self.device == "cuda":
            raise ConfigError("device cuda runs on one GPU; leave out data_parallel_size")
        if self.data_parallel_size > 1 and self.distributed_executor_backend == "ray":
            raise ConfigError(
                "data_parallel_size runs its engines on this host, without Ray; leave out "
                "distributed_executor_backend, or run hpu_mm.server.replicas with Ray Serve"
            )

    @property
    def speculation(self) -> SpeculativeConfig | None:
        """Returns the keys of `speculative_config` with their defaults, or None if speculation is off."""
        return SpeculativeConfig.of(self.speculative_config) if self.speculative_config else None

    @property
    def kernels_off(self) -> list[str]:
        """Returns the names in `disabled_kernels` as a list."""
        return (self.disabled_kernels or "").replace(",", " ").split()

    @property
    def decode_budget(self) -> int:
        """Returns `max_decode_pixels`, whose default grows with the engines that the decoders must supply."""
        return self.max_decode_pixels or _DECODE_PIXELS_PER_ENGINE * self.data_parallel_size

    @property
    def may_use_card(self) -> bool:
        return self.device in ("auto", "hpu")

    @property
    def runs_in_process(self) -> bool:
        """Returns whether there is a single worker, which runs in the engine's process."""
        return self.tensor_parallel_size == 1 and self.distributed_executor_backend is None

    @property
    def adapter_to_merge(self) -> str | None:
        """Returns the LoRA adapter that `merge_lora` names, or None for the word "none".

        That word loads a model without the adapter that is stored in the model's folder.
        """
        return None if self.merge_lora == "none" else self.merge_lora

    @property
    def card_dtype(self) -> str:
        """Returns the name of the model's dtype, with "auto" resolved to bfloat16."""
        return "bfloat16" if self.dtype == "auto" else self.dtype

    def limits(
        self,
        max_positions: int,
        kinds: Iterable[str],
        prefill_seqs: int = 4,
        max_items: Mapping[str, int] = DEFAULT_MAX_ITEMS,
        is_pooling: bool = False,
    ) -> Limits:
        """Resolves the limits for a model with `max_positions` positions and the modalities in `kinds`.

        `prefill_seqs` and `max_items` are the model's defaults for `max_num_prefill_seqs` and
        `limit_mm_per_prompt`. A limit that no request or step could reach is lowered. It raises `ConfigError`
        if `max_model_len` exceeds `max_positions`.
        """
        max_model_len = self.max_model_len or min(max_positions, DEFAULT_MAX_MODEL_LEN)
        if max_model_len > max_positions:
            raise ConfigError(
                f"max_model_len is {max_model_len}, but the model has {max_positions} positions; "
                "lower max_model_len"
            )
        prefill_seqs = min(
            self.max_num_prefill_seqs or prefill_seqs, self.max_num_seqs, self.max_num_batched_tokens
        )
        counts = {**DEFAULT_MAX_ITEMS, **max_items, **(self.limit_mm_per_prompt or {})}
        return Limits(
            max_model_len=max_model_len,
            max_num_seqs=self.max_num_seqs,
            max_num_prefill_seqs=prefill_seqs,
            max_num_batched_tokens=min(self.max_num_batched_tokens, prefill_seqs * max_model_len),
            block_size=self.block_size or (_POOLING_BLOCK_SIZE if is_pooling else _BLOCK_SIZE),
            max_items={kind: min(int(counts[kind]), max_model_len - 1) for kind in kinds},
            max_video_frames=self.max_video_frames,
            max_loras=self.max_loras if self.enable_lora else 0,
            num_speculative_tokens=self.speculation.num_speculative_tokens if self.speculation else 0,
            is_pooling=is_pooling,
        )


def serving_config(**arguments: Any) -> EngineConfig:
    """Builds a config with the defaults for serving: no media from private addresses, and a random seed.

    A server's requests are untrusted, and its replicas must not all sample the same tokens.
    """
    config = EngineConfig.from_arguments(**{"seed": None, **arguments})
    return replace(config, allow_private_media_hosts=bool(config.allow_private_media_hosts))
