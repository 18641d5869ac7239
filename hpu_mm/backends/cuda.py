"""This module implements a small back end for one NVIDIA GPU, which tests the Gaudi design on real hardware.

A CUDA graph fixes its shapes as an HPU graph does, so the buckets, the warm-up, the profile run and the
overlap with the host all run unchanged. Attention is the card's, in plain torch operators, and nothing is
tuned for a GPU.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast
from weakref import WeakSet

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakIdKeyDictionary

from hpu_mm.backends.base import Backend, Function, Peak
from hpu_mm.backends.kernels import Experts, Kernels
from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError
from hpu_mm.utils import gc_control

# cuDNN's attention is left out, because it builds a plan for each new shape, which slows warm-up down.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def open_gpu(config: EngineConfig) -> Backend:
    """Returns the back end for the first visible GPU, or raises `ConfigError` if it cannot run the config."""
    if config.tensor_parallel_size > 1:
        raise ConfigError("device cuda runs on one GPU; leave out tensor_parallel_size")
    if not torch.cuda.is_available():
        raise ConfigError(
            f"device is cuda, but torch {torch.__version__} sees no GPU; "
            "install a CUDA build of torch and check CUDA_VISIBLE_DEVICES, or set device to cpu"
        )
    if torch.__version__ < "2.11":
        raise ConfigError(f"device cuda needs torch 2.11 or later, not {torch.__version__}; upgrade torch")
    kind = CudaBackend if config.enforce_eager else CudaGraphBackend
    return kind(getattr(torch, config.card_dtype))


def _bytes_outside_torch() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


class CudaKernels(Kernels):
    """These kernels use torch's fused attention, and run experts without reading the routes on the host."""

    def attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        causal: bool = False,
        float32_scores: bool = False,
    ) -> Tensor:
        """Runs torch's SDPA, whose fused kernels always keep their scores in float32."""
        # The memory-efficient kernel takes masks and float32, but needs a KV head for each query head.
        if (group := query.shape[1] // keys.shape[1]) > 1:
            keys, values = (x.repeat_interleave(group, 1) for x in (keys, values))
        with sdpa_kernel(_ATTENTION_KERNELS):
            return functional.scaled_dot_product_attention(query, keys, values, mask, is_causal=causal)

    def mixture_of_experts(self, x: Tensor, routes: Tensor, shares: Tensor, experts: Experts) -> Tensor:
        """Runs every expert on every token, because a graph's shapes cannot depend on the routes."""
        y = torch.zeros_like(x, dtype=torch.float32)
        for index in range(len(experts.down)):
            is_chosen = routes == experts.first + index
            weighted = self.expert(x, experts, index).float() * (shares * is_chosen).sum(-1, keepdim=True)
            y += torch.where(is_chosen.any(-1, keepdim=True), weighted, 0.0)
        return y.to(x.dtype)


class CudaBackend(Backend):
    """This back end runs padded steps on a GPU, and launches each operator from Python."""

    name = "CUDA (eager)"
    profiled_devices = ("CPU", "CUDA")
    collectives = ""
    compiles_regions = False
    has_fp8 = False

    def __init__(self, dtype: torch.dtype) -> None:
        self.device = torch.device("cuda")
        self.dtype = dtype
        self.kernels = CudaKernels()
        # Fixed segments cannot merge, so the graphs' shared pool would grow past the largest step's peak.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        self._foreign_bytes = _bytes_outside_torch()  # The CUDA context and other processes hold these.
        if dtype is torch.float32:  # By default, cuDNN rounds the inputs of a convolution to 11 bits.
            torch.backends.cudnn.allow_tf32 = False

    def upload(self, array: NDArray[Any] | Tensor) -> Tensor:
        # A copy from pageable memory may wait for the work that is queued before it.
        return super().upload(torch.as_tensor(array).pin_memory())

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def facts(self) -> dict[str, str]:
        return {"gpu": torch.cuda.get_device_name(), "cuda": str(torch.version.cuda)}

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError)

    def memory_budget(self, utilization: float) -> int:
        """Returns this share of the GPU's memory, less what the CUDA context and other processes hold."""
        _, total = torch.cuda.mem_get_info()
        return int(utilization * total) - self._foreign_bytes

    def memory_in_use(self) -> int:
        return torch.cuda.memory_allocated()

    @contextmanager
    def watch_peak(self) -> Iterator[Peak]:
        """Measures torch's reserved memory, and what the driver has taken for kernels and graphs.

        Allocated memory would miss a graph's temporaries, which a replay does not allocate.
        """
        peak = Peak()
        self.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        yield peak
        self.synchronize()
        peak.bytes = torch.cuda.max_memory_reserved() + max(0, _bytes_outside_torch() - self._foreign_bytes)


class CudaGraphBackend(CudaBackend):
    """This back end captures each bucket as a CUDA graph, and counts each capture as a compilation.

    All graphs share one memory pool for their temporaries, which is safe because they replay one at a time.
    """

    name = "CUDA (graphs)"

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._captures = 0
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._uploads = WeakIdKeyDictionary()  # The keys are the tensors that `upload` has returned.
        self._ready = WeakIdKeyDictionary()  # This maps a graph's result to the event of its latest replay.
        self._side_stream = torch.cuda.Stream()  # Captures and downloads use this stream.

    def upload(self, array: NDArray[Any] | Tensor) -> Tensor:
        tensor = super().upload(array)
        self._uploads[tensor] = None
        return tensor

    def download(self, tensor: Tensor) -> Tensor:
        """Copies a graph's result to the host, without waiting for work that was launched after the graph."""
        if tensor not in self._ready:
            return tensor.cpu()
        self._side_stream.wait_event(self._ready[tensor])
        with torch.cuda.stream(self._side_stream):
            return tensor.cpu()

    def compilations(self) -> int:
        return self._captures

    def graph(self, function: Function) -> Function:
        """Wraps `function`, whose first call runs as usual and is then captured for the later calls.

        A graph reads fixed addresses. So a replay first copies each tensor argument into that of the first
        call, unless it is the same tensor. An upload may go to several graphs, so each keeps its own copy.
        Tensors inside other arguments must be the same in every call.
        """
        replay: Callable[..., Any] | None = None

        def run(*args: Any) -> Any:
            nonlocal replay
            if replay:
                return replay(*args)
            inputs = [x.clone() if isinstance(x, Tensor) and x in self._uploads else x for x in args]
            # This call also lets cuBLAS and cuDNN set themselves up, which they cannot do in a capture.
            result = function(*inputs)
            replay = self._capture(function, inputs, result)
            return result

        return cast(Function, run)

    def _capture(self, function: Callable[..., Any], inputs: list[Any], result: Any) -> Callable[..., Any]:
        """Records a call without running it, and returns a function that replays it into `result`.

        The result stays outside the shared pool, where the next graph's temporaries would overwrite it.
        """
        graph = torch.cuda.CUDAGraph()
        # If the garbage collector destroyed any graph, that would end this capture.
        with gc_control.paused(), torch.cuda.stream(self._side_stream):
            pool = next((other.pool() for other in self._graphs), None)
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                captured = function(*inputs)
                if is_new := isinstance(result, Tensor) and captured is not result:
                    result.copy_(captured)
            finally:
                graph.capture_end()
                # Freeing cuBLAS's workspace makes it one more temporary, which the graph does not keep.
                torch._C._cuda_clearCublasWorkspaces()
        self._graphs.add(graph)
        self._captures += 1

        def replay(*args: Any) -> Any:
            for static, given in zip(inputs, args, strict=True):
                if isinstance(static, Tensor) and given is not static:
                    static.copy_(given)
            graph.replay()
            if is_new:
                self._ready[result] = torch.cuda.current_stream().record_event()
            return result

        return replay
