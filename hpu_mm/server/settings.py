"""The server's own settings, beside the engine's."""

from dataclasses import dataclass

from hpu_mm.checks import FieldChecks
from hpu_mm.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    served_model_name: str | None = None
    api_key: str | None = None
    max_body_bytes: int = 2**26
    max_queue: int = 1024

    def __post_init__(self) -> None:
        check = FieldChecks(self, ConfigError)
        check.integer("max_body_bytes", 1)
        check.integer("max_queue", 0)
        if self.api_key == "":  # an unset shell variable must not open the server
            raise ConfigError("the API key is empty; give one, or leave it out")
