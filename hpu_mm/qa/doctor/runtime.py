"""These probes try the device's runtime: collectives, graph replay, and its own counters."""

from contextlib import ExitStack

import torch
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.backends.group import DistributedGroup
from hpu_mm.executors.remote import free_port
from hpu_mm.qa.doctor.comparison import random_tensor


def collectives(backend: Backend) -> None:
    """Probes all-reduce and all-gather inside a graph and a compiled region, as a layer calls them.

    With a single rank, the probe starts a group of one, so that the calls still go through the library.
    """
    with ExitStack() as stack:
        group = backend.group
        if not isinstance(group, DistributedGroup):
            group = DistributedGroup(
                backend.collectives, 0, 1, "127.0.0.1", free_port("127.0.0.1"), backend.flush
            )
            stack.callback(torch.distributed.destroy_process_group)
        run = backend.graph(backend.region(lambda x: group.all_gather(group.all_reduce(x + 1) + x)))
        for step in range(2):
            found = backend.download(run(backend.place(torch.full((2, 8), step + group.rank), torch.float32)))
            by_rank = step + torch.arange(group.size).float()
            if not found.equal(((by_rank + 1).sum() + by_rank).repeat_interleave(8).expand(2, -1)):
                raise AssertionError(f"call {step + 1} of the collectives gave a stale or wrong result")


def graph_replay(backend: Backend) -> None:
    """Probes that a graph replay reads its new arguments, and that its in-place writes to a cache persist.

    The cache is tried both as an argument and as a tensor that the function closes over.
    """
    given, baked = (backend.place(torch.zeros(4, 8), torch.float32) for _ in range(2))

    def write(cache: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
        baked.index_copy_(0, slots, rows)
        return cache.index_copy_(0, slots, rows).sum(0) + baked.sum(0)

    run = backend.graph(backend.region(write))
    rows = random_tensor(4, 8)
    for slot in range(4):
        found = run(
            given, backend.upload(torch.tensor([slot]).numpy()), backend.upload(rows[slot : slot + 1].numpy())
        )
        if not torch.allclose(backend.download(found), 2 * rows[: slot + 1].sum(0), atol=1e-4):
            raise AssertionError(f"call {slot + 1} of the graph gave a stale or wrong result")


def compilation_count(backend: Backend) -> None:
    """Probes that the device counts a compilation for a new shape, and none when the shape is repeated."""
    run = backend.region(lambda x: (x * 3).sin())
    backend.synchronize()
    counts = [backend.compilations()]
    for _ in range(2):
        # The shape depends on the count so far, so this process cannot have compiled it before.
        backend.download(run(backend.place(torch.ones(37, 41 + counts[0]))))
        backend.synchronize()
        counts.append(backend.compilations())
    if not counts[0] < counts[1] == counts[2]:
        raise AssertionError(
            f"the compilation counts before a new shape, after its first run and after its second "
            f"were {counts}"
        )


def memory_figures(backend: Backend) -> None:
    """Probes that the device's figures for memory in use and for peak memory follow a 4 MiB allocation."""
    before = backend.memory_in_use()
    elements = 2**20
    with backend.watch_peak() as peak:
        tensor = backend.place(torch.zeros(elements), torch.float32)
        grown = backend.memory_in_use() - before
        del tensor
    if not (grown >= 4 * elements and before + grown <= peak.bytes <= backend.memory_budget(1.0)):
        raise AssertionError(
            f"allocating 4 MiB changed the memory in use by {grown} bytes, "
            f"and the peak by {peak.bytes - before}"
        )
