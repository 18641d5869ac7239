"""Keeps Python's cycle collector away from the many objects that torch and transformers bring."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """During imports it would run again and again, and find little."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def freeze_heap() -> None:
    """For a process that keeps all that it has now. A full pass over that would stall a step."""
    gc.collect()
    gc.freeze()
