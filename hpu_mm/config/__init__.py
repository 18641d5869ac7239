"""The engine's settings. `LLM`'s arguments and the command line's flags both derive from `EngineConfig`."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from hpu_mm.config import rules
from hpu_mm.config.rules import COUNT, DEFAULT_MAX_ITEMS, KERNELS, PATH, SETTINGS
from hpu_mm.config.vllm_options import translate_vllm_options, vllm_options
from hpu_mm.errors import ConfigError
from hpu_mm.sampling_params import MAX_LOGPROBS
from hpu_mm.utils.validation import FLAG, TEXT, check_options, integer, number, one_of, option

DEFAULT_MAX_MODEL_LEN = 8192
INSTEAD_OF_INC = (
    "use --quantization fp8, which needs no calibration, and --kv-cache-dtype fp8; "
    "an FP8 checkpoint needs no setting"
)


def flag_name(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


@dataclass(frozen=True)
class Limits:
    """The bounds on requests and steps, with every default resolved."""

    max_model_len: int
    max_num_seqs: int
    max_num_prefill_seqs: int
    max_num_batched_tokens: int
    block_size: int
    max_items: Mapping[str, int]  # in one prompt, for each kind of media that the model takes
    max_video_frames: int
    max_loras: int = 0

    @property
    def allows_media(self) -> bool:
        return any(self.max_items.values())

    def __str__(self) -> str:
        names = (
            "max_model_len",
            "max_num_seqs",
            "max_num_prefill_seqs",
            "max_num_batched_tokens",
            "block_size",
        )
        counts = {name: getattr(self, name) for name in names}
        counts |= {f"{kind}s per prompt": count for kind, count in self.max_items.items()}
        return ", ".join(f"{name} {count}" for name, count in counts.items())


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str
    revision: str | None = option(None, TEXT, "branch, tag or commit of a hub model")
    download_dir: str | None = option(
        None, PATH, "where files from the hub are kept (default: its own cache)"
    )
    tokenizer: str | None = option(None, PATH, "a hub id or a folder with the tokenizer (default: the model)")
    tokenizer_revision: str | None = option(None, TEXT, "its branch, tag or commit")
    hf_overrides: Mapping[str, Any] | None = option(None, SETTINGS, "values in place of those in config.json")
    chat_template: str | None = option(None, PATH, "a Jinja file, or its text, in place of the model's")
    default_chat_template_kwargs: Mapping[str, Any] | None = option(
        None, SETTINGS, "variables of the chat template, unless a request sets them"
    )
    generation_config: str = option(
        "auto", PATH, "the defaults for sampling: auto for the model's, vllm for none, or a folder"
    )
    override_generation_config: Mapping[str, Any] | None = option(
        None, SETTINGS, "defaults over those; its max_new_tokens caps every answer"
    )
    reasoning_parser: str | None = option(
        None,
        one_of("qwen3", "deepseek_r1"),
        "part <think> from the answer, in any family (default: in Qwen3)",
    )
    device: str = option("auto", one_of("auto", "hpu", "cpu"), "hpu, cpu, or auto: a card if there is one")
    dtype: str = option("auto", rules.DTYPE, "bfloat16, float32, or auto, which is bfloat16")
    load_format: str = option("auto", rules.LOAD_FORMAT, "dummy gives random weights, from the config alone")
    quantization: str | None = option(
        None, rules.QUANTIZATION, "fp8 quantizes while loading; an FP8 checkpoint needs no setting"
    )
    kv_cache_dtype: str = option(
        "auto", rules.CACHE_DTYPE, "fp8 halves the keys and values, and costs accuracy"
    )
    merge_lora: str | None = option(None, PATH, "a LoRA adapter to merge into the weights while loading")
    enable_lora: bool = option(False, FLAG, "let each request choose a LoRA adapter")
    max_loras: int = option(1, COUNT, "adapters in one batch")
    max_lora_rank: int = option(16, COUNT, "the largest rank of an adapter")
    max_model_len: int | None = option(
        None,
        integer(2),
        f"prompt and answer, in tokens (default: the model's, up to {DEFAULT_MAX_MODEL_LEN})",
    )
    max_num_seqs: int = option(32, COUNT, "sequences that run at once")
    max_num_prefill_seqs: int | None = option(None, COUNT, "prompts in one step (default: 4)")
    max_num_batched_tokens: int = option(2048, COUNT, "prompt tokens in one step; longer prompts are cut up")
    limit_mm_per_prompt: Mapping[str, int] | None = option(
        None, rules.ITEM_COUNTS, "media items in one prompt (default: image=4,video=1)"
    )
    block_size: int = option(128, COUNT, "tokens in a KV block")
    gpu_memory_utilization: float = option(
        0.9, number(0, 1, above_low=True), "share of the device's memory never to exceed"
    )
    num_gpu_blocks_override: int | None = option(None, COUNT, "KV blocks, in place of the profiled number")
    enforce_eager: bool = option(False, FLAG, "use neither HPU graphs nor torch.compile")
    encoder_graphs: bool = option(True, FLAG, "capture the vision encoder in HPU graphs too")
    disabled_kernels: str | None = option(
        None, rules.KERNEL_LIST, f"fused kernels to do without, of {','.join(KERNELS)}"
    )
    fast_softmax: bool = option(False, FLAG, "use a card's quicker and less exact softmax in fused attention")
    enable_prefix_caching: bool = option(True, FLAG, "reuse the blocks of prompts that start alike")
    scheduling_policy: str = option(
        "priority", one_of("priority", "fcfs"), "fcfs refuses the requests that ask for a priority"
    )
    max_logprobs: int = option(MAX_LOGPROBS, rules.LOGPROBS, "the most that a token may list, up to that")
    tensor_parallel_size: int = option(1, COUNT, "cards that share the model")
    distributed_executor_backend: str | None = option(
        None, rules.EXECUTOR, "mp (the default for several cards) or ray"
    )
    mm_processor_kwargs: Mapping[str, Any] | None = option(None, SETTINGS, "image preprocessing settings")
    media_io_kwargs: Mapping[str, Any] | None = option(
        None, SETTINGS, 'how videos are sampled, such as {"video": {"num_frames": 16}}'
    )
    profile_dir: str | None = option(
        None, PATH, "where start_profile writes its traces (default: VLLM_TORCH_PROFILER_DIR)"
    )
    bucket_plan: str | None = option(None, PATH, "a bucket plan file, in place of the default plan")
    recipe_cache: str | None = option(None, PATH, "a folder that keeps compiled recipes between starts")
    record_trace: str | None = option(None, PATH, "a CSV file to which the sizes of requests are added")
    allowed_local_media_path: str | None = option(None, PATH, "the folder that file: URLs may read")
    allow_private_media_hosts: bool | None = option(
        None,
        rules.TRUTH,
        "fetch media from private, loopback and link-local addresses (default: not when serving)",
    )
    allowed_media_domains: Sequence[str] | None = option(
        None, rules.HOSTS, "the only hosts that media is fetched from, be they private or public"
    )
    media_timeout: float = option(20.0, number(0, 3600, above_low=True), "seconds for one download")
    max_media_bytes: int = option(2**28, COUNT, "the largest media file")
    max_image_pixels: int = option(2**27, COUNT, "the largest image, checked before it is decoded")
    max_decode_pixels: int = option(3 * 2**26, COUNT, "pixels, or samples of audio, being decoded at once")
    max_video_frames: int = option(256, COUNT, "frames in one video")
    max_audio_seconds: int = option(3600, COUNT, "the longest recording")
    max_schema_bytes: int = option(2**17, COUNT, "the longest schema or pattern of a structured output")
    max_schema_depth: int = option(48, COUNT, "its levels of nested JSON")
    worker_timeout: float = option(
        120.0, number(0, 1e6, above_low=True), "seconds after which a silent rank counts as hung"
    )
    seed: int | None = option(
        0, integer().or_none(), "seeds the requests that have none; a server draws its own"
    )

    @classmethod
    def from_arguments(cls, **arguments: Any) -> "EngineConfig":
        """They may be vLLM's too. None stands for the default, but for the seed."""
        known = [setting.name for setting in fields(cls)]
        foreign = {name: arguments.pop(name) for name in sorted(arguments.keys() - known)}
        for name in foreign:
            if name not in vllm_options():
                close = difflib.get_close_matches(name, [*known, *vllm_options()], n=1)
                hint = f"did you mean {close[0]}?" if close else f"the arguments are {', '.join(known)}"
                raise ConfigError(f"unknown argument {name}; {hint}")
        given = {name: x for name, x in arguments.items() if x is not None or name in ("model", "seed")}
        meant = translate_vllm_options(foreign)
        if of_server := sorted(meant.keys() - known):
            raise ConfigError(f"{of_server[0]} is a setting of the server; leave it out")
        return cls(**given | meant)

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", PATH.check("model", self.model, ConfigError))
        if not self.model:
            raise ConfigError("model must be a hub id or a folder")
        if self.quantization == "inc":
            raise ConfigError(f"quantization inc is Intel Neural Compressor's; {INSTEAD_OF_INC}")
        check_options(self, ConfigError)
        rules.video_sampling(self.media_io_kwargs, ConfigError)

    @property
    def kernels_off(self) -> list[str]:
        return (self.disabled_kernels or "").replace(",", " ").split()

    @property
    def runs_in_process(self) -> bool:
        return self.tensor_parallel_size == 1 and self.distributed_executor_backend is None

    @property
    def adapter_to_merge(self) -> str | None:
        """The word "none" leaves out an adapter that shares the model's folder."""
        return None if self.merge_lora == "none" else self.merge_lora

    @property
    def card_dtype(self) -> str:
        return "bfloat16" if self.dtype == "auto" else self.dtype

    def limits(self, max_positions: int, kinds: Iterable[str]) -> Limits:
        max_model_len = self.max_model_len or min(max_positions, DEFAULT_MAX_MODEL_LEN)
        if max_model_len > max_positions:
            raise ConfigError(
                f"max_model_len is {max_model_len}, but the model has {max_positions} positions; lower it"
            )
        prefill_seqs = min(self.max_num_prefill_seqs or 4, self.max_num_seqs, self.max_num_batched_tokens)
        counts = {**DEFAULT_MAX_ITEMS, **(self.limit_mm_per_prompt or {})}
        return Limits(
            max_model_len=max_model_len,
            max_num_seqs=self.max_num_seqs,
            max_num_prefill_seqs=prefill_seqs,
            max_num_batched_tokens=min(self.max_num_batched_tokens, prefill_seqs * max_model_len),
            block_size=self.block_size,
            max_items={kind: min(int(counts[kind]), max_model_len - 1) for kind in kinds},
            max_video_frames=self.max_video_frames,
            max_loras=self.max_loras if self.enable_lora else 0,
        )


def serving_config(**arguments: Any) -> EngineConfig:
    """Requests come from other people, so private addresses are closed. Replicas must not draw alike."""
    config = EngineConfig.from_arguments(**{"seed": None, **arguments})
    return replace(config, allow_private_media_hosts=bool(config.allow_private_media_hosts))
