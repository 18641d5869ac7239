"""This module holds the recording of one step on the CPU: its calls, and the memory that they work in."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hpu_mm.backends.cpu.pool import Pool

# A step that would keep more memory than this is not replayed. Its arithmetic outweighs its Python anyway.
_MAX_KEPT_BYTES = 2**25


@dataclass
class Tape:
    """A tape lists the calls of a recorded step, so that the step can be replayed.

    A call is either a function, or the words of a program of consecutive Numba kernels. The tape also holds
    the calls' memory, so that its addresses stay valid.
    """

    calls: list["Callable[[], Any] | array[int]"] = field(default_factory=list)
    is_replayable: bool = True
    # The Numba kernels' results come from this pool, so the layers share buffers that stay in the cache.
    pool: Pool = field(default_factory=Pool)
    _kept: list[Any] = field(default_factory=list)
    _kept_bytes: int = 0

    def add_kernel(self, words: list[int]) -> None:
        """Appends a kernel call to the last program, or starts a program if a function came last."""
        if self.calls and isinstance(self.calls[-1], array):
            self.calls[-1].extend(words)
        else:
            self.calls.append(array("q", words))

    def keep(self, result: Any) -> None:
        """Holds the result of a torch operator for as long as the tape lives."""
        self._kept.append(result)
        self._kept_bytes += result.nbytes if isinstance(result, Tensor) else 0
        if self._kept_bytes + self.pool.allocated_bytes > _MAX_KEPT_BYTES:
            self.is_replayable = False
