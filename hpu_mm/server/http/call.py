"""A `Call` collects what the server knows about one HTTP request, or one line of a batch file."""

import uuid
from dataclasses import dataclass, field, replace

from hpu_mm.engine.streams import Stream
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.server.http.budget import Reservation

NO_REPLY = 499  # nginx's status for a client that left before its reply
PROBES = ("/health", "/ready", "/ping", "/live", "/metrics", "/load")  # These need no key and are not logged.


@dataclass
class Call:
    """A call accompanies a request from the middleware to its handler, as `scope["call"]`."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    method: str = ""
    path: str = ""  # without the root path
    client: str = ""  # the User-Agent header
    speaks_anthropic: bool = False  # True if the call's errors take the form of Anthropic's API
    # The `Guard` middleware sets the call's share of the host budget, except on the routes in `PROBES`.
    reservation: Reservation = field(init=False)
    body_bytes: int = 0
    status: int = NO_REPLY
    refusal: str | None = None  # the error's message, which a stream may get after its status of 200
    # The trace span reads token counts and timings from these streams.
    streams: list[Stream] = field(default_factory=list)
    is_shrunk_to_fit: bool = False  # True if media was scaled down, or an input was cut, to fit the context
    seed: int | None = None  # A batch line has one. Without it, draws depend on the order of arrival.

    def seeded(self, params: SamplingParams, prompt: int = 0) -> SamplingParams:
        """Returns `params` with the call's seed for that prompt, if they sample and have no seed."""
        if self.seed is None or params.seed is not None or params.temperature == 0:
            return params
        return replace(params, seed=self.seed + prompt)
