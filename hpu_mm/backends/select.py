"""Opens the device that the config asks for. Intel's stack must be set up before torch is imported."""

import logging
import sys
from importlib import metadata, util
from typing import TYPE_CHECKING

from hpu_mm import env
from hpu_mm.backends.recipe_cache import RecipeCache
from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError

if TYPE_CHECKING:
    from hpu_mm.backends.base import Backend

logger = logging.getLogger(__name__)

_STACK = "habana_frameworks"


def open_backend(config: EngineConfig) -> "Backend":
    backend = None if config.device == "cpu" else _open_card(config)
    if backend is None:
        from hpu_mm.backends.cpu import CpuBackend

        backend = CpuBackend(config.dtype)
        if config.recipe_cache:
            logger.warning("recipe_cache has no effect on the CPU, which compiles no recipes")
    logger.info("Running on %s in %s", backend.name, str(backend.dtype).removeprefix("torch."))
    return backend


def _open_card(config: EngineConfig) -> "Backend | None":
    if util.find_spec(_STACK) is None:
        missing = f"Intel's Gaudi software ({_STACK}) is not installed"
    else:
        if f"{_STACK}.torch" not in sys.modules:
            env.prepare_gaudi_stack(prefer_lazy=_has_intel_torch())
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
        if hpu.has_card():
            if recipes:
                recipes.claim(hpu.card_name())
            return hpu.open_card(config)
        missing = "no Gaudi card is visible (check hl-smi and HABANA_VISIBLE_DEVICES)"
    if config.device == "hpu":
        raise ConfigError(f"device is hpu, but {missing}; fix that, or set device to cpu")
    return None


def _has_intel_torch() -> bool:
    """Lazy mode needs Intel's fork, whose versions look like 2.6.0+hpu_1.21.0 or 2.5.1a0+git6fc067b."""
    build = metadata.version("torch").partition("+")[2]
    return build.startswith("git") or "hpu" in build
