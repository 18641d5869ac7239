"""The names that a request may give as its `model`: the base model's, and those of its LoRA adapters."""

import asyncio
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pydantic import Field

from hpu_mm.errors import RequestError
from hpu_mm.loading.checkpoint import ADAPTER_CONFIG
from hpu_mm.lora.request import LoRARequest, lora_module
from hpu_mm.request import Adapter
from hpu_mm.server.bodies import ANY_VALUE, Body, Json
from hpu_mm.server.errors import ApiError
from hpu_mm.utils.validation import brief

if TYPE_CHECKING:
    from hpu_mm.engine.frontend import Frontend

_MAX_ADAPTERS = 256  # that clients may load; each stays in the host's memory


class UnloadLoraBody(Body):
    INERT = {"lora_int_id": ANY_VALUE}  # noqa: RUF012 - a class variable of `Body`

    lora_name: Annotated[str, Field(min_length=1, max_length=256)]


class LoadLoraBody(UnloadLoraBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False


class _Entry(NamedTuple):
    path: str
    adapter: Adapter
    created: int


class ServedModels:
    def __init__(self, frontend: "Frontend", names: Sequence[str], lora_modules: Any = ()) -> None:
        """Replies and metrics have the first of `names`. Without names or LoRA, any name will do."""
        self._names = list(dict.fromkeys(names)) or [frontend.config.model]
        self.name = self._names[0]
        self._takes_any_name = not (names or frontend.config.enable_lora)
        self._is_batch = not names
        self._frontend = frontend
        self._created = int(time.time())
        self._entries: dict[str, _Entry] = {}
        self._loading = asyncio.Lock()
        for module in map(lora_module, lora_modules):
            self._require_unused(module.lora_name)
            self._entries[module.lora_name] = self._read(module)

    def adapter(self, model: str | None) -> Adapter | None:
        """A request keeps it, even if it is unloaded meanwhile."""
        if entry := self._entries.get(model or ""):
            return entry.adapter
        if model and model not in self._names and not (self._takes_any_name and not _is_adapter(model)):
            served = ", ".join(self._names) + " and the adapters in /v1/models" * bool(self._entries)
            served += "; an adapter needs --enable-lora and --lora-modules" * self._is_batch
            raise ApiError(404, f"the model {brief(model)} does not exist; this server has {served}", "model")
        return None

    def name_of(self, model: str | None) -> str:
        return model if model is not None and model in self._entries else self.name

    def card(self, model: str) -> Json:
        self.adapter(model)
        return next(card for card in self.cards() if card["id"] == (model or self.name))

    def cards(self) -> list[Json]:
        def card(name: str, created: int, **more: str | None) -> Json:
            facts = {"owned_by": "hpu-mm", "max_model_len": self._frontend.limits.max_model_len}
            return {"id": name, "object": "model", "created": created, **facts, **more}

        adapters = (card(name, x.created, root=x.path, parent=self.name) for name, x in self._entries.items())
        root = self._frontend.config.model
        return [*(card(name, self._created, root=root, parent=None) for name in self._names), *adapters]

    async def load(self, body: LoadLoraBody, call: object) -> str:
        name = body.lora_name
        async with self._loading:
            if not (body.load_inplace and name in self._entries):
                self._require_unused(name)
                if len(self._entries) >= _MAX_ADAPTERS:
                    raise RequestError(f"{_MAX_ADAPTERS} adapters are loaded, which is the limit; unload one")
            self._entries[name] = await asyncio.to_thread(self._read, LoRARequest(name, 0, body.lora_path))
        return f"Success: LoRA adapter {name!r} added successfully."

    async def unload(self, body: UnloadLoraBody, call: object) -> str:
        if self._entries.pop(body.lora_name, None) is None:
            raise ApiError(404, f"no adapter is named {brief(body.lora_name)}; see /v1/models", "lora_name")
        return f"Success: LoRA adapter {body.lora_name!r} removed successfully."

    def _require_unused(self, name: str) -> None:
        if name in self._names or name in self._entries:
            fix = "choose another" + ", or replace it with load_inplace" * (name not in self._names)
            raise RequestError(f"the name {brief(name)} is already in use; {fix}")

    def _read(self, request: LoRARequest) -> _Entry:
        adapter = self._frontend.adapters.get(request)
        assert adapter is not None
        return _Entry(request.lora_path, adapter, int(time.time()))


def _is_adapter(model: str) -> bool:
    return os.path.isfile(f"{model}/{ADAPTER_CONFIG}")  # noqa: PTH113 - it never raises
