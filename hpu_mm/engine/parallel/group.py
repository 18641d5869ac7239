"""An engine group makes `data_parallel_size` engines look like one core, and restarts any that dies."""

import logging
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack

from hpu_mm import env
from hpu_mm.config import EngineConfig
from hpu_mm.engine import protocol
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.engine.parallel.member import Member, OnReply
from hpu_mm.engine.parallel.placement import place_engines
from hpu_mm.engine.parallel.recipes import must_compile_first, with_shared_recipes
from hpu_mm.engine.parallel.router import Router
from hpu_mm.errors import EngineError
from hpu_mm.request import Request

logger = logging.getLogger(__name__)

HUNG_TIMEOUTS = 5  # An engine that is silent for this many times `worker_timeout` counts as hung.
# An engine waits this many seconds before each restart in a row, and one more death ends the group. The
# delays grow because the driver resets a card whose process was killed.
RESTART_DELAYS = (1, 4, 16)
RECOVERY_SECONDS = 600  # Once an engine has served for this long, its earlier deaths no longer count.
WATCH_SECONDS = 1.0
_STALLED_SECONDS = 30  # An engine that has been silent for this long gets no requests while another answers.


class EngineGroup:
    """The group starts the engines, sends each request to one of them, and decides what a death means.

    A single engine is a group of one, which is never restarted. After construction, one thread drives it.
    """

    def __init__(self, config: EngineConfig, on_reply: OnReply) -> None:
        """Starts the engines' processes and reads the model's config. No weights are loaded before `start`.

        The processes start first, so that they import torch at the same time as this one.
        """
        self.members: list[Member] = []
        self._config = config
        with ExitStack() as cleanup:
            placements = with_shared_recipes(place_engines(config), cleanup)
            cleanup.callback(self._close_members)
            in_thread = len(placements) == 1 and not env.core_has_own_process()
            builder = EngineBuilder(config) if in_thread else None
            for number, placement in enumerate(placements):
                self.members.append(Member(number, placement, on_reply, builder))
            self.processor = (builder or EngineBuilder(config, opens_device=False)).processor
            self._cleanup = cleanup.pop_all()
        limits = self.processor.limits
        self._router = Router(len(placements), limits.block_size, limits.max_num_seqs)
        # Each open request has its engine and the indices of its unfinished answers.
        self._open: dict[str, tuple[Member, set[int]]] = {}
        self._unstarted = list(self.members)
        self._deaths = [0] * len(placements)  # This counts each engine's deaths in a row.
        self._watched_at = time.monotonic()

    @property
    def serving(self) -> list[Member]:
        return [member for member in self.members if member.is_serving]

    @property
    def hung_seconds(self) -> float:
        return HUNG_TIMEOUTS * self._config.worker_timeout

    def start(self) -> None:
        """Tells the engines to load the model and warm up. With a cold recipe cache, one goes first."""
        for member in self.members if len(self.members) > 1 else ():
            logger.info("Engine %d has %s", member.number, member.placement)
        if must_compile_first(self.members[0].placement):
            logger.info("Engine 0 compiles first, and the others then load its recipes")
            self._unstarted.pop(0).send(protocol.Start())
        else:
            self._start_the_rest()

    def add(self, request_id: str, request: Request, arrival_time: float, client: int) -> None:
        """Sends a request to the engine that the router chooses. At least one engine must be serving."""
        serving, since = self.serving, time.monotonic() - min(_STALLED_SECONDS, self._config.worker_timeout)
        candidates = [member for member in serving if member.heard_at > since] or serving
        member = self.members[self._router.choose(request, {x.number: x.load for x in candidates})]
        self._open[request_id] = member, set(range(request.params.n))
        member.load += request.params.n
        member.send(protocol.Add(request_id, request, arrival_time, client))

    def abort(self, request_id: str, answer_index: int) -> None:
        if member := self._end_answer(request_id, answer_index):
            member.send(protocol.Abort(request_id, answer_index))

    def engine_of(self, request_id: str) -> Member:
        return self._open[request_id][0]

    def note(self, member: Member, reply: protocol.Reply) -> None:
        """Records what a reply says about its engine, and about the requests that are open there."""
        member.note(reply)
        match reply:
            case protocol.Stepped(updates):
                for update in updates:
                    if update.finish_reason:
                        self._end_answer(update.request_id, update.answer_index)
            case protocol.Ready(_, stats):
                limits = self.processor.limits
                tokens = stats["kv_blocks_total"] * limits.block_size * self._config.enable_prefix_caching
                tokens = min(tokens, self._config.max_cached_tokens or tokens)
                self._router.set_capacity(
                    member.number, tokens, stats["media_blocks_total"], limits.max_loras
                )
                self._start_the_rest()
                if member.restarts:
                    logger.info("Engine %d is serving again", member.number)

    def silence_errors(self) -> Iterable[tuple[Member, EngineError]]:
        """Returns the engines that have hung, each with its error. Call it at least every `WATCH_SECONDS`."""
        now = time.monotonic()
        if len(self.members) == 1 or (gap := now - self._watched_at) < WATCH_SECONDS:
            return ()
        self._watched_at = now
        if gap > 5 * WATCH_SECONDS:  # This process was suspended, so the silence is its own.
            for member in self.members:
                member.heard_at = now
        cause = (
            f"no step ended within {self.hung_seconds:g} s; if the step is only slow, raise worker_timeout"
        )
        return [(x, EngineError(cause)) for x in self.serving if now - x.heard_at > self.hung_seconds]

    def restart(self, member: Member, cause: Exception) -> list[str]:
        """Restarts a dead engine, and returns the ids of the requests that were lost with it.

        It raises the group's failure instead if the engine is the only one, has never been warm, or has died
        too often.
        """
        if len(self.members) == 1:
            raise cause
        name = f"engine {member.number}"
        if member.report is None:
            raise type(cause)(f"{name}: {cause}")
        if member.is_serving and time.monotonic() - member.ready_at > RECOVERY_SECONDS:
            self._deaths[member.number] = 0
        deaths = self._deaths[member.number] = self._deaths[member.number] + 1
        if deaths > len(RESTART_DELAYS):
            raise EngineError(f"{name} has died {deaths} times in a row; the last cause: {cause}")
        delay = RESTART_DELAYS[deaths - 1]
        logger.error("Engine %d has died, and restarts in %g s: %s", member.number, delay, cause)
        lost = [request_id for request_id, (owner, _) in self._open.items() if owner is member]
        for request_id in lost:
            del self._open[request_id]
        member.load = 0
        member.restart(delay)
        self._router.forget(member.number)
        return lost

    def close(self) -> None:
        """Ends every engine's process, and removes a temporary recipe cache."""
        self._cleanup.close()

    def _start_the_rest(self) -> None:
        while self._unstarted:
            self._unstarted.pop(0).send(protocol.Start())

    def _end_answer(self, request_id: str, index: int) -> Member | None:
        """Forgets an answer, and returns its engine, or None if the answer had already ended."""
        member, unfinished = self._open.get(request_id, (None, set()))
        if member is None or index not in unfinished:
            return None
        unfinished.remove(index)
        member.load -= 1
        if not unfinished:
            del self._open[request_id]
        return member

    def _close_members(self) -> None:
        """Ends the engines side by side, because each may take seconds to release its cards."""
        threads = [threading.Thread(target=member.close, name="hpu-mm close") for member in self.members[1:]]
        for thread in threads:
            thread.start()
        for member in self.members[:1]:
            member.close()
        for thread in threads:
            thread.join()
