"""Reads and sets the environment variables that hpu-mm uses, and reads the limits of its container."""

import atexit
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from hpu_mm.errors import ConfigError

_RAY_CLUSTER_FILE = "ray_bootstrap_config.yaml"
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_BUCKET_VARIABLE = re.compile(r"VLLM_(.*BUCKET|MULTIMODAL_RESOLUTIONS)")
_READ_VARIABLES = (
    *("VLLM_SKIP_WARMUP", "VLLM_GRAPH_RESERVED_MEM", "VLLM_API_KEY", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
    *("VLLM_LOGGING_LEVEL", "VLLM_TORCH_PROFILER_DIR", "VLLM_ENABLE_V1_MULTIPROCESSING"),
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


def core_has_own_process() -> bool:
    """Tells whether a serving engine runs its step loop in another process.

    It does unless VLLM_ENABLE_V1_MULTIPROCESSING is 0, as in vLLM.
    """
    return _flag("VLLM_ENABLE_V1_MULTIPROCESSING") is not False


def skip_warmup() -> bool:
    return bool(_flag("VLLM_SKIP_WARMUP"))


def prepare_gaudi_stack(prefer_lazy: bool) -> None:
    """Sets the variables that Intel's stack reads on import, except those that the user has set."""
    os.environ.setdefault("PT_HPU_LAZY_MODE", str(int(prefer_lazy)))
    # Weight sharing tracks parameters across `Module.to`, which the engine never calls.
    os.environ.setdefault("PT_HPU_WEIGHT_SHARING", "0")
    if lazy_mode() == "0":  # A multi-threaded fuser shortens compilation in compile mode.
        os.environ.setdefault("FUSER_ENABLE_MULTI_THREADED_INVOCATIONS", "1")


def prefer_huge_pages() -> None:
    """Tells torch to allocate host memory in transparent huge pages. torch reads the variable only once.

    With small pages, the page faults of a large activation take longer than computing the activation.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def limit_onednn_caches() -> None:
    """Bounds the matmul kernels that oneDNN and torch's wrapper of it keep. Both read their variable once.

    Each new length of a prompt adds kernels, so the default of 1,024 grows a process by hundreds of MiB.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


def lazy_mode() -> str | None:
    """Returns PT_HPU_LAZY_MODE: "1" for lazy mode, "0" for compile mode, or None if unset."""
    return os.environ.get("PT_HPU_LAZY_MODE")


def set_recipe_cache(setting: str) -> None:
    """Tells Intel's stack where to cache compiled graphs. `setting` is "folder,clear on start,megabytes"."""
    os.environ["PT_HPU_RECIPE_CACHE_CONFIG"] = setting


def has_recipe_cache() -> bool:
    """Tells whether the user has given Intel's stack a folder for compiled graphs, by its own variable."""
    return bool(os.environ.get("PT_HPU_RECIPE_CACHE_CONFIG", "").partition(",")[0])


def host_memory() -> int:
    """Returns the bytes of the host's memory, or its container's limit if that is lower."""
    total = psutil.virtual_memory().total
    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            total = min(total, int(Path(path).read_text()))
    return int(total)


def graph_share() -> float | None:
    """Returns the largest fraction of free memory that HPU graphs may take, from VLLM_GRAPH_RESERVED_MEM.

    Free memory is what the weights and a step's activations leave. An unset variable gives None.
    """
    if not (text := os.environ.get("VLLM_GRAPH_RESERVED_MEM", "").strip()):
        return None
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ConfigError(f"VLLM_GRAPH_RESERVED_MEM must be a fraction from 0 to 1, not {text!r}")


def bucket_variables() -> dict[str, str]:
    """Returns the bucket variables of vLLM's Gaudi ports that are set, including unsupported ones."""
    names = filter(_BUCKET_VARIABLE.match, os.environ)
    return {name: os.environ[name].strip() for name in sorted(names) if os.environ[name].strip()}


def allow_collectives_in_graphs() -> None:
    """Turns on lazy collectives, so that an HPU graph can capture an all-reduce."""
    os.environ.setdefault("PT_HPU_ENABLE_LAZY_COLLECTIVES", "true")


def visible_modules() -> list[int]:
    """Returns the module ids in HABANA_VISIBLE_MODULES. The list is empty if every card may be used."""
    text = os.environ.get("HABANA_VISIBLE_MODULES", "").strip()
    try:
        return list(dict.fromkeys(map(int, text.split(",")))) if text not in ("", "all") else []
    except ValueError:
        raise ConfigError(f"HABANA_VISIBLE_MODULES must list module ids, as in 0,1, not {text!r}") from None


def pin_only_module() -> None:
    """Makes a process whose HABANA_VISIBLE_MODULES names one card open that card.

    Intel's stack reads that list only for a group of ranks. A lone process would take the first free card.
    """
    if len(modules := visible_modules()) == 1:
        os.environ.setdefault("HLS_MODULE_ID", str(modules[0]))


def prepare_rank(rank: int, local_rank: int, size: int, host: str) -> None:
    """Sets a tensor-parallel rank's variables, from which Intel's stack picks a card on import.

    When `host` is a loopback address, Gloo is kept on the loopback interface too.
    """
    os.environ.update(WORLD_SIZE=str(size), RANK=str(rank), LOCAL_RANK=str(local_rank))
    allow_collectives_in_graphs()
    if host.startswith("127.") and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def child_environment() -> dict[str, str]:
    """Returns the environment for a child process that must import the same modules as this process."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def rank_environment(ranks: int) -> dict[str, str]:
    """Returns the environment for one of `ranks` local workers.

    The workers share the CPU cores equally, unless OMP_NUM_THREADS sets each one's number of threads.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // ranks))
    return {"OMP_NUM_THREADS": threads, "NUMBA_NUM_THREADS": threads, **child_environment()}


def engine_environment(number: int, modules: Sequence[int], threads: int) -> dict[str, str]:
    """Returns the environment for one of several engines, whose ranks take `modules` and `threads` each.

    OMP_NUM_THREADS, if it is set, takes the place of `threads`.
    """
    count = os.environ.get("OMP_NUM_THREADS") or str(threads)
    variables = {"OMP_NUM_THREADS": count, "NUMBA_NUM_THREADS": count, **child_environment()}
    if modules:
        variables["HABANA_VISIBLE_MODULES"] = ",".join(map(str, modules))
        variables.pop("HLS_MODULE_ID", None)  # It would send every engine to the same card.
    return variables | {"HPU_MM_ENGINE": str(number)}


def engine_number() -> str | None:
    """Returns the number of the engine that this process belongs to, if there are several."""
    return os.environ.get("HPU_MM_ENGINE")


def engine_variables() -> dict[str, str]:
    """Returns the variables that a worker on another host must copy from this process, less the API key."""
    prefixes = ("PT_HPU_", "VLLM_", "HF_", "HCCL_")
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(prefixes) and name != "VLLM_API_KEY"
    }


@contextmanager
def private_ray_head() -> Iterator[None]:
    """Keeps a Ray head started in this context from reporting usage or querying cloud metadata addresses.

    Ray skips that query only if ~/ray_bootstrap_config.yaml exists. So HOME points to a temporary folder that
    holds that file, with symbolic links to everything in the real home folder.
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
    """Returns the variables that configure Intel's stack, for reports."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(("PT_HPU_", "FUSER_", "HABANA_VISIBLE"))
    }


def has_inc_config() -> bool:
    """Returns whether QUANT_CONFIG is set, which tells vllm-gaudi to use Intel Neural Compressor."""
    return bool(os.environ.get("QUANT_CONFIG"))


def allows_lora_updates() -> bool:
    """Returns whether clients may load and unload LoRA adapters while the server runs."""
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
    """Returns the names of the VLLM_* variables that are set, but have no effect in hpu-mm."""
    return sorted(
        name
        for name in os.environ
        if name.startswith("VLLM_") and name not in _READ_VARIABLES and not _BUCKET_VARIABLE.match(name)
    )


def otel_service_name() -> str | None:
    return os.environ.get("OTEL_SERVICE_NAME") or None
