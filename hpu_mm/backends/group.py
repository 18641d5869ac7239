"""This module defines the tensor-parallel group, whose ranks share one model and run collectives."""

import socket
from collections.abc import Callable
from datetime import timedelta

from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]


class Group:
    """This base class is a tensor-parallel group whose collectives only return the right shapes.

    Such a group does not communicate, which is enough for a single rank and for the planner.
    `DistributedGroup` adds real communication.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum of `x` over all ranks. The sum may overwrite `x`."""
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Concatenates every rank's [rows, columns] tensor along the columns, in the order of the ranks."""
        return x if self.size == 1 else self._gather(x).transpose(0, 1).flatten(1)

    def all_gather_rows(self, x: Tensor) -> Tensor:
        """Concatenates every rank's tensor along the first axis, in the order of the ranks."""
        return x if self.size == 1 else self._gather(x).flatten(0, 1)

    def all_min(self, value: int) -> int:
        """Returns the smallest of the integers that the ranks pass."""
        return value

    def all_max(self, value: int) -> int:
        return -self.all_min(-value)

    def _gather(self, x: Tensor) -> Tensor:
        return x.new_empty(self.size, *x.shape)


# The timeout is long because ranks load at different speeds. The executor is what detects a stuck rank.
_TIMEOUT = timedelta(hours=4)


class DistributedGroup(Group):
    """This tensor-parallel group communicates through torch.distributed."""

    def __init__(
        self, library: str, rank: int, size: int, host: str, port: int, flush: Callable[[], None]
    ) -> None:
        """Joins the process group, whose store rank 0 serves at `host` and `port`.

        `library` is the torch.distributed back end. `flush` is called before each collective, to launch the
        work whose result the collective reads.
        """
        super().__init__(rank, size)
        self._flush = flush
        self._min_calls = 0
        # Rank 0 binds the socket here, because TCPStore would otherwise listen on every address of the host.
        listener = None if rank else socket.create_server((host, port)).detach()
        # The libuv store of torch 2.6 does not accept a socket that is already bound.
        self._store = TCPStore(
            host, port, size, rank == 0, _TIMEOUT, master_listen_fd=listener, use_libuv=False
        )
        distributed.init_process_group(
            library, store=self._store, rank=rank, world_size=size, timeout=_TIMEOUT
        )

    def all_reduce(self, x: Tensor) -> Tensor:
        self._flush()
        distributed.all_reduce(x)
        return x

    def all_min(self, value: int) -> int:
        """Returns the smallest of the integers that the ranks pass, exchanged through the store on the host.

        A collective on the device would not do, because byte counts overflow the 32 bits in which lazy mode
        computes.
        """
        self._min_calls += 1
        keys = [f"min/{self._min_calls}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], str(value))
        smallest = min(int(self._store.get(key)) for key in keys)
        # Every rank has read the keys of two calls ago by this point.
        self._store.delete_key(f"min/{self._min_calls - 2}/{self.rank}")
        return smallest

    def _gather(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        gathered = x.new_zeros(self.size * len(x), *x.shape[1:])
        self._flush()
        distributed.all_gather_into_tensor(gathered, x)
        return gathered.view(self.size, *x.shape)
