"""This module merges one LoRA adapter into the weights while they load, so a step does no extra work."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from hpu_mm.loading.tensor_sources import Shape, TensorSource
from hpu_mm.lora.peft_files import PeftAdapter, Update


class MergedTensors(TensorSource):
    """This tensor source applies an adapter to each of the base model's tensors as the tensor is read.

    The merge runs in float32, because an update is often smaller than bfloat16's precision at the weight's
    size.
    """

    def __init__(self, base: TensorSource, adapter: PeftAdapter, current_name: Callable[[str], str]) -> None:
        self.is_checkpoint = base.is_checkpoint
        self.elements_read = base.elements_read
        self._base = base
        self._adapter = adapter
        self._current_name = current_name
        self._changed = {
            *adapter.saved_modules,
            *adapter.base_tensors,
            *(f"{module}.weight" for module in (*adapter.updates, *adapter.token_rows)),
            *(f"{module}.bias" for module, update in adapter.updates.items() if update.bias is not None),
        }
        # This maps each tied LM head that the adapter unties to the name of its embedding.
        self._untied: dict[str, str] = {}

    def has_prefix(self, prefix: str) -> bool:
        return self._base.has_prefix(prefix)

    def shape_of(self, name: str) -> Shape | None:
        return self._base.shape_of(name)

    def is_fp8(self, name: str) -> bool:
        return self._base.is_fp8(name)

    def row_scales(self, name: str) -> Tensor | None:
        return None if self._current_name(name) in self._changed else self._base.row_scales(name)

    def column_scales(self, name: str) -> Tensor | None:
        return None if self._current_name(name) in self._changed else self._base.column_scales(name)

    # This class reports no `input_scale`, because a scale that was calibrated without the adapter could
    # saturate the activations.

    def differs(self, name: str, other: str) -> bool:
        """Tells whether the head `name` differs from the embedding `other`, in the base or after merging.

        If only the adapter unties them, this is recorded, so that `read` builds the head from the embedding.
        """
        if self._base.differs(name, other):
            return True
        adapter = self._adapter
        for current in map(self._current_name, (name, other)):
            if current in adapter.saved_modules or current.removesuffix(".weight") in adapter.updates:
                self._untied[name] = other
        return name in self._untied

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> Tensor:
        current = self._current_name(name)
        if current not in self._changed and name not in self._untied:
            return self._base.read(name, shape, part)
        tensor = self._as_in_training(self._untied.get(name, name), shape)
        tensor = self._replaced(tensor, current, self._adapter.saved_modules.get(current))
        module, _, kind = current.rpartition(".")
        update = self._adapter.updates.get(module)
        if update and kind == "weight":
            tensor = self._merged(tensor, module, update)
        elif update and update.bias is not None:
            tensor = tensor + update.scaling * update.bias.float().to(tensor.device)
        return tensor[part]

    def require_all_read(self, idle: str) -> None:
        self._base.require_all_read(idle)
        for name in sorted(self._changed - set(map(self._current_name, self.elements_read))):
            if not re.search(idle, name):
                raise self._adapter.misfit(name)

    def _as_in_training(self, name: str, shape: Shape) -> Tensor:
        """Returns a base tensor in float32 as the trainer saw it, before the LoRA update.

        That includes the adapter's saved base tensors and trained token rows, which a tied head shares with
        its embedding.
        """
        current = self._current_name(name)
        tensor = self._base.read(name, shape, ()).float()
        tensor = self._replaced(tensor, current, self._adapter.base_tensors.get(current))
        if tokens := self._adapter.token_rows.get(current.removesuffix(".weight")):
            ids, rows = tokens
            if rows.shape[1:] != shape[1:] or not all(0 <= token < shape[0] for token in ids):
                raise self._adapter.misfit(current, (max(ids) + 1, *rows.shape[1:]), shape)
            tensor = tensor.index_put((torch.tensor(ids),), rows.to(tensor))
        return tensor

    def _replaced(self, tensor: Tensor, name: str, saved: Tensor | None) -> Tensor:
        """Returns the adapter's `saved` tensor, or `tensor` without one. Raises if their shapes differ."""
        if saved is not None and saved.shape != tensor.shape:
            raise self._adapter.misfit(name, saved.shape, tensor.shape)
        return tensor if saved is None else saved.to(tensor)

    def _merged(self, tensor: Tensor, module: str, update: Update) -> Tensor:
        """Returns the weight plus scaling x B A. With DoRA, each output is then rescaled to its magnitude."""
        matrix = tensor.T if update.is_embedding else tensor.reshape(len(tensor), -1)
        if update.shape != matrix.shape:
            raise self._adapter.misfit(module, update.shape, matrix.shape)
        matrix = torch.addmm(matrix, update.b.to(matrix), update.a.to(matrix), alpha=update.scaling)
        if update.magnitude is not None:
            norms = matrix.norm(dim=1, keepdim=True).clamp(min=1e-30)
            matrix *= update.magnitude.to(matrix).view(-1, 1) / norms
        return matrix.T if update.is_embedding else matrix.view(tensor.shape)
