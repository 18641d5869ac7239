"""Where a model's tensors come from: a checkpoint's files, random numbers, or nowhere."""

import logging
import math
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hpu_mm.errors import ModelError
from hpu_mm.loading.quantization import DEFAULT_BLOCK, unsupported_format
from hpu_mm.utils.numbers import cdiv

logger = logging.getLogger(__name__)

Shape = tuple[int, ...]

_FLOATS = ("BF16", "F16", "F32", "F64")
_FP8 = "F8_E4M3"
_OTHER_FORMATS = re.compile(r"\.(weight_packed|weight_scale_2|pre_quant_scale|qweight|scales|absmax|SCB)$")
_WEIGHT_SCALES = ("_scale", "_scale_inv")  # both multiply the codes
# Buffers that old releases saved, and scales for the KV cache, which finds its own.
_NOT_NEEDED = re.compile(r"\.(inv_freq|position_ids|cos_cached|sin_cached|([qkv]|kv|prob)_scale)$")
_COMPARED_ROWS = 4096


class TensorSource:
    """Gives any tensor that is asked for, without data. That is enough to build a model for a plan."""

    is_checkpoint = False

    def __init__(self) -> None:
        self.elements_read: dict[str, int] = {}

    def has_prefix(self, prefix: str) -> bool:
        return True

    def shape_of(self, name: str) -> Shape | None:
        """As a checkpoint stores it."""
        return None

    def leave_to_other_ranks(self, names: Iterable[str]) -> None:
        """They count as read."""
        self.elements_read.update(dict.fromkeys(names, 0))

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> Tensor:
        """An FP8 tensor comes multiplied by its scales, in float32."""
        return torch.empty(shape, device="meta")[part]

    def is_fp8(self, name: str) -> bool:
        return False

    def row_scales(self, name: str) -> Tensor | None:
        """Of an FP8 matrix, if one for each row gives its codes back."""
        return None

    def input_scale(self, name: str) -> float | None:
        """Of an FP8 matrix whose activations were calibrated."""
        return None

    def differs(self, name: str, other: str) -> bool:
        """Whether it has `name`, with other values than those of `other`."""
        return False

    def require_all_read(self, idle: str) -> None:
        pass


class RandomTensors(TensorSource):
    """For timing a model without its checkpoint. Activations keep a sane size, and every rank agrees."""

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> Tensor:
        if len(shape) == 1 and name.endswith("weight"):  # a norm's
            return torch.ones(shape)[part]
        # Each row is a shifted view of one sequence, so that billions of values cost no time to draw.
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        columns = math.prod(shape[1:])
        values = torch.randn(shape[0] + columns, generator=generator) * min(0.02, columns**-0.5)
        return values.bfloat16().as_strided((shape[0], columns), (1, 1)).view(shape)[part]


class TensorFiles(TensorSource):
    is_checkpoint = True

    def __init__(self, paths: Sequence[Path], scale_block: tuple[int, int] = DEFAULT_BLOCK) -> None:
        super().__init__()
        self._scale_block = scale_block
        self._paths: dict[str, Path] = {}
        self._dtypes: dict[str, str] = {}
        self._accounted: set[str] = set()  # without being read as weights
        self.shapes: dict[str, Shape] = {}
        for path in paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 - it is not a dict
                    self._paths[name] = path
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())
                    self._dtypes[name] = file.get_slice(name).get_dtype()
        self._prefixes = {name[: dot.end()] for name in self.shapes for dot in re.finditer(r"\.", name)}
        for name in self.shapes:
            self._check_format(name)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def has_fp8(self) -> bool:
        return _FP8 in self._dtypes.values()

    def nbytes(self, itemsize: int, fp8_itemsize: int) -> int:
        sizes = {name: fp8_itemsize if self.is_fp8(name) else itemsize for name in self.shapes}
        return sum(math.prod(shape) * sizes[name] for name, shape in self.shapes.items())

    def has_prefix(self, prefix: str) -> bool:
        return prefix in self._prefixes

    def shape_of(self, name: str) -> Shape | None:
        return self.shapes.get(name)

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> Tensor:
        if name not in self.shapes:
            raise ModelError(f"the checkpoint has no tensor {name}; check that it matches its config.json")
        if self._dtypes[name] not in (*_FLOATS, _FP8):
            raise unsupported_format(f"tensor {name} is {self._dtypes[name]}")
        if self.shapes[name] != shape:
            raise ModelError(
                f"tensor {name} is {list(self.shapes[name])}, but config.json implies {list(shape)}; "
                "check that the two belong together"
            )
        tensor = self._stored(name, part)
        return tensor.float().mul_(self._scales(name, part)) if self.is_fp8(name) else tensor

    def is_fp8(self, name: str) -> bool:
        return self._dtypes.get(name) == _FP8

    def is_bookkeeping(self, name: str) -> bool:
        """Such as a scale: it is never read as a weight."""
        return name in self._accounted or bool(_NOT_NEEDED.search(name))

    def row_scales(self, name: str) -> Tensor | None:
        if not self.is_fp8(name) or (scales := self._scales(name, ())).shape[1] > 1:
            return None
        return scales[:, 0].expand(self.shapes[name][0])

    def input_scale(self, name: str) -> float | None:
        scale_name = f"{name.removesuffix('weight')}input_scale"
        if not self.is_fp8(name) or scale_name not in self.shapes:
            return None
        return float(self._scale_tensor(scale_name).max())

    def differs(self, name: str, other: str) -> bool:
        if name not in self.shapes or self.shapes[name] != self.shapes.get(other):
            return name in self.shapes
        with _open(self._paths[name]) as first, _open(self._paths[other]) as second:
            rows = (
                slice(start, start + _COMPARED_ROWS)
                for start in range(0, self.shapes[name][0], _COMPARED_ROWS)
            )
            same = all(first.get_slice(name)[part].equal(second.get_slice(other)[part]) for part in rows)
        if same:
            self._accounted.add(name)
        return not same

    def require_all_read(self, idle: str) -> None:
        """A tensor that the config leaves out would change the answers. `idle` matches those that cannot."""
        unread = sorted(self.shapes.keys() - self.elements_read.keys())
        unread = [name for name in unread if not (self.is_bookkeeping(name) or re.search(idle, name))]
        roots = {name.partition(".")[0] for name in self.elements_read} | {"lm_head"}
        if ours := [name for name in unread if name.partition(".")[0] in roots]:
            raise ModelError(
                f"config.json leaves {len(ours)} tensors of the checkpoint unread, such as {ours[0]}; "
                "check that the two belong together"
            )
        if unread:
            logger.warning("%d tensors beside the model are not used, such as %s", len(unread), unread[0])

    def _check_format(self, name: str) -> None:
        module, _, kind = name.rpartition(".")
        if kind.startswith("weight_scale") or kind == "input_scale":
            if not self.is_fp8(f"{module}.weight"):
                raise unsupported_format(f"it has {name}, beside a weight that is not float8_e4m3fn")
            self._accounted.add(name)
        elif any(
            self.is_fp8(name.removesuffix(ending)) for ending in _WEIGHT_SCALES if name.endswith(ending)
        ):
            self._accounted.add(name)  # of stacked experts
        elif kind.endswith("_zero_point"):  # older writers saved zeros
            if self._stored(name).float().any():
                raise unsupported_format(f"it has the zero point {name}")
            self._accounted.add(name)
        if _OTHER_FORMATS.search(name):
            raise unsupported_format(f"it has the tensor {name}")

    def _stored(self, name: str, part: tuple[slice, ...] = ()) -> Tensor:
        with _open(self._paths[name]) as file:  # an open file would keep all that was read resident
            return file.get_slice(name)[part] if part else file.get_tensor(name)

    def _scale_tensor(self, name: str) -> Tensor:
        if self._dtypes[name] not in _FLOATS:
            raise unsupported_format(f"the scale {name} is {self._dtypes[name]}")
        scales = self._stored(name).float()
        if not (scales.isfinite() & (scales >= 0)).all():
            raise ModelError(f"the scale {name} is negative or not finite; quantize the model again")
        return scales

    def _scales(self, name: str, part: tuple[slice, ...]) -> Tensor:
        """They broadcast over that part of an FP8 matrix."""
        scale_name = next((name + ending for ending in _WEIGHT_SCALES if name + ending in self.shapes), None)
        if scale_name is None or len(self.shapes[name]) < 2:
            raise unsupported_format(f"tensor {name} is float8, but is no matrix with a weight_scale")
        scales = self._scale_tensor(scale_name)
        *stack, rows, columns = self.shapes[name]
        *stack_part, row_part, column_part = (*part, *[slice(None)] * (2 + len(stack) - len(part)))
        if scales.numel() == 1:
            return scales.view(1, 1)
        if scales.shape in ((*stack, rows), (*stack, rows, 1)):
            return scales.view(*stack, rows, 1)[(*stack_part, row_part)]
        height, width = self._scale_block
        if scales.shape != (*stack, cdiv(rows, height), cdiv(columns, width)):  # the last blocks are ragged
            raise ModelError(
                f"the scale {scale_name} is {list(scales.shape)}, which is not one for each "
                f"{height} x {width} block of {[rows, columns]}; check the quantization_config in config.json"
            )
        by_row = scales[tuple(stack_part)][..., torch.arange(rows)[row_part] // height, :]
        return by_row if scales.shape[-1] == 1 else by_row[..., torch.arange(columns)[column_part] // width]


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is not a whole safetensors file ({error}); download it again") from error
