"""Every environment variable that the engine reads or sets."""

import atexit
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hpu_mm.errors import ConfigError

_RAY_CLUSTER_FILE = "ray_bootstrap_config.yaml"
_BUCKET_VARIABLE = re.compile(r"VLLM_(.*BUCKET|MULTIMODAL_RESOLUTIONS)")
_READ_VARIABLES = (
    *("VLLM_SKIP_WARMUP", "VLLM_GRAPH_RESERVED_MEM", "VLLM_API_KEY", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
    *("VLLM_LOGGING_LEVEL", "VLLM_TORCH_PROFILER_DIR"),
)
BOOLEANS = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}


def _flag(name: str) -> bool | None:
    value = os.environ.get(name, "").strip().lower()
    if value and value not in BOOLEANS:
        raise ConfigError(f"{name} must be true, false, 1 or 0, not {os.environ[name]!r}")
    return BOOLEANS.get(value)


def skip_warmup() -> bool:
    return bool(_flag("VLLM_SKIP_WARMUP"))


def prepare_gaudi_stack(prefer_lazy: bool) -> None:
    """Set what Intel's stack reads once, when it is imported. The user's own values win."""
    os.environ.setdefault("PT_HPU_LAZY_MODE", str(int(prefer_lazy)))
    # Sharing tracks parameters across `Module.to`, which we never call.
    os.environ.setdefault("PT_HPU_WEIGHT_SHARING", "0")
    if lazy_mode() == "0":  # it shortens compilation
        os.environ.setdefault("FUSER_ENABLE_MULTI_THREADED_INVOCATIONS", "1")


def prefer_huge_pages() -> None:
    """Without them, faulting a large activation in takes longer than computing it. torch reads this once."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def lazy_mode() -> str | None:
    return os.environ.get("PT_HPU_LAZY_MODE")


def set_recipe_cache(setting: str) -> None:
    os.environ["PT_HPU_RECIPE_CACHE_CONFIG"] = setting


def graph_share() -> float | None:
    """Of the memory that weights and steps leave, the most that graphs may take."""
    if not (text := os.environ.get("VLLM_GRAPH_RESERVED_MEM", "").strip()):
        return None
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ConfigError(f"VLLM_GRAPH_RESERVED_MEM must be a share from 0 to 1, not {text!r}")


def bucket_variables() -> dict[str, str]:
    """All that vLLM's Gaudi ports would read for their buckets, whether or not we know them."""
    names = filter(_BUCKET_VARIABLE.match, os.environ)
    return {name: os.environ[name].strip() for name in sorted(names) if os.environ[name].strip()}


def allow_collectives_in_graphs() -> None:
    os.environ.setdefault("PT_HPU_ENABLE_LAZY_COLLECTIVES", "true")


def prepare_rank(rank: int, local_rank: int, size: int, host: str) -> None:
    """Intel's stack picks its card from these, when it is imported."""
    os.environ.update(WORLD_SIZE=str(size), RANK=str(rank), LOCAL_RANK=str(local_rank))
    allow_collectives_in_graphs()
    if host.startswith("127.") and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def child_environment() -> dict[str, str]:
    """The environment of a child process that must find the same modules."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path for path in sys.path if path)}


def rank_environment(ranks: int) -> dict[str, str]:
    """The environment of a rank's process: it takes its share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // ranks))
    return {"OMP_NUM_THREADS": threads, "NUMBA_NUM_THREADS": threads, **child_environment()}


def engine_variables() -> dict[str, str]:
    """Those that a rank on another host must share with this process."""
    prefixes = ("PT_HPU_", "VLLM_", "HF_", "HCCL_")
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(prefixes) and name != "VLLM_API_KEY"
    }


@contextmanager
def private_ray_head() -> Iterator[None]:
    """A head started within reports no usage, and does not ask the clouds' metadata addresses where it is.

    Only ~/ray_bootstrap_config.yaml stops that query. So the head gets a home of links to the real one's
    entries, with that file beside them.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    real_home = Path.home()
    home_variable = os.environ.get("HOME")
    home = Path(tempfile.mkdtemp(prefix="hpu-mm-ray-home-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    for entry in real_home.glob("*"):
        if entry.name != _RAY_CLUSTER_FILE:
            (home / entry.name).symlink_to(entry)
    (home / _RAY_CLUSTER_FILE).write_text("{}")
    os.environ["HOME"] = str(home)
    try:
        yield
    finally:
        os.environ["HOME"] = home_variable or str(real_home)


def api_key() -> str | None:
    return os.environ.get("VLLM_API_KEY") or None


def gaudi_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(("PT_HPU_", "FUSER_", "HABANA_VISIBLE"))
    }


def has_inc_config() -> bool:
    """Intel Neural Compressor's, which vllm-gaudi quantizes by."""
    return bool(os.environ.get("QUANT_CONFIG"))


def allows_lora_updates() -> bool:
    return bool(_flag("VLLM_ALLOW_RUNTIME_LORA_UPDATING"))


def log_level() -> str | None:
    return os.environ.get("VLLM_LOGGING_LEVEL") or None


def profile_dir() -> str | None:
    return os.environ.get("VLLM_TORCH_PROFILER_DIR") or None


def otlp_protocol() -> str | None:
    return os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )


def unread_vllm_variables() -> list[str]:
    return sorted(
        name
        for name in os.environ
        if name.startswith("VLLM_") and name not in _READ_VARIABLES and not _BUCKET_VARIABLE.match(name)
    )


def otel_service_name() -> str | None:
    return os.environ.get("OTEL_SERVICE_NAME") or None
