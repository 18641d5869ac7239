"""Moves an object's arrays into anonymous shared memory, so that two processes read one copy of them.

The memory is a `memfd`. It has no name under /dev/shm, so a container's small /dev/shm does not limit it, and
the kernel frees it when the last process that maps it lets go or dies.
"""

import ctypes
import io
import mmap
import os
import pickle
import sys
import tempfile
import weakref
from typing import Any, NamedTuple

import numpy as np

# Smaller objects are copied through the socket, because a process may hold only about 65,000 mappings.
MIN_SHARED_BYTES = 2**17
_ALIGNMENT = 64

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MAP_FAILED = ctypes.c_void_p(-1).value


class SharedPickle(NamedTuple):
    """A shared pickle describes an object whose arrays lie in a shared memory file."""

    data: bytes  # the pickle, without the content of the arrays
    extents: list[tuple[int, int]]  # the start and the end of each array in the file, in bytes


def dump(value: Any) -> tuple[SharedPickle, int | None]:
    """Pickles a value, and returns the pickle and the descriptor of a new memory file that has its arrays.

    The caller closes the descriptor. A value with fewer than `MIN_SHARED_BYTES` of arrays is pickled whole,
    and the descriptor is None.
    """
    buffers: list[pickle.PickleBuffer] = []
    _TensorPickler(data := io.BytesIO(), 5, buffer_callback=buffers.append).dump(value)
    if sum(buffer.raw().nbytes for buffer in buffers) < MIN_SHARED_BYTES:
        if buffers:  # Without arrays, the first pickle is already whole.
            _TensorPickler(data := io.BytesIO(), 5).dump(value)
        return SharedPickle(data.getvalue(), []), None
    extents = []
    with _anonymous_file() as file:
        for buffer in buffers:
            start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            extents.append((start, start + file.write(buffer.raw())))
        file.flush()
        return SharedPickle(data.getvalue(), extents), os.dup(file.fileno())


def load(pickled: SharedPickle, descriptor: int | None) -> Any:
    """Unpickles a value whose arrays lie in the shared memory file `descriptor`, without copying them.

    The arrays are mapped copy-on-write, so no other process sees a write to them. The caller still owns the
    descriptor, and may close it at once. With None, the arrays are inside the pickle.
    """
    memory = memoryview(b"") if descriptor is None else _map(descriptor)
    return pickle.loads(pickled.data, buffers=[memory[start:end] for start, end in pickled.extents])


def _anonymous_file() -> io.BufferedRandom:
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("hpu-mm"), "w+b")
    return tempfile.TemporaryFile()  # macOS has no memfd, and an unlinked file is freed in the same way.


def _map(descriptor: int) -> memoryview:
    """Maps a file copy-on-write, until the last view of the mapping is gone.

    Python's `mmap` would keep a descriptor open for each waiting image, and so run into the limit on files.
    """
    size = os.fstat(descriptor).st_size
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = np.asarray(_Mapping(address, size))
    return memory.data


class _Mapping:
    """A mapping shows mapped memory to NumPy as bytes, and unmaps it when no array uses it any more."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
        }
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


class _TensorPickler(pickle.Pickler):
    """This pickler passes torch tensors out of band, as pickle's protocol 5 already does for NumPy arrays."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(value, torch.Tensor):
            return NotImplemented
        return _tensor_from, (value.contiguous().view(torch.uint8).numpy(), value.dtype)


def _tensor_from(content: Any, dtype: Any) -> Any:
    import torch

    return torch.from_numpy(content).view(dtype)
