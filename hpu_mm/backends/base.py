"""What the rest of the engine may ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from hpu_mm.backends.attention import Attention
from hpu_mm.backends.group import Group
from hpu_mm.backends.kernels import Kernels, Matrix
from hpu_mm.backends.recipe_cache import RecipeCache
from hpu_mm.backends.static_attention import StaticAttention
from hpu_mm.spec import AttentionSpec

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class Peak:
    bytes: int = 0


class Backend(ABC):
    name: str
    device: torch.device
    dtype: torch.dtype  # of matrices, embeddings and caches
    kernels: Kernels
    # The defaults are a card's.
    pads = True  # every step to a bucket, as a new shape would compile
    compiles_regions = True
    has_fp8 = True  # matmuls
    overlaps_steps = True  # it works while the host prepares the next step
    has_dedicated_memory = True  # so the cache may take what no request can use, to keep more prefixes
    max_replayed_rows = 0  # without padding, the largest decode step that gets a graph
    recipe_bytes = 10_000_000  # what Intel budgets for the recipes of one bucket
    recipe_cache: RecipeCache | None = None
    is_broken = False  # by a failure after which no result can be trusted
    profiled_devices: tuple[str, ...] = ("CPU",)  # by their names in torch's `ProfilerActivity`
    collectives = "gloo"
    group = Group()

    @property
    def activation_dtype(self) -> torch.dtype:
        return self.dtype

    def attention(self, spec: AttentionSpec) -> Attention:
        return StaticAttention(spec, self.kernels, self.activation_dtype)

    def place(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A constant of the model, on the device and by default in the activations' dtype."""
        return tensor.to(dtype or self.activation_dtype, copy=True).contiguous().to(self.device)

    def pack_weight(self, weight: Tensor) -> Matrix:
        """A placed [outputs, inputs] in `dtype`, in the form that `kernels.linear` reads."""
        return weight

    def upload(self, array: NDArray[Any] | Tensor) -> Tensor:
        """A blocking one would first wait for all the work that is queued."""
        return torch.as_tensor(array).to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """For a cache or a buffer."""
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)

    def region(self, function: Function) -> Function:
        """Marks a unit of compilation, such as a layer. Layers that are alike share one recipe."""
        return function

    def graph(self, function: Function) -> Function:
        """Marks a unit of replay, for one set of shapes. Its results last until it is called again."""
        return function

    def flush(self) -> None:  # noqa: B027 - most devices launch work at once
        """Launches the work that has been held back."""

    def synchronize(self) -> None:  # noqa: B027 - a device that works at once has nothing to wait for
        pass

    def compilations(self) -> int:
        """Recipes compiled by this process so far. It does not wait for work that is queued."""
        return 0

    def fallbacks(self) -> int:
        """Operators that ran on the host so far, for want of a kernel."""
        return 0

    def facts(self) -> dict[str, str]:
        """For a bug report."""
        return {}

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    @abstractmethod
    def memory_budget(self, utilization: float) -> int:
        """The most that `memory_in_use` may reach."""

    @abstractmethod
    def memory_in_use(self) -> int: ...

    def memory_allocated(self) -> int:
        """For a metric: it does not wait for the work that is queued."""
        return self.memory_in_use()

    @abstractmethod
    def watch_peak(self) -> AbstractContextManager[Peak]:
        """After the `with`, holds the most memory that was in use during it."""

    @contextmanager
    def on_out_of_memory(self, replacement: Callable[[], Exception]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.is_out_of_memory(error):
                raise replacement() from error
            raise
