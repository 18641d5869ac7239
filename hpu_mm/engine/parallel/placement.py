"""Divides the host's cards, cores and memory among the engines of data parallelism."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from hpu_mm import env
from hpu_mm.backends.select import count_cards, set_up_stack
from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError

_SYSFS = Path("/sys")
_DEVICES = Path("/dev/accel")

_Core = frozenset[int]  # A physical core is the set of its hardware threads, which Linux calls CPUs.


class Placement(NamedTuple):
    """A placement holds the settings of one engine, and its share of the host."""

    config: EngineConfig
    modules: tuple[int, ...] = ()  # These are the module ids of its cards. Without any, it chooses a device.
    cpus: frozenset[int] = frozenset()  # Without any, it may run on every CPU.
    variables: dict[str, str] | None = None  # This is its process's environment, or None for our own.

    def __str__(self) -> str:
        noun = "modules" if len(self.modules) > 1 else "module"
        cards = f"the Gaudi {noun} {', '.join(map(str, self.modules))} and " if self.modules else ""
        return cards + (f"the CPUs {_as_cpu_list(self.cpus)}" if self.cpus else "every CPU")


def place_engines(config: EngineConfig) -> list[Placement]:
    """Returns a placement for each engine, or raises `ConfigError` if the host has too few cards."""
    count, ranks = config.data_parallel_size, config.tensor_parallel_size
    if count == 1:
        return [Placement(config)]
    cards = _cards_to_use(config)
    modules = [tuple(cards)[number * ranks : (number + 1) * ranks] for number in range(count)]
    cores = _physical_cores()
    shares = divide_cores(cores, [cards[own[0]] if own else frozenset() for own in modules])
    alone = replace(config, data_parallel_size=1)
    if cards:  # An engine whose card has vanished must fail, and not go on with the CPU.
        alone = replace(alone, device="hpu")
    else:  # The share is fixed now, because an engine that restarts finds the others' memory in use.
        usable = min(config.gpu_memory_utilization, psutil.virtual_memory().available / env.host_memory())
        alone = replace(alone, gpu_memory_utilization=usable / count)
    profiles = config.profile_dir or env.profile_dir()
    return [
        Placement(
            replace(alone, profile_dir=profiles and str(Path(profiles, f"engine{number}"))),
            modules[number],
            frozenset().union(*share),
            env.engine_environment(number, modules[number], threads=max(1, len(share) // ranks)),
        )
        for number, share in enumerate(shares)
    ]


def divide_cores(cores: Sequence[_Core], nearby: Sequence[frozenset[int]]) -> list[list[_Core]]:
    """Returns each engine's own cores, given the CPUs on the NUMA node of each engine's first card.

    Engines share out their own node's cores, if every node has enough. With more engines than cores, all the
    shares are empty, which leaves the choice to the kernel.
    """
    shares: list[list[_Core]] = [[] for _ in nearby]
    nodes = {cpus: [core for core in cores if core <= cpus] for cpus in nearby}
    on_nodes = [core for own in nodes.values() for core in own]
    if len(set(on_nodes)) < len(on_nodes) or any(len(nodes[cpus]) < nearby.count(cpus) for cpus in nodes):
        nearby, nodes = [frozenset()] * len(nearby), {frozenset(): list(cores)}
    for cpus, own in nodes.items():
        engines = [number for number, near in enumerate(nearby) if near == cpus]
        size = len(own) // len(engines)
        for place, number in enumerate(engines):
            shares[number] = own[place * size : (place + 1) * size]
    return shares


def _cards_to_use(config: EngineConfig) -> dict[int, frozenset[int]]:
    """Returns the module ids of the cards that the engines may take, each with the CPUs on its NUMA node.

    The result is empty if the engines run on the CPU.
    """
    if not set_up_stack(config):
        return {}
    listed, present = env.visible_modules(), _cards_of_driver()
    if present:
        cards = {module: present[module] for module in listed or sorted(present) if module in present}
    else:  # An older driver has no module ids in sysfs. Intel's software counts the cards, but loads slowly.
        found = count_cards()
        cards = dict.fromkeys((listed or range(found))[:found], frozenset())
    needed = config.data_parallel_size * config.tensor_parallel_size
    if len(cards) < needed and (cards or present):
        with_ranks = f" with tensor_parallel_size {config.tensor_parallel_size}"
        has = "HABANA_VISIBLE_MODULES names" if listed else "this host has"
        raise ConfigError(
            f"data_parallel_size {config.data_parallel_size}{with_ranks * (config.tensor_parallel_size > 1)} "
            f"needs {needed} Gaudi cards, and {has} {len(cards)}{' that this host has' * bool(listed)}; "
            "lower data_parallel_size, or add hosts with Ray"
        )
    return cards


def _cards_of_driver() -> dict[int, frozenset[int]]:
    """Returns the module id and the nearby CPUs of each card whose device file this process can see.

    A container's sysfs lists all of the host's cards, but its /dev holds only its own.
    """
    cards = {}
    for card in (_SYSFS / "class/accel").glob("accel*"):
        with suppress(OSError, ValueError):
            if (_DEVICES / card.name).exists():
                module = int((card / "device/module_id").read_text())
                cards[module] = frozenset[int]()
                address = (card / "device/pci_addr").read_text().strip()
                cards[module] = _read_cpu_list(_SYSFS / "bus/pci/devices" / address / "local_cpulist")
    return cards


def _physical_cores() -> list[_Core]:
    """Returns the cores that this process may use. Two engines must not get the two threads of one core."""
    if not hasattr(os, "sched_getaffinity"):
        return []
    allowed = frozenset(os.sched_getaffinity(0))
    siblings = (_SYSFS / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in allowed)
    cores = {(_read_cpu_list(path) | {cpu}) & allowed for cpu, path in zip(allowed, siblings, strict=True)}
    return sorted(cores, key=min)


def _read_cpu_list(path: Path) -> frozenset[int]:
    """Reads a list in the kernel's notation, such as "0-39,80-119". A missing file gives no CPUs."""
    with suppress(OSError, ValueError):
        ranges = [part.split("-") for part in path.read_text().split(",")]
        return frozenset(cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1))
    return frozenset()


def _as_cpu_list(cpus: Iterable[int]) -> str:
    """Writes CPUs in the kernel's notation, such as "0-39,80-119"."""
    given = set(cpus)
    firsts, lasts = (sorted(cpu for cpu in given if cpu + step not in given) for step in (-1, 1))
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
