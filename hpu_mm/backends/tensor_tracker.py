"""Measures tensor memory on a device whose allocator keeps no figures."""

import weakref
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorTracker(TorchDispatchMode):
    """Counts the results of operators while they live. A kernel's own scratch space is not seen."""

    def __init__(self) -> None:
        super().__init__()
        self.live = 0
        self.peak = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        operands = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in operands:  # or else it is a view, or was written in place
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _release(self, size: int) -> None:
        self.live -= size


def _storages(tree: Any) -> dict[int, Any]:
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_mkldnn]
    return {id(storage): storage for storage in map(Tensor.untyped_storage, tensors)}
