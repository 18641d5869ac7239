"""This module describes the requests of one call or run before they are drafted, and paces their start."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hpu_mm.errors import RequestError

if TYPE_CHECKING:
    from hpu_mm.inputs.draft import Draft


class Job(NamedTuple):
    """A job is one request of a call. A result has one job, except that an embedder's score has two."""

    draft: Callable[..., "Draft"]  # This function takes the keyword `options`.
    owner: int  # The request takes the adapter and the priority of the result with this index.
    inputs: Sequence[Any] = ()  # A pooling job lists its messages or sides here, which may hold documents.


def one_each(name: str, given: Any, count: int) -> Sequence[Any]:
    """Returns a list with one value for each request, from such a list or from a single value for all."""
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"there are {len(given)} {name} for {count} requests; give one for each")
    return given


def slow_start(device: str, has_pictures: bool, num_answered: int, num_engines: int = 1) -> int | None:
    """Returns how many of a run's requests may be under way, or None if the run needs no slow start.

    A CPU takes seconds to encode a picture, and each such step delays every running answer by a token. So
    each engine starts with one request there, and every answer lets one more run. The first answers, and so
    the estimate of the time left, then come early.
    """
    return num_engines + num_answered if device == "CPU" and has_pictures else None
