"""The host's budget limits what requests may hold, from their first byte until their reply is written."""

import threading
from contextlib import ExitStack

from hpu_mm.errors import RequestError
from hpu_mm.server.http.errors import ApiError
from hpu_mm.server.settings import ServerSettings
from hpu_mm.utils.numbers import format_bytes

_LONE_REQUEST_BYTES = 2**31  # One request may hold this much, however small the budget is.


class _Quota:
    """A quota counts one resource. Its oldest holder may overdraw it, so growing requests cannot deadlock."""

    def __init__(self, limit: int, refusal: str) -> None:
        self.limit = limit
        self.used = 0
        self.held: dict[Reservation, int] = {}  # each holder's amount, with the oldest holder first
        self._refusal = refusal

    def take(self, holder: "Reservation", amount: int, times_the_limit: int) -> None:
        if self.used + amount > times_the_limit * self.limit and next(iter(self.held), holder) is not holder:
            raise ApiError(429, self._refusal)
        self.held[holder] = self.held.get(holder, 0) + amount
        self.used += amount

    def release(self, holder: "Reservation", amount: int | None) -> None:
        """Returns `amount` to the quota, or all that the holder has if `amount` is None."""
        held = self.held.get(holder, 0)
        amount = held if amount is None else min(amount, held)
        self.used -= amount
        if amount == held:
            self.held.pop(holder, None)
        else:
            self.held[holder] -= amount


class HostBudget:
    """The budget has three quotas: unfinished answers, bytes of host memory, and bytes being uploaded."""

    def __init__(self, settings: ServerSettings, max_num_seqs: int) -> None:
        retry = "try again shortly, or raise"
        self.answers = _Quota(max_num_seqs + settings.max_queue, f"the queue is full; {retry} --max-queue")
        self.memory = _Quota(
            settings.max_queue_bytes, f"the queue's memory is full; {retry} --max-queue-bytes"
        )
        # Uploads never get all of the memory, because stalled ones would then shut every other client out.
        self.uploads = _Quota(
            min(settings.max_upload_bytes, settings.max_queue_bytes // 2),
            f"too many uploads are under way; {retry} --max-upload-bytes and --max-queue-bytes",
        )
        self.lock = threading.Lock()  # The threads that prepare requests reserve memory too.


class Reservation(ExitStack):
    """A reservation is one request's share of the budget. Closing it runs callbacks and frees the share."""

    def __init__(self, budget: HostBudget) -> None:
        super().__init__()
        self._budget = budget
        self._is_open = True
        self.callback(self._release_all)

    @property
    def max_answers(self) -> int:
        return self._budget.answers.limit

    def reserve_answers(self, count: int) -> None:
        """Reserves places in the queue. Raises a 429 if it is full, or a 400 if it could never hold them."""
        if count > (limit := self.max_answers):
            raise RequestError(
                f"the request asks for {count} answers, and the queue holds {limit}; ask for fewer"
            )
        self._take(self._budget.answers, count)

    def release_answer(self) -> None:
        self._release(self._budget.answers, 1)

    def reserve_bytes(self, size: int) -> None:
        """Reserves host memory, and raises a 429 if the budget is full, or a 413 if no retry could help."""
        memory = self._budget.memory
        if memory.held.get(self, 0) + size > (limit := max(memory.limit, _LONE_REQUEST_BYTES)):
            needs = f"the request needs over {format_bytes(limit)} of memory"
            raise ApiError(413, f"{needs}; ask for less, or raise --max-queue-bytes")
        self._take(memory, size)

    def reserve_output_bytes(self, size: int) -> None:
        """Reserves host memory for generated tokens, and raises a 429 only past twice the budget.

        The higher limit means that new requests are refused before running ones fail.
        """
        self._take(self._budget.memory, size, times_the_limit=2)

    def release_bytes(self, size: int) -> None:
        self._release(self._budget.memory, size)

    def reserve_upload(self, size: int) -> None:
        self._take(self._budget.uploads, size)

    def finish_upload(self) -> None:
        self._release(self._budget.uploads)

    def _take(self, quota: _Quota, amount: int, times_the_limit: int = 1) -> None:
        with self._budget.lock:
            if not self._is_open:  # This error also stops a thread that works for a client that has left.
                raise ApiError(408, "the request has ended")
            if amount:
                quota.take(self, amount, times_the_limit)

    def _release(self, quota: _Quota, amount: int | None = None) -> None:
        with self._budget.lock:
            quota.release(self, amount)

    def _release_all(self) -> None:
        self._is_open = False
        for quota in (self._budget.answers, self._budget.memory, self._budget.uploads):
            self._release(quota)
