"""The guard checks each request's API key and upload, and cancels its work when its client leaves."""

import asyncio
import hmac
import time
from collections.abc import Sequence
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hpu_mm.server.http.budget import HostBudget, Reservation
from hpu_mm.server.http.call import NO_REPLY, PROBES
from hpu_mm.server.http.errors import ApiError
from hpu_mm.server.http.replies import error_response
from hpu_mm.utils.gc_control import return_free_memory
from hpu_mm.utils.numbers import format_bytes

STALL_SECONDS = 30
CUT_OFF = "the server shut down before this request ended; send it again"
# An upload counts as stalled unless it brings this many bytes every `STALL_SECONDS`.
_MIN_PROGRESS_BYTES = 2**18
# A body up to this size is exempt from the upload quota, because a socket buffers that much anyway.
_SMALL_BODY_BYTES = 2**16
# The memory of a body over this size, such as a long chat's, goes back to the system after its reply.
_LARGE_BODY_BYTES = 2**23
# After shutdown cuts requests off, each has this long to send the engine's error to its client.
_LAST_WORD_SECONDS = 1


class Guard:
    """This middleware checks a call's key and upload, gives it a reservation, and ends it on disconnect."""

    def __init__(
        self,
        app: ASGIApp,
        api_keys: Sequence[str],
        max_body_bytes: int,
        budget: HostBudget,
        cut_off: asyncio.Event,
    ) -> None:
        """Takes the server's limits. Setting `cut_off` ends the requests that are still open with a 503."""
        self._app = app
        self._api_keys = [key.encode() for key in api_keys]
        self._max_body_bytes = max_body_bytes
        self._budget = budget
        self._cut_off = cut_off

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (call := scope["call"]).path in PROBES:
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        with Reservation(self._budget) as call.reservation:
            upload = _Upload(receive, self._max_body_bytes, call.reservation)
            try:
                self._check_key(headers)
                upload.check_size(int(headers.get("content-length", 0)))
            except ApiError as error:
                await error_response(error, call)(scope, receive, send)
                return
            work = asyncio.ensure_future(self._app(scope, upload.receive, send))
            leaving = asyncio.ensure_future(upload.client_left())
            cut_off = asyncio.ensure_future(self._cut_off.wait())
            try:
                await asyncio.wait((work, leaving, cut_off), return_when=asyncio.FIRST_COMPLETED)
                if cut_off.done():
                    await asyncio.wait(
                        (work, leaving), timeout=_LAST_WORD_SECONDS, return_when=asyncio.FIRST_COMPLETED
                    )
                is_unanswered = cut_off.done() and not (work.done() or leaving.done())
            finally:
                for task in (leaving, cut_off, work):
                    task.cancel()
            with suppress(asyncio.CancelledError):
                await work
            if is_unanswered and call.status == NO_REPLY:
                await error_response(ApiError(503, CUT_OFF), call)(scope, receive, send)
        if call.body_bytes > _LARGE_BODY_BYTES:
            await asyncio.to_thread(return_free_memory)

    def _check_key(self, headers: Headers) -> None:
        """Raises a 401 unless a valid key comes as OpenAI's bearer token or as Anthropic's `x-api-key`."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if self._api_keys and not any(
            hmac.compare_digest(key.encode("latin-1"), valid) for key in offered for valid in self._api_keys
        ):
            raise ApiError(401, "the API key is missing or wrong; send it as Authorization: Bearer KEY")


class _Upload:
    """An upload passes a request's body to its route, within the limits on size, memory and time."""

    def __init__(self, receive: Receive, max_bytes: int, reservation: Reservation) -> None:
        self._receive = receive
        self._max_bytes = max_bytes
        self._reservation = reservation
        self._size = 0
        self._deadline = time.monotonic() + STALL_SECONDS
        self._size_due = _MIN_PROGRESS_BYTES
        self._ended = asyncio.Event()
        self._is_complete = False

    def check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise ApiError(
                413, f"the body is over {format_bytes(self._max_bytes)}; send less, or raise --max-body-bytes"
            )

    async def receive(self) -> Message:
        """Returns the next part of the request's body.

        After the last part, a call never returns, because `client_left` then waits for the disconnect.
        """
        if not self._ended.is_set():
            message = await self._next_in_time()
            if message["type"] == "http.request":
                self._count(len(message.get("body", b"")))
                if not message.get("more_body"):
                    self._is_complete = True
                    self._reservation.finish_upload()
                    self._ended.set()
                return message
            self._ended.set()
        return await asyncio.Future()

    async def client_left(self) -> None:
        """Returns when the client has disconnected."""
        await self._ended.wait()
        if self._is_complete:
            await self._receive()

    async def _next_in_time(self) -> Message:
        try:
            return await asyncio.wait_for(self._receive(), self._deadline - time.monotonic())
        except asyncio.TimeoutError:
            raise ApiError(408, f"the upload stalled for {STALL_SECONDS} s; send it again") from None

    def _count(self, size: int) -> None:
        self._size += size
        self.check_size(self._size)
        self._reservation.reserve_bytes(size)
        if self._size > _SMALL_BODY_BYTES:
            self._reservation.reserve_upload(size)
        if self._size >= self._size_due:
            self._deadline = time.monotonic() + STALL_SECONDS
            self._size_due = self._size + _MIN_PROGRESS_BYTES
