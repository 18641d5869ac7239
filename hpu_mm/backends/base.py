"""This module defines `Backend`, the interface through which the engine runs a model on a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from hpu_mm.backends.attention import Attention
from hpu_mm.backends.delta_rule import DeltaRule
from hpu_mm.backends.group import Group
from hpu_mm.backends.kernels import Kernels, Matrix
from hpu_mm.backends.recipe_cache import RecipeCache
from hpu_mm.backends.static_attention import StaticAttention
from hpu_mm.spec import AttentionSpec, DeltaNetSpec

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class Peak:
    """A `Peak` receives the peak memory in bytes when the `with` block of `Backend.watch_peak` ends."""

    bytes: int = 0


class Backend(ABC):
    """A back end provides one device's kernels, memory accounting, compilation and graph capture.

    The class attributes' defaults describe a Gaudi card, and other back ends override them.
    """

    name: str
    device: torch.device
    dtype: torch.dtype  # Weight matrices, embeddings and caches are stored in this dtype.
    kernels: Kernels
    pads = True  # If true, every step is padded to a bucket, because a new shape would compile.
    compiles_regions = True  # If true, a function that is passed to `region` is compiled for each shape.
    has_fp8 = True  # If true, the device has FP8 matmuls.
    overlaps_steps = True  # If true, the device computes while the host prepares the next step.
    # If true, the engine has the device's memory to itself, so the KV cache may grow past what running
    # requests can use, and keep more prefixes.
    has_dedicated_memory = True
    max_replayed_rows = 0  # An unpadded decode step gets a graph only if it has at most this many rows.
    recipe_bytes = 10_000_000  # Intel budgets this much device memory for one bucket's recipes.
    recipe_cache: RecipeCache | None = None
    is_broken = False  # This turns true after a failure that makes every later result untrustworthy.
    # The profiler records these members of torch's `ProfilerActivity`.
    profiled_devices: tuple[str, ...] = ("CPU",)
    collectives = "gloo"  # Tensor parallelism uses this torch.distributed back end, if there is one.
    group = Group()

    @property
    def activation_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def state_dtype(self) -> torch.dtype:
        """Returns the dtype of recurrent states, whose rounding errors would add up in bfloat16."""
        return torch.promote_types(self.activation_dtype, torch.float32)

    def attention(self, spec: AttentionSpec) -> Attention:
        """Returns this device's paged attention for a layer with the given spec."""
        return StaticAttention(spec, self.kernels, self.activation_dtype)

    def delta_rule(self, spec: DeltaNetSpec, taps: Tensor) -> DeltaRule:
        """Returns this device's gated delta rule for a layer with the given spec and convolution weight."""
        return DeltaRule(spec, self.kernels, partial(self.place, dtype=self.state_dtype), taps)

    def place(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Copies a constant of the model to the device, in `dtype` or else in the activations' dtype."""
        return tensor.to(dtype or self.activation_dtype, copy=True).contiguous().to(self.device)

    def pack_weight(self, weight: Tensor) -> Matrix:
        """Converts an [outputs, inputs] matrix on the device to the layout that `kernels.linear` reads.

        The matrix must be in the back end's `dtype`.
        """
        return weight

    def upload(self, array: NDArray[Any] | Tensor) -> Tensor:
        """Copies a host array to the device without blocking.

        A blocking copy would first wait for all queued work.
        """
        return torch.as_tensor(array).to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocates a tensor of zeros on the device, for a cache or a persistent buffer."""
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)

    def region(self, function: Function) -> Function:
        """Wraps `function` as one unit of compilation, such as a layer.

        Layers with the same structure and shapes share one compiled recipe.
        """
        return function

    def graph(self, function: Function) -> Function:
        """Wraps `function` so that it is captured as a graph and replayed, where the device has graphs.

        The wrapper serves one set of shapes, and its results are valid only until its next call.
        """
        return function

    def flush(self) -> None:  # noqa: B027 - most devices launch work at once
        """Launches the operators that lazy mode has accumulated, without waiting for them."""

    def synchronize(self) -> None:  # noqa: B027 - a synchronous device has nothing to wait for
        """Waits until the device has finished all the work that was given to it."""

    def compilations(self) -> int:
        """Returns the number of recipes that this process has compiled, without waiting for queued work."""
        return 0

    def fallbacks(self) -> int:
        """Returns the number of operators that have fallen back to the CPU for lack of a kernel."""
        return 0

    def facts(self) -> dict[str, str]:
        """Returns details of the device for a bug report, such as its model and its driver's version."""
        return {}

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    @abstractmethod
    def memory_budget(self, utilization: float) -> int:
        """Returns the most bytes that the engine may use at this `gpu_memory_utilization`."""

    @abstractmethod
    def memory_in_use(self) -> int:
        """Returns the bytes allocated on the device, after queued work has finished."""

    def memory_allocated(self) -> int:
        """Returns the bytes allocated on the device without waiting for queued work, as a metric needs."""
        return self.memory_in_use()

    @abstractmethod
    def watch_peak(self) -> AbstractContextManager[Peak]:
        """Returns a context manager that measures the device's peak memory during its `with` block."""

    @contextmanager
    def on_out_of_memory(self, replacement: Callable[[], Exception]) -> Iterator[None]:
        """Raises `replacement()` in place of an out-of-memory error from inside the `with` block."""
        try:
            yield
        except Exception as error:
            if self.is_out_of_memory(error):
                raise replacement() from error
            raise
