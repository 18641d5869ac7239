"""This module caches per-request LoRA adapters on the host.

Each adapter is read once, and checked against the model.
"""

import hashlib
import re
import threading
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError, ModelError, RequestError
from hpu_mm.layers.lora import Factors
from hpu_mm.loading.checkpoint import Repository
from hpu_mm.lora.peft_files import PeftAdapter, Update, file_versions
from hpu_mm.lora.request import LoRARequest
from hpu_mm.request import Adapter, Conventions
from hpu_mm.utils.validation import brief

_KEPT_UNUSED = 8  # this many recently used adapters stay cached even if no request or server refers to them
_MERGE = "give the adapter as merge_lora instead"


class AdaptableModel(NamedTuple):
    """An `AdaptableModel` holds the facts about the base model that an adapter is checked against.

    All module and tensor names are in the form that `current_name` returns.
    """

    shapes: Mapping[str, tuple[int, ...]]  # This maps each linear module's name to its [outputs, inputs].
    idle: str  # This regex matches the tensors that no answer depends on.
    current_name: Callable[[str], str]  # This translates a name from an older release of transformers.
    # This tells whether a tensor equals the checkpoint's tensor of that name.
    equals_base: Callable[[str, Tensor], bool]


class AdapterLibrary:
    """The adapter library is a thread-safe cache that turns a `LoRARequest` into a checked adapter."""

    def __init__(
        self,
        config: EngineConfig,
        targets: AdaptableModel | None,
        conventions_of: Callable[[Repository], Conventions],
    ) -> None:
        """Creates an empty cache. `targets` is None if LoRA is off, and then every adapter is refused."""
        self._targets = targets
        self._conventions_of = conventions_of
        self._download_dir = config.download_dir
        self._max_rank = config.max_lora_rank
        self._dtype = getattr(torch, config.card_dtype)
        self._alive: WeakValueDictionary[Any, Adapter] = WeakValueDictionary()
        self._recent: deque[Adapter] = deque(maxlen=max(_KEPT_UNUSED, config.max_loras))
        self._lock = threading.Lock()

    def get(self, request: Any) -> Adapter | None:
        """Returns the adapter that a `LoRARequest` names, or None if `request` is None.

        An adapter is read on first use, and again if the files in its folder have changed. Raises
        `RequestError` if LoRA is off, or if the adapter cannot be read or does not fit a LoRA slot.
        """
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise RequestError(f"lora_request must be a LoRARequest or None, not {brief(request)}")
        if self._targets is None:
            raise RequestError("an adapter needs an engine that has LoRA slots; set enable_lora")
        try:
            with self._lock:
                version = (request.lora_path, *file_versions(Path(request.lora_path).expanduser()))
                if (adapter := self._alive.get(version)) is None:
                    adapter = self._alive[version] = self._read(request.lora_path, self._targets)
                if adapter in self._recent:
                    self._recent.remove(adapter)
                self._recent.append(adapter)
        except (ModelError, ConfigError) as error:
            raise RequestError(str(error)) from error.__cause__
        except (OSError, RuntimeError) as error:  # the path may be too long, or name an unknown ~user
            raise RequestError(
                f"the adapter {brief(request.lora_path)} cannot be read; check the path"
            ) from error
        return adapter

    def _read(self, path: str, targets: AdaptableModel) -> Adapter:
        """Reads the adapter at `path`, and raises if a LoRA slot cannot hold it.

        The result is identified by a hash of its matrices.
        """
        saved = PeftAdapter(Repository(path, download_dir=self._download_dir), targets.current_name)
        for module in saved.token_rows:
            raise saved.error(f"has trainable_token_indices for {module}, which no slot holds; {_MERGE}")
        for name, tensor in (saved.saved_modules | saved.base_tensors).items():
            if not (re.search(targets.idle, name) or targets.equals_base(name, tensor)):
                raise saved.error(
                    f"has a whole {name} (by modules_to_save or bias), which no slot holds; "
                    f"if that tensor is for this model, {_MERGE}"
                )
        factors = {
            module: self._factors(saved, module, update, targets.shapes.get(module))
            for module, update in sorted(saved.updates.items())
            if not re.search(targets.idle, f"{module}.weight")
        }
        digest = hashlib.sha256()
        for module, pair in factors.items():
            digest.update(f"{module} {len(pair[0])}".encode())
            for tensor in pair:
                digest.update(tensor.view(torch.uint8).numpy().data)
        return Adapter(digest.digest(), factors, self._conventions_of(saved.repository))

    def _factors(
        self, saved: PeftAdapter, module: str, update: Update, shape: tuple[int, ...] | None
    ) -> Factors:
        """Returns one module's A and scaled B matrices in the card's dtype, or raises if no slot fits."""
        features = {
            "use_dora": update.magnitude is not None,
            f"matrices for experts ({module})": ".experts." in f"{module}.",
            "lora_bias": update.bias is not None,
            f"an embedding ({module})": update.is_embedding,
        }
        for feature in filter(features.get, features):
            raise saved.error(f"has {feature}, which no slot holds; {_MERGE}")
        if update.shape != shape:
            raise saved.misfit(module, update.shape, shape)
        if (rank := len(update.a)) > self._max_rank:
            largest = max(len(other.a) for other in saved.updates.values())
            raise saved.error(
                f"has rank {rank}, and max_lora_rank is {self._max_rank}; raise max_lora_rank to {largest}"
            )
        # Without a copy, the tensor would change along with the memory-mapped file.
        a = update.a.to(self._dtype, copy=True)
        b = (update.scaling * update.b.float()).to(self._dtype)
        # A NaN or an infinity in a slot would reach every row of a batch.
        if not (a.isfinite().all() and b.isfinite().all()):
            raise saved.error(f"overflows in {module}; check lora_alpha in the adapter's config")
        return a, b
