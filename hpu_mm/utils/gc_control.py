"""Controls when memory is reclaimed, by Python's garbage collector and by the C library's allocator.

The collector is kept from scanning the many objects that torch and transformers create.
"""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """Disables the cyclic garbage collector inside a `with` statement or a decorated function.

    During large imports, for example, the collector would run again and again and free little.
    """
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def freeze_heap() -> None:
    """Collects garbage, and then exempts all surviving objects from later collections.

    A long-lived process calls this after start-up, since a full scan of those objects would stall a step.
    """
    gc.collect()
    gc.freeze()


def return_free_memory() -> None:
    """Gives the allocator's free pages back to the system. It does nothing without glibc.

    glibc keeps what each thread has freed for that thread, so a process otherwise stays as large as the sum
    of its threads' peaks.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
