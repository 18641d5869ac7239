"""The ranks that share one model."""

from torch import Tensor


class Group:
    """Knows only the shapes of its collectives' results, which is all that one rank, or a plan, needs."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def sum(self, x: Tensor) -> Tensor:
        """Over the ranks, perhaps in place."""
        return x

    def join(self, x: Tensor) -> Tensor:
        """Every rank's [rows, columns], side by side."""
        return x if self.size == 1 else self._gather(x).transpose(0, 1).flatten(1)

    def least(self, figure: int) -> int:
        """The smallest of the ranks' figures."""
        return figure

    def most(self, figure: int) -> int:
        return -self.least(-figure)

    def _gather(self, x: Tensor) -> Tensor:
        return x.new_empty(self.size, *x.shape)
