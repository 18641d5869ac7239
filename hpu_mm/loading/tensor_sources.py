"""This module supplies a model's tensors from a checkpoint's files, from random numbers, or without data."""

import logging
import math
import re
import zlib
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from hpu_mm.errors import ModelError
from hpu_mm.loading.int4 import PackedMatrix, packed_matrices
from hpu_mm.loading.quantization import DEFAULT_BLOCK, Fp8Format, Int4Format, unsupported_format
from hpu_mm.loading.stored_tensors import FLOATS, INTEGERS, StoredTensor, read_tensors
from hpu_mm.loading.stored_tensors import Shape as Shape
from hpu_mm.utils.numbers import cdiv

logger = logging.getLogger(__name__)

_FP8 = "F8_E4M3"
_OTHER_FORMATS = re.compile(r"\.(weight_scale_2|pre_quant_scale|scales|absmax|SCB)$")
_WEIGHT_SCALES = ("_scale", "_scale_inv")  # despite their names, both kinds of scale multiply the FP8 values
# These tensors are ignored: buffers that old releases of transformers saved, and KV cache scales, which the
# engine computes for each slot.
_NOT_NEEDED = re.compile(r"\.(inv_freq|position_ids|cos_cached|sin_cached|([qkv]|kv|prob)_scale)$")
_COMPARED_ROWS = 4096
# Some releases of transformers 5 inserted `language_model` too often when they saved a model with a tower, as
# in `model.language_model.visual` and `model.language_model.language_model.layers`. This matches the surplus.
_SURPLUS_PREFIX = re.compile(r"(?<=^model\.)(language_model\.)+(?=language_model\.|visual\.)")


class TensorSource:
    """A tensor source is the interface through which layers read their tensors.

    This base class returns meta tensors of any requested shape, which is enough to build a model for
    planning.
    """

    is_checkpoint = False

    def __init__(self) -> None:
        # This maps each tensor's name to the number of elements in this rank's shard.
        self.elements_read: dict[str, int] = {}

    def has_prefix(self, prefix: str) -> bool:
        return True

    def shape_of(self, name: str) -> Shape | None:
        """Returns the shape in which the checkpoint stores the tensor `name`, or None if it has none."""
        return None

    def leave_to_other_ranks(self, names: Iterable[str]) -> None:
        """Counts the named tensors as read, because other ranks load them."""
        self.elements_read.update(dict.fromkeys(names, 0))

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> Tensor:
        """Returns the slice `part` of the tensor `name`, whose whole shape must be `shape`.

        A quantized tensor is returned as the values that it stands for.
        """
        return torch.empty(shape, device="meta")[part]

    def read_integers(self, name: str, length: int) -> Tensor | None:
        """Returns a whole table of `length` integers as int64, or None if this source is no checkpoint."""
        self.elements_read[name] = length
        return None

    def is_fp8(self, name: str) -> bool:
        return False

    def row_scales(self, name: str) -> Tensor | None:
        """Returns the scale of each row of an FP8 matrix, or of every matrix in a stack.

        Returns None if the matrix is not FP8, or if its scales vary within a row.
        """
        return None

    def column_scales(self, name: str) -> Tensor | None:
        """Returns the same as `row_scales` for the columns, which are the outputs of a transposed matrix."""
        return None

    def input_scale(self, name: str) -> float | None:
        """Returns the calibrated activation scale of an FP8 matrix, or None if there is none."""
        return None

    def differs(self, name: str, other: str) -> bool:
        """Tells whether the source has the tensor `name`, with values that differ from those of `other`.

        An exact copy, such as a tied LM head, is marked as used, so that `require_all_read` accepts it.
        """
        return False

    def require_all_read(self, idle: str) -> None:
        """Raises if the model left a tensor unread.

        The regex `idle` matches the tensors that may stay unread.
        """


class RandomTensors(TensorSource):
    """This source makes random weights, so that a model can be timed without its checkpoint.

    The values keep activations at a normal size, and are seeded by the tensor's name so that all ranks agree.
    """

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> Tensor:
        if len(shape) == 1 and name.endswith("weight"):  # A one-dimensional weight belongs to a norm.
            return torch.ones(shape)[part]
        # Each row is a shifted view of one sequence, so that billions of values cost no time to draw.
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        columns = math.prod(shape[1:])
        values = torch.randn(shape[0] + columns, generator=generator) * min(0.02, columns**-0.5)
        return values.bfloat16().as_strided((shape[0], columns), (1, 1)).view(shape)[part]


class TensorFiles(TensorSource):
    """This source reads the tensors in a checkpoint's safetensors files, one slice at a time.

    The several tensors of a 4-bit matrix appear as the one weight of the unquantized model, so no layer knows
    about them.
    """

    is_checkpoint = True

    def __init__(
        self,
        paths: Sequence[Path],
        quantization: Fp8Format | Int4Format | None = None,
        widened_dtype: torch.dtype = torch.float32,
        may_be_bare: bool = False,
    ) -> None:
        """Reads the files' headers. `quantization` is what the config declares.

        4-bit matrices will be returned in `widened_dtype`. With `may_be_bare`, the files may hold a network
        that was saved without the class that adds the LM head, and its tensors get that class's names.
        """
        super().__init__()
        self._scale_block = quantization.block if isinstance(quantization, Fp8Format) else DEFAULT_BLOCK
        self._widened_dtype = widened_dtype
        stored = {tensor.name: tensor for path in paths for tensor in read_tensors(path)}
        self._tensors = _with_repaired_names(_with_model_prefix(stored) if may_be_bare else stored)
        self._has_repaired_names = self._tensors.keys() != stored.keys()
        self.stored_bytes = sum(tensor.nbytes for tensor in self._tensors.values())
        self._packed: dict[str, PackedMatrix] = {}
        if isinstance(quantization, Int4Format):
            self._packed = {matrix.name: matrix for matrix in packed_matrices(self._tensors, quantization)}
        for name, matrix in self._packed.items():
            if name in self._tensors:
                raise ModelError(
                    f"the checkpoint has {name} both packed and unpacked; quantize the model again"
                )
            for part in matrix.part_names:
                del self._tensors[part]
        if packed := next((name for name in self._tensors if name.endswith((".qweight", "_packed"))), None):
            raise ModelError(
                f"the checkpoint is quantized (as the tensor {packed} shows) in a format that config.json "
                "does not declare; restore the quantization_config that was published with these weights"
            )
        self._dtypes = {name: tensor.dtype for name, tensor in self._tensors.items()}
        # These tensors count as used though no layer reads them, such as scales and a tied head.
        self._accounted: set[str] = set()
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        self.shapes |= {name: matrix.shape for name, matrix in self._packed.items()}
        self._prefixes = {name[: dot.end()] for name in self.shapes for dot in re.finditer(r"\.", name)}
        for name in self._tensors:
            self._check_format(name)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def is_packed(self) -> bool:
        """Tells whether the files hold any 4-bit matrix."""
        return bool(self._packed)

    @property
    def is_plain(self) -> bool:
        """Tells whether `read` returns every tensor with the name and the values that the files have."""
        return not (self._packed or self._has_repaired_names or _FP8 in self._dtypes.values())

    def nbytes(self, itemsize: int, fp8_itemsize: int) -> int:
        """Returns the size of all the tensors, given the bytes for each ordinary and each FP8 element."""
        sizes = {name: fp8_itemsize if self.is_fp8(name) else itemsize for name in self.shapes}
        return sum(math.prod(shape) * sizes[name] for name, shape in self.shapes.items())

    def has_prefix(self, prefix: str) -> bool:
        return prefix in self._prefixes

    def shape_of(self, name: str) -> Shape | None:
        return self.shapes.get(name)

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> Tensor:
        self._require(name, shape, (*FLOATS, _FP8))
        tensor = self._stored(name, part)
        return tensor.float().mul_(self._scales(name, part)) if self.is_fp8(name) else tensor

    def read_integers(self, name: str, length: int) -> Tensor:
        self._require(name, (length,), INTEGERS)
        self.elements_read[name] = length
        return self._stored(name).long()

    def _require(self, name: str, shape: Shape, dtypes: Container[str]) -> None:
        """Raises unless the checkpoint has the tensor `name` in this shape, and in one of these dtypes."""
        if name not in self.shapes:
            raise ModelError(f"the checkpoint has no tensor {name}; check that its weights match config.json")
        if name not in self._packed and self._dtypes[name] not in dtypes:
            raise unsupported_format(f"tensor {name} is {self._dtypes[name]}")
        if self.shapes[name] != shape:
            raise ModelError(
                f"tensor {name} is {list(self.shapes[name])}, but config.json implies {list(shape)}; "
                "check that the weights and the config belong together"
            )

    def is_fp8(self, name: str) -> bool:
        return self._dtypes.get(name) == _FP8

    def is_bookkeeping(self, name: str) -> bool:
        """Tells whether a tensor may stay unread without changing the model's answers.

        Such tensors are FP8 scales, all-zero zero points, buffers that the engine computes itself (such as
        `inv_freq`), and any tensor that was found to be an exact copy of a tied weight.
        """
        return name in self._accounted or bool(_NOT_NEEDED.search(name))

    def row_scales(self, name: str) -> Tensor | None:
        if not self.is_fp8(name) or self._scale_grid(name)[0].shape[-1] > 1:
            return None
        return self._scales(name, ())[..., 0].expand(self.shapes[name][:-1])

    def column_scales(self, name: str) -> Tensor | None:
        if not self.is_fp8(name) or self._scale_grid(name)[0].shape[-2] > 1:
            return None
        *stack, _, columns = self.shapes[name]
        return self._scales(name, ())[..., 0, :].expand(*stack, columns)

    def input_scale(self, name: str) -> float | None:
        scale_name = f"{name.removesuffix('weight')}input_scale"
        if not self.is_fp8(name) or scale_name not in self.shapes:
            return None
        return float(self._scale_tensor(scale_name).max())

    def differs(self, name: str, other: str) -> bool:
        if name not in self.shapes or self.shapes[name] != self.shapes.get(other):
            return name in self.shapes
        starts = range(0, self.shapes[name][0], _COMPARED_ROWS)
        parts = ((slice(start, start + _COMPARED_ROWS),) for start in starts)
        same = all(
            self._stored(name, part).float().equal(self._stored(other, part).float()) for part in parts
        )
        if same:
            self._accounted.add(name)
        return not same

    def require_all_read(self, idle: str) -> None:
        """Raises if the model left one of its tensors unread, because omitting a weight changes the answers.

        The regex `idle` matches the tensors that no answer depends on. An unread tensor outside the model's
        top-level modules only causes a warning.
        """
        unread = sorted(self.shapes.keys() - self.elements_read.keys())
        unread = [name for name in unread if not (self.is_bookkeeping(name) or re.search(idle, name))]
        unread = [name for name in unread if not self._is_filler_bias(name)]
        roots = {name.partition(".")[0] for name in self.elements_read} | {"lm_head"}
        if in_model := [name for name in unread if name.partition(".")[0] in roots]:
            raise ModelError(
                f"config.json leaves {len(in_model)} tensors of the checkpoint unread, "
                f"such as {in_model[0]}; check that the weights and the config belong together"
            )
        if unread:
            logger.warning("%d tensors beside the model are not used, such as %s", len(unread), unread[0])

    def _is_filler_bias(self, name: str) -> bool:
        """Tells whether `name` is a bias of zeros, which AutoGPTQ used to add to every packed matrix."""
        module, _, kind = name.rpartition(".")
        return kind == "bias" and f"{module}.weight" in self._packed and not self._stored(name).any()

    def _check_format(self, name: str) -> None:
        """Raises if the tensor `name` shows an unsupported quantization, and counts a valid scale as used."""
        module, _, kind = name.rpartition(".")
        if kind.startswith("weight_scale") or kind == "input_scale":
            if not self.is_fp8(f"{module}.weight"):
                raise unsupported_format(f"{name} lies beside a weight that is not float8_e4m3fn")
            self._accounted.add(name)
        elif any(
            self.is_fp8(name.removesuffix(ending)) for ending in _WEIGHT_SCALES if name.endswith(ending)
        ):
            self._accounted.add(name)  # this is the scale of stacked experts
        elif kind.endswith("_zero_point"):  # older tools saved all-zero zero points, which are harmless
            if self._stored(name).float().any():
                raise unsupported_format(f"the zero point {name} is not zero")
            self._accounted.add(name)
        if _OTHER_FORMATS.search(name):
            raise unsupported_format(f"as the tensor {name} shows")

    def _stored(self, name: str, part: tuple[slice, ...] = ()) -> Tensor:
        """Returns a slice of a tensor as it is stored, or widened if it is a 4-bit matrix."""
        if name in self._packed:
            return self._packed[name].widen(part, self._widened_dtype)
        return self._tensors[name].mapped()[part]

    def _scale_tensor(self, name: str) -> Tensor:
        if self._dtypes[name] not in FLOATS:
            raise unsupported_format(f"the scale {name} is {self._dtypes[name]}")
        scales = self._stored(name).float()
        if not (scales.isfinite() & (scales >= 0)).all():
            raise ModelError(f"the scale {name} is negative or not finite; quantize the model again")
        return scales

    def _scales(self, name: str, part: tuple[slice, ...]) -> Tensor:
        """Returns the scales of an FP8 matrix, shaped to broadcast over its slice `part`."""
        scales, block = self._scale_grid(name)
        shape = self.shapes[name]
        part = (*part, *[slice(None)] * (len(shape) - len(part)))
        scales = scales[part[:-2]]
        for axis in (-2, -1):
            if scales.shape[axis] > 1:
                scales = scales.index_select(axis, torch.arange(shape[axis])[part[axis]] // block[axis])
        return scales

    def _scale_grid(self, name: str) -> tuple[Tensor, tuple[int, int]]:
        """Returns the scales of an FP8 matrix as a grid, and the (rows, columns) that one scale covers.

        A checkpoint may store one scale for the tensor, one for each row, or one for each block. A stack of
        experts may also have one for each expert or each column, and its grid keeps the axis of experts.
        """
        scale_name = next((name + ending for ending in _WEIGHT_SCALES if name + ending in self.shapes), None)
        if scale_name is None or len(self.shapes[name]) < 2:
            raise unsupported_format(f"tensor {name} is float8, but is no matrix with a weight_scale")
        scales = self._scale_tensor(scale_name)
        *stack, rows, columns = self.shapes[name]
        if scales.numel() in (1, math.prod(stack)):
            return scales.view(-1).expand(math.prod(stack)).view(*stack, 1, 1), (rows, columns)
        if scales.shape in ((*stack, rows), (*stack, rows, 1)):
            return scales.view(*stack, rows, 1), (1, columns)
        if stack and scales.shape in ((*stack, columns), (*stack, 1, columns)):
            return scales.view(*stack, 1, columns), (rows, 1)
        height, width = self._scale_block
        # The last blocks of a matrix may be smaller.
        if scales.shape != (*stack, cdiv(rows, height), cdiv(columns, width)):
            raise ModelError(
                f"the scale {scale_name} is {list(scales.shape)}, which is not one for each "
                f"{height} x {width} block of {[rows, columns]}; check the quantization_config in config.json"
            )
        return scales, self._scale_block


def _with_model_prefix(stored: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
    """Returns the tensors with `model.` before their names, unless some name has that part already."""
    if any("model" in name.split(".") for name in stored):
        return stored
    return {name if name.startswith("lm_head.") else f"model.{name}": x for name, x in stored.items()}


def _with_repaired_names(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Returns the tensors without `_SURPLUS_PREFIX` in their names, and raises if two would share a name."""
    repaired: dict[str, StoredTensor] = {}
    for name, tensor in stored.items():
        if (right := _SURPLUS_PREFIX.sub("", name)) in repaired:
            raise ModelError(f"the checkpoint has {right} twice, under different prefixes; remove one copy")
        repaired[right] = tensor._replace(name=right)
    return repaired
