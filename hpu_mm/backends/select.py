"""Opens the device that the config asks for. Intel's stack must be set up before torch is imported."""

import logging
import sys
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


class RankInfo(NamedTuple):
    """A rank's place in its group, and where the group meets."""

    rank: int
    local_rank: int  # which of the cards that this process sees
    host: str
    port: int


def has_stack() -> bool:
    return util.find_spec(_STACK) is not None


def set_up_stack(config: EngineConfig) -> bool:
    """False if the config or the host rules a card out."""
    if config.device == "cpu" or not has_stack():
        return False
    if f"{_STACK}.torch" not in sys.modules:
        env.prepare_gaudi_stack(prefer_lazy=has_intel_torch(metadata.version("torch")))
    return True


def open_backend(config: EngineConfig, place: RankInfo | None = None) -> "Backend":
    size = config.tensor_parallel_size
    if place and size > 1:
        env.prepare_rank(place.rank, place.local_rank, size, place.host)
    backend = None if config.device == "cpu" else _open_card(config, place.local_rank if place else 0)
    if backend is None:
        env.prefer_huge_pages()
        from hpu_mm.backends.cpu import CpuBackend

        backend = CpuBackend(config.dtype, size, "fp8" in (config.quantization, config.kv_cache_dtype))
        if config.recipe_cache:
            logger.warning("recipe_cache has no effect on the CPU, which compiles no recipes")
        if config.fast_softmax:
            logger.warning("fast_softmax has no effect on the CPU")
    if place and size > 1:
        from hpu_mm.backends.group import DistributedGroup

        backend.group = DistributedGroup(
            backend.collectives, place.rank, size, place.host, place.port, backend.flush
        )
    logger.info("Running on %s in %s", backend.name, str(backend.dtype).removeprefix("torch."))
    return backend


def _open_card(config: EngineConfig, local_rank: int) -> "Backend | None":
    if not set_up_stack(config):
        missing = f"Intel's Gaudi software ({_STACK}) is not installed"
    else:
        recipes = RecipeCache(config.recipe_cache, config) if config.recipe_cache else None
        if recipes and f"{_STACK}.torch" in sys.modules:
            logger.warning("recipe_cache takes effect only if this process has not used the card yet")
        if recipes:
            recipes.enable()
        try:
            from hpu_mm.backends import hpu
        except Exception as error:  # the stack asserts its versions on import
            raise ConfigError(
                f"Intel's Gaudi software does not load ({error}); repair it, or set device to cpu"
            ) from error
        if 0 < (cards := hpu.card_count()) <= local_rank:
            raise ConfigError(
                f"this host has {cards} Gaudi cards; lower tensor_parallel_size, or add hosts with Ray"
            )
        if cards:
            if recipes:
                recipes.claim(hpu.card_name())
            backend = hpu.open_card(config)
            backend.recipe_cache = recipes
            return backend
        missing = "no Gaudi card is visible (check hl-smi and HABANA_VISIBLE_DEVICES)"
    if config.device == "hpu":
        raise ConfigError(f"device is hpu, but {missing}; fix that, or set device to cpu")
    return None


def has_intel_torch(version: str) -> bool:
    """Lazy mode needs Intel's fork, whose versions look like 2.6.0+hpu_1.21.0 or 2.5.1a0+git6fc067b."""
    build = version.partition("+")[2]
    return build.startswith("git") or "hpu" in build
