"""Keeps the names that a request may give as its `model`: the base model's, and its LoRA adapters'."""

import asyncio
import os
import time
from collections.abc import Sequence, Set
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from hpu_mm.errors import RequestError
from hpu_mm.inputs.processor import Processor
from hpu_mm.loading.checkpoint import ADAPTER_CONFIG
from hpu_mm.lora.request import LoRARequest, lora_module
from hpu_mm.request import Adapter
from hpu_mm.server.api.bodies import ANY_VALUE, Body
from hpu_mm.server.http.errors import ApiError
from hpu_mm.server.http.replies import Json
from hpu_mm.utils.validation import brief

_MAX_ADAPTERS = 256  # Clients may load this many, each of which stays in host memory.


class UnloadLoraBody(Body):
    NOOP_FIELDS = {"lora_int_id": ANY_VALUE}  # noqa: RUF012 - a class variable of `Body`

    lora_name: Annotated[str, Field(min_length=1, max_length=256)]


class LoadLoraBody(UnloadLoraBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False


class _Entry(NamedTuple):
    path: str
    adapter: Adapter
    created: int


class ServedModels:
    """This table maps model names to LoRA adapters, and lets clients list, load and unload them."""

    def __init__(self, processor: Processor, names: Sequence[str], lora_modules: Any = ()) -> None:
        """Registers the base model under `names`, and reads the LoRA adapters in `lora_modules`.

        A batch job gives no `names`. Its requests may then name any model, unless LoRA is enabled.
        """
        self._names = list(dict.fromkeys(names)) or [processor.config.model]
        self.name = self._names[0]  # Replies and metrics use the first name.
        self._takes_any_name = not (names or processor.config.enable_lora)
        self._is_batch = not names
        self._processor = processor
        self._created = int(time.time())
        self._entries: dict[str, _Entry] = {}
        self._loading = asyncio.Lock()
        for module in map(lora_module, lora_modules):
            self._require_unused(module.lora_name)
            self._entries[module.lora_name] = self._read(module)

    def adapter(self, model: str | None) -> Adapter | None:
        """Returns the adapter that `model` names, or None for the base model. An unknown name gets a 404.

        A request keeps its adapter to the end, even if the name is unloaded meanwhile.
        """
        if entry := self._entries.get(model or ""):
            return entry.adapter
        if model and model not in self._names and not (self._takes_any_name and not _is_adapter(model)):
            served = ", ".join(self._names) + " and the adapters in /v1/models" * bool(self._entries)
            served += "; an adapter needs --enable-lora and --lora-modules" * self._is_batch
            raise ApiError(404, f"the model {brief(model)} does not exist; this server has {served}", "model")
        return None

    def name_of(self, model: str | None) -> str:
        return model if model is not None and model in self._entries else self.name

    def names_of(self, adapter_keys: Set[bytes]) -> list[str]:
        """Returns every name under which one of these adapters is loaded."""
        return [name for name, entry in list(self._entries.items()) if entry.adapter.key in adapter_keys]

    def card(self, model: str) -> Json:
        self.adapter(model)
        return next(card for card in self.cards() if card["id"] == (model or self.name))

    def cards(self) -> list[Json]:
        """Returns the entries of `/v1/models`: each name of the base model, and then each adapter."""

        def card(name: str, created: int, **more: str | None) -> Json:
            facts = {"owned_by": "hpu-mm", "max_model_len": self._processor.limits.max_model_len}
            if pooling := self._processor.resolved.pooling:
                facts["task"] = pooling.task
                facts |= {"dimensions": self._processor.pooling.dimensions} if pooling.task == "embed" else {}
            return {"id": name, "object": "model", "created": created, **facts, **more}

        adapters = (card(name, x.created, root=x.path, parent=self.name) for name, x in self._entries.items())
        root = self._processor.config.model
        return [*(card(name, self._created, root=root, parent=None) for name in self._names), *adapters]

    async def load(self, body: LoadLoraBody) -> str:
        name = body.lora_name
        async with self._loading:
            if not (body.load_inplace and name in self._entries):
                self._require_unused(name)
                if len(self._entries) >= _MAX_ADAPTERS:
                    raise RequestError(f"{_MAX_ADAPTERS} adapters are loaded, which is the limit; unload one")
            self._entries[name] = await asyncio.to_thread(self._read, LoRARequest(name, 0, body.lora_path))
        return f"Success: LoRA adapter {name!r} added successfully."

    async def unload(self, body: UnloadLoraBody) -> str:
        if self._entries.pop(body.lora_name, None) is None:
            raise ApiError(404, f"no adapter is named {brief(body.lora_name)}; see /v1/models", "lora_name")
        return f"Success: LoRA adapter {body.lora_name!r} removed successfully."

    def _require_unused(self, name: str) -> None:
        if name in self._names or name in self._entries:
            fix = "choose another" + ", or replace it with load_inplace" * (name not in self._names)
            raise RequestError(f"the name {brief(name)} is already in use; {fix}")

    def _read(self, request: LoRARequest) -> _Entry:
        adapter = self._processor.adapters.get(request)
        assert adapter is not None
        return _Entry(request.lora_path, adapter, int(time.time()))


def _is_adapter(model: str) -> bool:
    return os.path.isfile(f"{model}/{ADAPTER_CONFIG}")  # noqa: PTH113 - Unlike Path's, it never raises.
