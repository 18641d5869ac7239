"""The adapters that requests ask for: read once, checked against the model, and kept on the host."""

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

_KEPT_UNUSED = 8  # beside those that requests or a server hold
_MERGE = "give it as merge_lora instead"


class AdaptableModel(NamedTuple):
    """What an adapter must fit. All names are those that `current_name` gives."""

    shapes: Mapping[str, tuple[int, ...]]  # of each linear module
    idle: str  # the pattern for the tensors that no answer depends on
    current_name: Callable[[str], str]
    equals_base: Callable[[str, Tensor], bool]


class AdapterLibrary:
    def __init__(
        self,
        config: EngineConfig,
        targets: AdaptableModel | None,
        conventions_of: Callable[[Repository], Conventions],
    ) -> None:
        """There are no targets if LoRA is off."""
        self._targets = targets
        self._conventions_of = conventions_of
        self._download_dir = config.download_dir
        self._max_rank = config.max_lora_rank
        self._dtype = getattr(torch, config.card_dtype)
        self._alive: WeakValueDictionary[Any, Adapter] = WeakValueDictionary()
        self._recent: deque[Adapter] = deque(maxlen=max(_KEPT_UNUSED, config.max_loras))
        self._lock = threading.Lock()

    def get(self, request: Any) -> Adapter | None:
        """For a `LoRARequest` or None. A folder that was saved again is read again."""
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise RequestError(f"lora_request must be a LoRARequest or None, not {brief(request)}")
        if self._targets is None:
            raise RequestError("an adapter needs an engine that has slots for it; set enable_lora")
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
        except (OSError, RuntimeError) as error:  # such as a path that is too long, or an unknown ~user
            raise RequestError(
                f"the adapter {brief(request.lora_path)} cannot be read; check its path"
            ) from error
        return adapter

    def _read(self, path: str, targets: AdaptableModel) -> Adapter:
        saved = PeftAdapter(Repository(path, download_dir=self._download_dir), targets.current_name)
        for module in saved.token_rows:
            raise saved.error(f"has trainable_token_indices for {module}, which no slot holds; {_MERGE}")
        for name, tensor in (saved.saved_modules | saved.base_tensors).items():
            if not (re.search(targets.idle, name) or targets.equals_base(name, tensor)):
                raise saved.error(
                    f"has a whole {name} (by modules_to_save or bias), which no slot holds; "
                    f"if it is for this model, {_MERGE}"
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
                f"has rank {rank}, and max_lora_rank is {self._max_rank}; raise it to {largest}"
            )
        a = update.a.to(self._dtype, copy=True)  # or else it would follow changes to the mapped file
        b = (update.scaling * update.b.float()).to(self._dtype)
        if not (a.isfinite().all() and b.isfinite().all()):  # one would reach every row of a batch
            raise saved.error(f"overflows in {module}; check its lora_alpha")
        return a, b
