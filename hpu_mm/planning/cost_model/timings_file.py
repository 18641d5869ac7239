"""Reads and writes timings files, which hold the measured time of each bucket after warm-up.

`hpu-mm warmup --timings` writes such a file, and `hpu-mm plan --timings` reads it.
"""

import hashlib
import json
import operator
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from hpu_mm.bucketing.buckets import AXES, Bucket, Phase
from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError
from hpu_mm.loading.checkpoint import Repository
from hpu_mm.planning.cost_model.step_times import StepTimes
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.utils import files
from hpu_mm.utils.html import date_and_time
from hpu_mm.utils.stored_files import require_known_format
from hpu_mm.utils.validation import brief
from hpu_mm.utils.versions import versions
from hpu_mm.worker.drafter_config import DrafterConfig
from hpu_mm.worker.resolved_config import ResolvedConfig
from hpu_mm.worker.worker import StartupReport

FORMAT = 1
_MAX_BLOCKS = 2**24  # A file that claims a larger cache is refused as damaged.
_REMEDY = "measure again with `hpu-mm warmup --timings`"
# Timings hold only for the same values of these settings, and of the limits.
_SETTINGS = (
    "tensor_parallel_size",
    "quantization",
    "kv_cache_dtype",
    "mm_processor_kwargs",
    "num_gpu_blocks_override",
    "enforce_eager",
    "encoder_graphs",
    "fast_softmax",
    "decode_attention",
)


class _Entry(BaseModel):
    phase: Phase
    shape: tuple[NonNegativeInt, ...]
    seconds: Annotated[float, Field(gt=0, lt=1e6)]


_BlockCount = Annotated[int, Field(ge=0, le=_MAX_BLOCKS)]


class _Content(BaseModel):
    device: str
    date: str
    model: str
    model_hash: str
    settings: dict[str, Any]
    overlaps_steps: bool
    kv_blocks: Annotated[int, Field(gt=0, le=_MAX_BLOCKS)]
    media_blocks: _BlockCount
    # Before there was a window cache, the KV cache's blocks served the sliding-window layers too.
    window_blocks: _BlockCount | None = None
    state_blocks: _BlockCount = 0
    buckets: list[_Entry]
    # Only the method `draft_model` has these two. The blocks are in the order of `CacheKind`.
    drafter_blocks: tuple[_BlockCount, _BlockCount, _BlockCount, _BlockCount] = (0, 0, 0, 0)
    drafter_buckets: list[_Entry] = []


class DrafterTimings(NamedTuple):
    """Drafter timings hold a draft model's cache sizes and measured step times."""

    blocks: NumBlocks
    times: StepTimes


class Timings(NamedTuple):
    """Timings hold the measured step times, and the cache sizes of the engine that measured them."""

    origin: str  # The origin names the device and the date, as in "GAUDI2 on 2025-01-31".
    device: str
    times: StepTimes
    blocks: NumBlocks
    overlaps_steps: bool
    drafter: DrafterTimings | None = None


def write_timings(
    path: str,
    resolved: ResolvedConfig,
    report: StartupReport,
    seconds: Mapping[Bucket, float],
    drafter_seconds: Mapping[Bucket, float] | None = None,
) -> None:
    """Writes each bucket's seconds as JSON, one bucket a line, with the model and settings they hold for."""
    content = _Content(
        device=report.device,
        date=date_and_time(),
        model=resolved.config.model,
        model_hash=_model_hash(resolved.checkpoint),
        settings=_settings(resolved),
        overlaps_steps=report.overlaps_steps,
        kv_blocks=report.memory.blocks.kv,
        media_blocks=report.memory.blocks.media,
        window_blocks=report.memory.blocks.window,
        state_blocks=report.memory.blocks.state,
        buckets=_entries(seconds),
    )
    if drafter := report.memory.drafter:
        content.drafter_blocks = drafter.plan.blocks
        content.drafter_buckets = _entries(drafter_seconds or {})
    stored = content.model_dump(mode="json", exclude_unset=True)
    lists = [
        f'  "{key}": [\n' + ",\n".join(f"    {json.dumps(entry)}" for entry in stored.pop(key)) + "\n  ]"
        for key in ("buckets", "drafter_buckets")
        if key in stored
    ]
    head = json.dumps({"format": FORMAT, **stored, "versions": versions()}, indent=2).removesuffix("\n}")
    files.write_text(path, ",\n".join([head, *lists]) + "\n}\n")


def _entries(seconds: Mapping[Bucket, float]) -> list[_Entry]:
    return [_Entry(phase=phase, shape=shape, seconds=time) for (phase, shape), time in seconds.items()]


def require_same_model(path: str, resolved: ResolvedConfig) -> None:
    """Raises if the file at `path` holds another model's timings, so that they are not overwritten."""
    is_stored = Path(path).expanduser().is_file()
    stored = re.search(r'"model_hash": "(\w+)"', files.read_text(path, "timings")) if is_stored else None
    if stored and stored[1] != _model_hash(resolved.checkpoint):
        raise ConfigError(f"timings {path} are for another model; choose another path, or remove that file")


def read_timings(path: str, resolved: ResolvedConfig) -> Timings:
    """Reads a timings file, and raises if it is incomplete or is for another model or other settings.

    The file may have been measured with other buckets, whose times then come from the fit. A file without
    `decode_attention` is from a release that always gathered the cache. Its times serve for either form, and
    block copies then take no time, because each of its decode steps includes a copy of all that it reads.
    """
    content = _parse(path)
    if content.model_hash != _model_hash(resolved.checkpoint):
        raise ConfigError(f"timings {path} are for another model, {brief(content.model)}; {_REMEDY}")
    settings = _settings(resolved)
    predates_copies = "decode_attention" not in content.settings
    if predates_copies:
        del settings["decode_attention"]
    for name, value in settings.items():
        if (measured_with := content.settings.get(name)) != value:
            raise ConfigError(
                f"timings {path} were measured with {name} {brief(measured_with)}, not {brief(value)}; "
                f"use the same value, or {_REMEDY}"
            )
    window_blocks = content.kv_blocks if content.window_blocks is None else content.window_blocks
    window_blocks = resolved.min_blocks.window and window_blocks
    blocks = NumBlocks(content.kv_blocks, content.media_blocks, window_blocks, content.state_blocks)
    times = _step_times(path, resolved, blocks, content.buckets, needs_copies=not predates_copies)
    resolved.require_coverage(blocks)
    origin = (
        f"{content.device} on {content.date[:10]}" + ", where decode gathered the cache" * predates_copies
    )
    timings = Timings(origin, content.device, times, blocks, content.overlaps_steps)
    if drafter := DrafterConfig.of(resolved):
        blocks = NumBlocks(*content.drafter_blocks)
        times = _step_times(path, drafter, blocks, content.drafter_buckets, needs_copies=True)
        return timings._replace(drafter=DrafterTimings(blocks, times))
    return timings


def _step_times(
    path: str, resolved: ResolvedConfig, blocks: NumBlocks, entries: list[_Entry], needs_copies: bool
) -> StepTimes:
    """Returns one model's step times, and raises if its caches are too small or a phase has no entry."""
    table = {Bucket(x.phase, x.shape): x.seconds for x in entries if len(x.shape) == len(AXES[x.phase])}
    timed = {bucket.phase for bucket in table} | (set() if needs_copies else {Phase.COPY})
    if (
        len(table) < len(entries)
        or any(map(operator.lt, blocks, resolved.min_blocks))
        or any(bucket.phase not in timed for bucket in resolved.buckets(blocks))
    ):
        raise ConfigError(f"timings {path} are not complete: buckets or cache blocks are missing; {_REMEDY}")
    return StepTimes.of(table, bounds=resolved.bounds(blocks))


def _parse(path: str) -> _Content:
    try:
        stored = json.loads(files.read_text(path, "timings"))
        require_known_format(f"timings file {path}", stored["format"], FORMAT)
        return _Content.model_validate(stored)
    except ConfigError:
        raise
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}: {error.msg}"
    except (ValueError, LookupError, TypeError, RecursionError):
        cause = "the file has no format number"
    raise ConfigError(f"timings {path} cannot be read ({cause}); give a file from `hpu-mm warmup --timings`")


def _model_hash(checkpoint: Repository) -> str:
    """Returns a hash of the model's config, so that a copy or a fine-tune counts as the same model."""
    config = checkpoint.read_json("config.json")
    config = {
        key: value for key, value in config.items() if key not in ("_name_or_path", "transformers_version")
    }
    return hashlib.sha256(json.dumps(config, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def _settings(resolved: ResolvedConfig) -> dict[str, Any]:
    """Returns the settings that affect step times, in the form that they have after a round trip in JSON."""
    config = resolved.config
    settings = {
        "dtype": config.card_dtype,
        **asdict(resolved.limits),
        "disabled_kernels": sorted(config.kernels_off),
    }
    settings["limit_mm_per_prompt"] = settings.pop("max_items")
    del settings["num_speculative_tokens"]
    del settings["is_pooling"]  # The buckets' phases show this, and `plan` refuses such a model.
    settings |= _speculation(config)
    settings["max_lora_rank"] = config.max_lora_rank * config.enable_lora
    settings |= {name: getattr(config, name) for name in _SETTINGS}
    return json.loads(
        json.dumps(settings | {"mm_processor_kwargs": config.mm_processor_kwargs or None}, default=repr)
    )


def _speculation(config: EngineConfig) -> dict[str, Any]:
    """Returns the parts of `speculative_config` that change the steps or the caches, each None if unset."""
    given = config.speculation
    drafter = Repository(given.model, given.revision, config.download_dir) if given and given.model else None
    return {
        "spec_method": given and given.method,
        "spec_tokens": given and given.num_speculative_tokens,
        "spec_model_hash": drafter and _model_hash(drafter),
    }
