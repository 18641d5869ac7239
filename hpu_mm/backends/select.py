"""This module selects and opens the back end that the config asks for.

Intel's Gaudi software must be configured before torch is imported, so this module imports the back ends late.
"""

import logging
import sys
from collections.abc import Callable
from importlib import metadata, util
from typing import TYPE_CHECKING, NamedTuple

from hpu_mm import env
from hpu_mm.backends.recipe_cache import RecipeCache
from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError

if TYPE_CHECKING:
    from hpu_mm.backends.base import Backend

logger = logging.getLogger(__name__)

_STACK = "habana_frameworks"
_GAUDI_SETTINGS = ("recipe_cache", "fast_softmax", "compiler_inference_mode")


class RankInfo(NamedTuple):
    """`RankInfo` gives a worker's tensor-parallel rank, and the address of the group's rendezvous."""

    rank: int
    local_rank: int  # This is the index of the rank's card among those that its process sees.
    host: str
    port: int


def has_stack() -> bool:
    """Tells whether Intel's Gaudi software is installed, without importing it."""
    return util.find_spec(_STACK) is not None


def set_up_stack(config: EngineConfig) -> bool:
    """Sets the environment variables that Intel's Gaudi software reads on import, unless it is already
    imported.

    Returns False, and sets nothing, if the config asks for another device or the software is not installed.
    """
    if not config.may_use_card or not has_stack():
        return False
    if f"{_STACK}.torch" not in sys.modules:
        env.prepare_gaudi_stack(prefer_lazy=has_intel_torch(metadata.version("torch")))
    return True


def count_cards() -> int:
    """Returns how many cards Intel's Gaudi software sees, without opening one. It imports that software."""
    try:
        from hpu_mm.backends import hpu
    except Exception as error:  # Intel's software asserts on import that its versions match
        raise ConfigError(
            f"Intel's Gaudi software does not load ({error}); repair the installation, or set device to cpu"
        ) from error
    return hpu.card_count()


def open_backend(config: EngineConfig, rank_info: RankInfo | None = None) -> "Backend":
    """Returns the back end for `config.device`, and joins the tensor-parallel group if there is one.

    Unless the config names a device, it takes a Gaudi card if one is visible, and otherwise the CPU.
    """
    size = config.tensor_parallel_size
    if rank_info and size > 1:
        env.prepare_rank(rank_info.rank, rank_info.local_rank, size, rank_info.host)
    card = _open_card(config, rank_info.local_rank if rank_info else 0) if config.may_use_card else None
    backend = card or _open_other_device(config)
    if rank_info and size > 1:
        from hpu_mm.backends.group import DistributedGroup

        backend.group = DistributedGroup(
            backend.collectives, rank_info.rank, size, rank_info.host, rank_info.port, backend.flush
        )
    logger.info("Running on %s in %s", backend.name, str(backend.dtype).removeprefix("torch."))
    return backend


def _open_other_device(config: EngineConfig) -> "Backend":
    """Opens a GPU if the config asks for one, and otherwise the CPU. Each Gaudi setting gets a warning."""
    for setting in _GAUDI_SETTINGS:
        if getattr(config, setting):
            logger.warning("%s has no effect on the %s", setting, "GPU" if config.device == "cuda" else "CPU")
    if config.device == "cuda":
        from hpu_mm.backends.cuda import open_gpu

        return open_gpu(config)
    env.prefer_huge_pages()
    env.limit_onednn_caches()
    from hpu_mm.backends.cpu import CpuBackend

    rounds_to_fp8 = "fp8" in (config.quantization, config.kv_cache_dtype)
    return CpuBackend(config.dtype, config.tensor_parallel_size, rounds_to_fp8)


def _open_card(config: EngineConfig, local_rank: int) -> "Backend | None":
    """Opens a Gaudi card, with the recipe cache enabled if there is one, and returns its back end.

    Without a card it returns None, or raises `ConfigError` if the config demands one. It also raises if
    Intel's software does not load, or if the host has too few cards for `local_rank`.
    """
    if not set_up_stack(config):
        missing = f"Intel's Gaudi software ({_STACK}) is not installed"
    else:
        recipes = RecipeCache(config.recipe_cache, config) if config.recipe_cache else None
        if recipes and f"{_STACK}.torch" in sys.modules:
            logger.warning("recipe_cache takes effect only if this process has not used the card yet")
        if recipes:
            recipes.enable()
        env.pin_only_module()
        if 0 < (cards := count_cards()) <= local_rank:
            raise ConfigError(
                f"this host has {cards} Gaudi cards; lower tensor_parallel_size, or add hosts with Ray"
            )
        if cards:
            from hpu_mm.backends import hpu

            name = _acquire(hpu.card_name)
            if recipes:
                recipes.record_card(name)
            backend = hpu.open_card(config)
            backend.recipe_cache = recipes
            return backend
        missing = "no Gaudi card is visible (check hl-smi and HABANA_VISIBLE_DEVICES)"
    if config.device == "hpu":
        raise ConfigError(f"device is hpu, but {missing}; make a card available, or set device to cpu")
    return None


def _acquire(card_name: Callable[[], str]) -> str:
    """Returns the card's name. Asking for it opens the card, which fails while another process holds it."""
    try:
        return card_name()
    except RuntimeError as error:
        if "acquire failed" not in str(error):
            raise
        modules = ",".join(map(str, env.visible_modules()))
        raise ConfigError(
            f"no Gaudi card is free{f' among the modules {modules}' * bool(modules)} ({error}); "
            "see with hl-smi which are in use, and name free ones in HABANA_VISIBLE_MODULES"
        ) from error


def has_intel_torch(version: str) -> bool:
    """Tells whether a version string of torch is that of Intel's fork, which lazy mode needs.

    The fork's versions look like 2.6.0+hpu_1.21.0 or 2.5.1a0+git6fc067b.
    """
    build = version.partition("+")[2]
    return build.startswith("git") or "hpu" in build
