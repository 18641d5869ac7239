"""What every request passes first: the API key and the upload's limits. It ends when its client leaves."""

import asyncio
import hmac
import time
from collections.abc import Sequence
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hpu_mm.server.admission import CUT_OFF, Admission, Ticket
from hpu_mm.server.errors import ApiError
from hpu_mm.server.exchange import NO_REPLY, current_exchange
from hpu_mm.server.observer import PROBES
from hpu_mm.server.replies import error_response
from hpu_mm.utils.numbers import format_bytes

STALL_SECONDS = 30
_LAST_WORD_SECONDS = 1
_MIN_PROGRESS_BYTES = 2**18  # in that time, or else a byte now and then would do
_SMALL_BODY_BYTES = 2**16  # a socket buffers as much, so large uploads never keep it out


class Guard:
    """Routes find the request's `Ticket` in `scope["ticket"]`. No body is read unless a route asks for it."""

    def __init__(
        self, app: ASGIApp, api_keys: Sequence[str], max_body_bytes: int, admission: Admission
    ) -> None:
        self._app = app
        self._api_keys = [key.encode() for key in api_keys]
        self._max_body_bytes = max_body_bytes
        self._admission = admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or current_exchange().path in PROBES:
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        with Ticket(self._admission) as scope["ticket"]:
            upload = _Upload(receive, self._max_body_bytes, scope["ticket"])
            try:
                self._check_key(headers)
                upload.check_size(int(headers.get("content-length", 0)))
            except ApiError as error:
                await error_response(error)(scope, receive, send)
                return
            work = asyncio.ensure_future(self._app(scope, upload.receive, send))
            leaving = asyncio.ensure_future(upload.client_left())
            cut_off = asyncio.ensure_future(self._admission.is_cut_off.wait())
            try:
                await asyncio.wait((work, leaving, cut_off), return_when=asyncio.FIRST_COMPLETED)
                if cut_off.done():  # a request that the engine has gets its error from there
                    await asyncio.wait(
                        (work, leaving), timeout=_LAST_WORD_SECONDS, return_when=asyncio.FIRST_COMPLETED
                    )
                is_unanswered = cut_off.done() and not (work.done() or leaving.done())
            finally:
                for task in (leaving, cut_off, work):
                    task.cancel()
            with suppress(asyncio.CancelledError):
                await work
            if is_unanswered and current_exchange().status == NO_REPLY:
                await error_response(ApiError(503, CUT_OFF))(scope, receive, send)

    def _check_key(self, headers: Headers) -> None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]  # Anthropic's
        if self._api_keys and not any(
            hmac.compare_digest(key.encode("latin-1"), ours) for key in offered for ours in self._api_keys
        ):
            raise ApiError(401, "the API key is missing or wrong; send it as Authorization: Bearer KEY")


class _Upload:
    def __init__(self, receive: Receive, max_bytes: int, ticket: Ticket) -> None:
        self._receive = receive
        self._max_bytes = max_bytes
        self._ticket = ticket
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
        """The body alone. Once that has ended, `client_left` is the one that listens."""
        if not self._ended.is_set():
            message = await self._next_in_time()
            if message["type"] == "http.request":
                self._count(len(message.get("body", b"")))
                if not message.get("more_body"):
                    self._is_complete = True
                    self._ticket.finish_upload()
                    self._ended.set()
                return message
            self._ended.set()
        return await asyncio.Future()

    async def client_left(self) -> None:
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
        self._ticket.charge(size)
        if self._size > _SMALL_BODY_BYTES:
            self._ticket.charge_upload(size)
        if self._size >= self._size_due:
            self._deadline = time.monotonic() + STALL_SECONDS
            self._size_due = self._size + _MIN_PROGRESS_BYTES
