"""A recording that is longer than a speech model's window runs as one request for each window."""

from collections.abc import Sequence
from dataclasses import dataclass

from hpu_mm.request import Request


@dataclass(frozen=True, eq=False)
class WindowedRequest(Request):
    """This request for a long recording holds its windows, whose answers the output processor joins."""

    windows: tuple[Request, ...] = ()


def join_windows(windows: Sequence[Request]) -> Request:
    """Joins the requests for a recording's windows of audio into one, which has the first one's fields."""
    return windows[0] if len(windows) == 1 else WindowedRequest(**vars(windows[0]), windows=tuple(windows))


def windows_of(request: Request) -> Sequence[Request]:
    """Returns the requests that the core runs: the windows of a long recording, or the request itself."""
    return request.windows if isinstance(request, WindowedRequest) else (request,)
