"""The ranks that share one model."""

import socket
from collections.abc import Callable
from datetime import timedelta

from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]


class Group:
    """Knows only the shapes of its collectives' results, which is all that one rank, or a plan, needs."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    def all_reduce(self, x: Tensor) -> Tensor:
        """Over the ranks, perhaps in place."""
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's [rows, columns], side by side."""
        return x if self.size == 1 else self._gather(x).transpose(0, 1).flatten(1)

    def all_min(self, figure: int) -> int:
        """The smallest of the ranks' figures."""
        return figure

    def all_max(self, figure: int) -> int:
        return -self.all_min(-figure)

    def _gather(self, x: Tensor) -> Tensor:
        return x.new_empty(self.size, *x.shape)


_PATIENCE = timedelta(hours=4)  # ranks load at different speeds; the executor is what notices a stuck one


class DistributedGroup(Group):
    def __init__(
        self, library: str, rank: int, size: int, host: str, port: int, flush: Callable[[], None]
    ) -> None:
        """`flush` launches the work that a collective must follow."""
        super().__init__(rank, size)
        self._flush = flush
        self._agreements = 0
        # Left to itself, the store would listen on every address of the host.
        listener = None if rank else socket.create_server((host, port)).detach()
        # The libuv store of torch 2.6 takes no socket that is already bound.
        self._store = TCPStore(
            host, port, size, rank == 0, _PATIENCE, master_listen_fd=listener, use_libuv=False
        )
        distributed.init_process_group(
            library, store=self._store, rank=rank, world_size=size, timeout=_PATIENCE
        )

    def all_reduce(self, x: Tensor) -> Tensor:
        self._flush()
        distributed.all_reduce(x)
        return x

    def all_min(self, figure: int) -> int:
        """On the host: byte counts pass the 32 bits in which lazy mode computes."""
        self._agreements += 1
        keys = [f"min/{self._agreements}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], str(figure))
        smallest = min(int(self._store.get(key)) for key in keys)
        self._store.delete_key(f"min/{self._agreements - 2}/{self.rank}")  # all have read it by now
        return smallest

    def _gather(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        gathered = x.new_zeros(self.size * len(x), *x.shape[1:])
        self._flush()
        distributed.all_gather_into_tensor(gathered, x)
        return gathered.view(self.size, *x.shape)
