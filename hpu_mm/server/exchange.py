"""What is known of the HTTP request under way, for its log line, its metrics and its span."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hpu_mm.server.choices import Choices

NO_REPLY = 499  # nginx's status for a client that left before its reply


@dataclass
class Exchange:
    id: str = ""
    method: str = ""
    path: str = ""  # without the root path
    status: int = NO_REPLY
    refusal: str | None = None  # also of a stream that began well
    generation: "Choices | None" = None
    is_shrunk_to_fit: bool = False  # see `Request`


EXCHANGE: ContextVar[Exchange] = ContextVar("exchange")


def current_exchange() -> Exchange:
    """Outside a request, it returns one that nobody reads."""
    return EXCHANGE.get(None) or Exchange()
