"""Adds the deadlines that uvicorn lacks, for a client that does not read or never completes its request."""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from hpu_mm.server.http.guard import STALL_SECONDS

_Protocol: Any = AutoHTTPProtocol


class DeadlineProtocol(_Protocol):  # type: ignore[misc]
    """This HTTP protocol drops a connection that stalls, which ends its request as any disconnect does."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._timers: dict[str, asyncio.TimerHandle] = {}
        super().connection_made(transport)
        self._start_timer("read")

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._stop_timer("read")
        self._stop_timer("write")

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # The data belongs to a request's headers, or to a body that has already been refused.
        if self.cycle is None or self.cycle.response_complete:
            self._start_timer("read")
        else:
            self._stop_timer("read")

    def on_response_complete(self) -> None:
        if self.cycle.more_body and self.cycle.response_complete:
            # A client whose body was refused gets time to finish sending it, and then to read the error.
            self._start_timer("read", STALL_SECONDS / 2)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer("write")

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer("write")

    def _start_timer(self, name: str, seconds: float = STALL_SECONDS) -> None:
        if name not in self._timers:
            self._timers[name] = self.loop.call_later(seconds, self.transport.abort)

    def _stop_timer(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
