"""This module defines `LoRARequest`, with which a request names its adapter, and parses --lora-modules."""

import json
import os
from dataclasses import dataclass
from typing import Any

from hpu_mm.errors import ConfigError, RequestError
from hpu_mm.utils.validation import brief


@dataclass(frozen=True)
class LoRARequest:
    """A `LoRARequest` names the LoRA adapter for a request, as in vLLM. `lora_path` is a folder or a hub id.

    The engine identifies an adapter by its content, and not by `lora_int_id`.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str
    base_model_name: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.lora_path, str | os.PathLike) or not self.lora_path:
            raise RequestError(f"lora_path must be a folder or a hub id, not {brief(self.lora_path)}")
        object.__setattr__(self, "lora_path", os.fspath(self.lora_path))


def lora_module(given: Any) -> LoRARequest:
    """Parses one value of --lora-modules, which is NAME=PATH or vLLM's JSON object."""
    try:
        if isinstance(given, str) and given.lstrip().startswith("{"):
            given = json.loads(given)
        name, path = given.split("=", 1) if isinstance(given, str) else (given["name"], given["path"])
    except (ValueError, KeyError, TypeError):
        name = path = None
    if not (name and isinstance(name, str) and path):
        raise ConfigError(f"each of --lora-modules must be NAME=PATH, not {brief(given)}")
    return LoRARequest(name, 0, path)
