"""Every environment variable that the engine reads or sets."""

import os
import re
from contextlib import suppress

from hpu_mm.errors import ConfigError

_BOOLEANS = {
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
    if value and value not in _BOOLEANS:
        raise ConfigError(f"{name} must be true, false, 1 or 0, not {os.environ[name]!r}")
    return _BOOLEANS.get(value)


def skip_warmup() -> bool:
    return bool(_flag("VLLM_SKIP_WARMUP"))


def prepare_gaudi_stack(prefer_lazy: bool) -> None:
    """Set what Intel's stack reads once, when it is imported. The user's own values win."""
    os.environ.setdefault("PT_HPU_LAZY_MODE", str(int(prefer_lazy)))
    # Sharing tracks parameters across `Module.to`, which we never call.
    os.environ.setdefault("PT_HPU_WEIGHT_SHARING", "0")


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
    names = filter(re.compile(r"VLLM_(.*BUCKET|MULTIMODAL_RESOLUTIONS|GRAPH_PROMPT_RATIO)").match, os.environ)
    return {name: os.environ[name].strip() for name in sorted(names) if os.environ[name].strip()}
