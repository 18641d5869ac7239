"""This module maps single tensors of safetensors files into memory.

The safetensors library maps a whole file, which keeps every page that was read resident while the file is
open, and parses the header again each time it is opened. A checkpoint with 4-bit experts has 100,000 tensors,
so here each header is parsed once, and each tensor gets a mapping that ends with it.

Many EAGLE-3 heads are published only in PyTorch's own format, which this module also reads.
"""

import json
import struct
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hpu_mm.errors import ModelError

Shape = tuple[int, ...]

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
INTEGERS = {"U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
_DTYPES = FLOATS | INTEGERS | {"F8_E4M3": torch.float8_e4m3fn}


class StoredTensor(NamedTuple):
    """A stored tensor is one entry of a safetensors file's header."""

    name: str
    dtype: str  # This is safetensors' name for the dtype, such as BF16.
    shape: Shape
    path: Path
    offset: int
    nbytes: int
    loaded: Tensor | None = None  # PyTorch maps the tensors of its own format, and they are kept here.

    def mapped(self) -> Tensor:
        """Returns the tensor, backed by the file. Only the pages that the caller touches are read."""
        if self.dtype not in _DTYPES:
            raise ModelError(
                f"tensor {self.name} has the unsupported dtype {self.dtype}; convert the checkpoint"
            )
        if self.loaded is not None:
            return self.loaded
        if not self.nbytes:
            return torch.empty(self.shape, dtype=_DTYPES[self.dtype])
        # The mode "c" is copy-on-write, so nothing can change the file. A `Path` would be resolved each time.
        data = np.memmap(str(self.path), np.uint8, "c", self.offset, (self.nbytes,))
        return torch.from_numpy(data).view(_DTYPES[self.dtype]).view(self.shape)


def read_tensors(path: Path) -> list[StoredTensor]:
    """Lists the tensors of a safetensors file, or of a file in PyTorch's format whose name ends in .bin."""
    return _read_state_dict(path) if path.suffix == ".bin" else read_header(path)


def _read_state_dict(path: Path) -> list[StoredTensor]:
    """Lists the tensors of a pickled state dict. With `weights_only`, PyTorch runs no code of the file."""
    fix = "download the file again, or convert it to model.safetensors"
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # The exception's type depends on where the file is damaged.
        raise ModelError(f"{path} is damaged, or holds more than tensors; {fix}") from error
    if not isinstance(state, dict) or not all(isinstance(x, Tensor) for x in state.values()):
        raise ModelError(f"{path} does not map names to tensors; {fix}")
    dtypes = {dtype: name for name, dtype in _DTYPES.items()}
    return [
        StoredTensor(str(name), dtypes.get(x.dtype, str(x.dtype)), tuple(x.shape), path, 0, x.nbytes, x.data)
        for name, x in state.items()
    ]


def read_header(path: Path) -> list[StoredTensor]:
    """Lists the tensors of a safetensors file, and raises `ModelError` if the file is damaged or cut off."""
    try:
        # The library checks that the offsets fit the shapes, and that they cover the file exactly.
        with safe_open(path, "pt"), path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise ModelError(
            f"{path} is not a whole safetensors file ({error}); download the file again"
        ) from error
    header.pop("__metadata__", None)
    return [
        StoredTensor(name, entry["dtype"], tuple(entry["shape"]), path, 8 + length + start, stop - start)
        for name, entry in header.items()
        for start, stop in [entry["data_offsets"]]
    ]
