"""This module describes the requests of one call of the Python API, before they are drafted."""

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
