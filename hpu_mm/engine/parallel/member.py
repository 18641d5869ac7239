"""A member is one engine of a group. It keeps its cards and its totals when its process is replaced."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from hpu_mm.engine import protocol
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.engine.loop import as_failure
from hpu_mm.engine.parallel.placement import Placement
from hpu_mm.engine.parallel.stats import Stats, summed, without_process
from hpu_mm.engine.process import CoreProcess, CoreThread

if TYPE_CHECKING:
    from hpu_mm.worker.worker import StartupReport

# The callback gets the member, the number of restarts before the reply's process began, and the reply.
OnReply = Callable[["Member", int, protocol.Reply], None]


class Member:
    """Only the group's thread changes a member, but any thread may read its public attributes."""

    def __init__(
        self, number: int, placement: Placement, on_reply: OnReply, builder: EngineBuilder | None = None
    ) -> None:
        """Starts the engine's process or, if a `builder` is given, a thread that builds the core with it."""
        self.number = number
        self.placement = placement
        self.is_serving = False
        self.restarts = 0
        self.report: StartupReport | None = None  # This is None until the engine has been warm once.
        self.load = 0  # This counts the sequences that were sent to the engine and have not ended.
        self.adapters = protocol.AdaptersInUse()
        self.heard_at = self.ready_at = time.monotonic()
        self._stats: tuple[Stats, Stats] = {}, {}  # the earlier processes' totals, and this process's
        self._on_reply = on_reply
        self._is_closing = threading.Event()
        self._restarter: threading.Thread | None = None
        self._core = CoreThread(builder, partial(on_reply, self, 0)) if builder else self._spawn()

    @property
    def stats(self) -> Stats:
        """Returns the statistics, whose totals survive restarts. A rank's figures may be a second old."""
        earlier, current = self._stats
        return summed([earlier, current]) if earlier else current

    def count(self, key: str) -> int:
        """Returns one total of `stats`, and is cheap enough to call after every step."""
        return sum(stats.get(key, 0) for stats in self._stats)

    def send(self, command: protocol.Command) -> None:
        self._core.send(command)

    def note(self, reply: protocol.Reply) -> None:
        """Records what a reply says about the engine itself."""
        self.heard_at = time.monotonic()
        earlier, current = self._stats
        match reply:
            case protocol.Stepped(_, stats, adapters):
                self._stats, self.adapters = (earlier, current | stats), adapters
            case protocol.Ready(report, stats):
                self._stats, self.report = (earlier, stats), report
                self.ready_at, self.is_serving = self.heard_at, True

    def restart(self, delay: float) -> None:
        """Replaces the process after `delay` seconds, in a thread, so that the other engines go on."""
        self.is_serving = False
        self.restarts += 1
        self.adapters = protocol.AdaptersInUse()
        self._stats = without_process(self.stats), {}
        self._restarter = threading.Thread(
            target=self._replace_process, args=(self._restarter, delay), name="hpu-mm restart", daemon=True
        )
        self._restarter.start()

    def close(self) -> None:
        """Ends the process, and any restart that is under way."""
        self._is_closing.set()
        if self._restarter:
            self._restarter.join()
        self._core.close(is_warm=self.is_serving)

    def _spawn(self) -> CoreProcess | CoreThread:
        config, _, cpus, variables = self.placement
        return CoreProcess(config, partial(self._on_reply, self, self.restarts), variables, cpus)

    def _replace_process(self, previous: threading.Thread | None, delay: float) -> None:
        if previous:
            previous.join()
        self._core.close(is_warm=False)  # This returns once the ranks have let go of their cards.
        if self._is_closing.wait(delay):
            return
        try:
            self._core = self._spawn()
            self._core.send(protocol.Start())
        except OSError as error:
            self._on_reply(self, self.restarts, protocol.Failed(as_failure(error)))
