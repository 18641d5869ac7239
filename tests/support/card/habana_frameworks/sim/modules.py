"""Chooses the card that a process opens, by the rules of `device::create` in Intel's bridge.

With GAUDI_SIM_HOST set to a folder, the processes that share it share one host, on which a card belongs to
one process at a time. The file `<module id>` there holds the id of the process that last opened the card.
"""

import fcntl
import os
from functools import cache
from pathlib import Path


def count() -> int:
    return int(os.environ.get("GAUDI_SIM_CARDS", "8"))


def choose_for_rank(local_rank: int, world_size: int) -> None:
    """Sets HLS_MODULE_ID as importing hccl does. A lone process does not read HABANA_VISIBLE_MODULES."""
    if "HLS_MODULE_ID" in os.environ or local_rank == -1 or world_size == 1:
        return
    if visible := os.environ.get("HABANA_VISIBLE_MODULES"):
        assert local_rank < len(visible.split(",")), "There is not enough devices available for training."
    os.environ["HLS_MODULE_ID"] = visible.split(",")[local_rank] if visible else str(local_rank)


@cache
def acquire() -> int:
    """Opens the card HLS_MODULE_ID, or else the first free one if HABANA_VISIBLE_MODULES allows it."""
    asked = [int(os.environ["HLS_MODULE_ID"])] if "HLS_MODULE_ID" in os.environ else []
    may_fall_back = "HABANA_VISIBLE_MODULES" not in os.environ and count() >= int(
        os.getenv("WORLD_SIZE", "1")
    )
    for module in [*asked, *(range(count()) if may_fall_back or not asked else ())]:
        if module < count() and _take(module):
            return module
    raise RuntimeError("synStatus=8 [Device not found] Device acquire failed.")


def _take(module: int) -> bool:
    if not (host := os.environ.get("GAUDI_SIM_HOST")):
        return True
    descriptor = os.open(Path(host, str(module)), os.O_RDWR | os.O_CREAT)  # It stays open until the exit.
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    os.ftruncate(descriptor, 0)
    os.write(descriptor, str(os.getpid()).encode())
    return True
