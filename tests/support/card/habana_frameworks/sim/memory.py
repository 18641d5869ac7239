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

    def __init__(self, tensor: torch.Tensor) -> None:
        """It takes over all the memory behind that CPU tensor."""
        self.size = 0
        self.host, self._tensor = tensor.untyped_storage(), tensor
        card.take(self.host.nbytes())
        self.size = self.host.nbytes()
        self.id = next(self._ids)

    def view(self, dtype: torch.dtype, offset: int, shape: tuple, stride: tuple) -> torch.Tensor:
        if dtype is self._tensor.dtype:
            return self._tensor.as_strided(shape, stride, offset)
        return torch.empty(0, dtype=dtype, device="cpu").set_(self.host, offset, shape, stride)

    def __del__(self) -> None:
        card.in_use -= self.size


def on_card(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)


def block_of(tensor: torch.Tensor) -> Block:
    return tensor.untyped_storage().block


def layout(tensor: torch.Tensor) -> tuple:
    return tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over the same memory."""
    return block_of(tensor).view(*layout(tensor))


def rebind(tensor: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    """Make the device `tensor` own the memory of `host`."""
    block = Block(host)
    storage = torch._C._construct_storage_from_data_pointer(block.host.data_ptr(), tensor.device, block.size)
    storage.block = block
    _point_at.redispatch(CPU_KERNELS, tensor, storage, *layout(host)[1:])
    return tensor


def adopt(host: torch.Tensor) -> torch.Tensor:
    return rebind(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def poison(storage: torch.UntypedStorage) -> None:
    """Unwritten memory reads as NaN or -1, so that code which relies on zeros fails."""
    storage.fill_(0xFF)
