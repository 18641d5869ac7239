"""The host's budget: what requests may hold from their first byte until their reply is written."""

import asyncio
import threading
from contextlib import ExitStack

from hpu_mm.errors import RequestError
from hpu_mm.server.errors import ApiError
from hpu_mm.server.settings import ServerSettings
from hpu_mm.utils.numbers import format_bytes

_LONE_REQUEST_BYTES = 2**31  # what one request may hold, however small the budget


CUT_OFF = "the server shut down before this request ended; send it again"


class _Pool:
    """The oldest holder may overdraw it, so that requests which grow cannot all refuse each other."""

    def __init__(self, limit: int, refusal: str) -> None:
        self.limit = limit
        self.used = 0
        self._refusal = refusal
        self._held: dict[Ticket, int] = {}  # oldest first

    def held_by(self, ticket: "Ticket") -> int:
        return self._held.get(ticket, 0)

    def draw(self, ticket: "Ticket", amount: int, times_the_limit: int) -> None:
        if self.used + amount > times_the_limit * self.limit and next(iter(self._held), ticket) is not ticket:
            raise ApiError(429, self._refusal)
        self._held[ticket] = self.held_by(ticket) + amount
        self.used += amount

    def give_back(self, ticket: "Ticket", amount: int | None = None) -> None:
        """By default, all that it holds."""
        held = self.held_by(ticket)
        amount = held if amount is None else min(amount, held)
        self.used -= amount
        if amount == held:
            self._held.pop(ticket, None)
        else:
            self._held[ticket] -= amount


class Admission:
    def __init__(self, settings: ServerSettings, max_num_seqs: int) -> None:
        retry = "try again shortly, or raise"
        self.answers = _Pool(max_num_seqs + settings.max_queue, f"the queue is full; {retry} --max-queue")
        self.memory = _Pool(
            settings.max_queue_bytes, f"the queue's memory is full; {retry} --max-queue-bytes"
        )
        # Never all of the memory, or stalled uploads would shut everyone out.
        self.uploads = _Pool(
            min(settings.max_upload_bytes, settings.max_queue_bytes // 2),
            f"too many uploads are under way; {retry} --max-upload-bytes and --max-queue-bytes",
        )
        self.is_cut_off = asyncio.Event()  # the time for draining has run out
        self.lock = threading.Lock()  # the threads that prepare media also draw


class Ticket(ExitStack):
    """One request's share. Closing it runs the request's clean-ups, and gives everything back."""

    def __init__(self, admission: Admission) -> None:
        super().__init__()
        self._admission = admission
        self._is_open = True
        self.callback(self._give_back_all)

    def admit(self, answers: int) -> None:
        pool = self._admission.answers
        if answers > pool.limit:
            raise RequestError(
                f"it asks for {answers} answers, and the queue holds {pool.limit}; ask for fewer"
            )
        self._draw(pool, answers)

    def finish_answer(self) -> None:
        self._give_back(self._admission.answers, 1)

    def charge_answers(self, size: int) -> None:
        """Answers are counted as they grow. They keep newcomers out long before they are cut off."""
        self._draw(self._admission.memory, size, times_the_limit=2)

    def charge(self, size: int) -> None:
        pool = self._admission.memory
        if pool.held_by(self) + size > (limit := max(pool.limit, _LONE_REQUEST_BYTES)):
            raise ApiError(
                413,
                f"it needs over {format_bytes(limit)} of memory; ask for less, or raise --max-queue-bytes",
            )
        self._draw(pool, size)

    def refund(self, size: int) -> None:
        self._give_back(self._admission.memory, size)

    def charge_upload(self, size: int) -> None:
        self._draw(self._admission.uploads, size)

    def finish_upload(self) -> None:
        self._give_back(self._admission.uploads)

    def _draw(self, pool: _Pool, amount: int, times_the_limit: int = 1) -> None:
        with self._admission.lock:
            if not self._is_open:  # which also ends a thread's work for a client that has left
                raise ApiError(408, "the request has ended")
            if amount:
                pool.draw(self, amount, times_the_limit)

    def _give_back(self, pool: _Pool, amount: int | None = None) -> None:
        with self._admission.lock:
            pool.give_back(self, amount)

    def _give_back_all(self) -> None:
        self._is_open = False
        for pool in (self._admission.answers, self._admission.memory, self._admission.uploads):
            self._give_back(pool)
