"""Gives the engines of a group one recipe cache, so that the host compiles each recipe only once."""

import fcntl
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from hpu_mm import env
from hpu_mm.backends.recipe_cache import RecipeCache
from hpu_mm.engine.parallel.placement import Placement

logger = logging.getLogger(__name__)

_PREFIX = "hpu-mm-recipes-"
_LOCK = "in-use"


def with_shared_recipes(placements: list[Placement], cleanup: ExitStack) -> list[Placement]:
    """Returns the placements, with a temporary recipe cache if they use cards and were given no cache."""
    first = placements[0]
    if not first.modules or first.config.recipe_cache or env.has_recipe_cache():
        return placements
    try:
        folder = cleanup.enter_context(_temporary_cache())
    except OSError as error:
        logger.warning("Each engine compiles by itself (%s); set recipe_cache to share that work", error)
        return placements
    return [x._replace(config=replace(x.config, recipe_cache=folder)) for x in placements]


def must_compile_first(placement: Placement) -> bool:
    """Tells whether the other engines should wait for this one to fill the recipe cache.

    Intel's software locks each recipe's file, so engines may share a folder. But a process that misses a
    recipe does not wait for another that is compiling it, so engines that start together all compile it.
    """
    config = placement.config
    if not placement.modules or env.skip_warmup():
        return False
    if config.recipe_cache:
        return not RecipeCache(config.recipe_cache, config).is_warm()
    return env.has_recipe_cache()


@contextmanager
def _temporary_cache() -> Iterator[str]:
    """Yields a locked folder and removes it afterwards, as well as any that a killed server has left."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError):
            if lock.parent.lstat().st_uid == os.getuid():
                with lock.open() as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as folder,
        Path(folder, "new").open("w") as file,
    ):
        fcntl.flock(file, fcntl.LOCK_EX)
        Path(file.name).rename(Path(folder, _LOCK))  # No other server may see the file before it is locked.
        yield folder
