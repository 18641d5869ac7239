"""Device memory: `hpu` tensors are plain tensors over host memory, counted against a capacity."""

import itertools
import os

import torch

CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_point_at = torch.ops.aten.set_.source_Storage_storage_offset


class Card:
    def __init__(self) -> None:
        self.capacity = int(float(os.environ.get("GAUDI_SIM_MEMORY_MB", "4096")) * 2**20)
        self.in_use = 0
        self.peak = 0

    def take(self, size: int) -> None:
        if self.in_use + size > self.capacity:
            raise RuntimeError(
                f"[Rank:0] FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::{size} "
                f"({size / 2**20:.1f})MB"
            )
        self.in_use += size
        self.peak = max(self.peak, self.in_use)


card = Card()


class Block:
    """One allocation. It is freed when the last tensor and the last graph let go of it."""

    _ids = itertools.count()

    def __init__(self, host: torch.UntypedStorage) -> None:
        self.size = 0
        card.take(host.nbytes())
        self.size = host.nbytes()
        self.host = host
        self.id = next(self._ids)

    def __del__(self) -> None:
        card.in_use -= self.size


def on_card(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "hpu"


def block_of(tensor: torch.Tensor) -> Block:
    return tensor.untyped_storage().block


def host_view(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: tuple, stride: tuple
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, stride)


def layout(tensor: torch.Tensor) -> tuple:
    return tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over the same memory."""
    return host_view(block_of(tensor).host, *layout(tensor))


def rebind(tensor: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    """Make the device `tensor` own the memory of `host`."""
    block = Block(host.untyped_storage())
    storage = torch._C._construct_storage_from_data_pointer(block.host.data_ptr(), tensor.device, block.size)
    storage.block = block
    _point_at.redispatch(CPU_KERNELS, tensor, storage, *layout(host)[1:])
    return tensor


def adopt(host: torch.Tensor) -> torch.Tensor:
    return rebind(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def poison(storage: torch.UntypedStorage) -> None:
    """Unwritten memory reads as NaN or -1, so that code which relies on zeros fails."""
    storage.fill_(0xFF)
