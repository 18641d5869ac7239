"""Shows how far a long task has come, as a bar on a terminal and as log lines elsewhere."""

import logging
import os
import sys
import threading
import time

from tqdm import tqdm

logger = logging.getLogger(__name__)

_REDRAW_SECONDS = 1.0
_LOG_SECONDS = 10.0


class Progress:
    """Inside a `with` statement, this class shows a task's count, its time so far and its time left.

    A thread keeps the clock running, so a task is never silent while one long item runs. A task without a
    `total` has no time left, and one without a `unit` shows only its time. A task that ends within `delay`
    seconds shows nothing.
    """

    def __init__(
        self,
        task: str,
        total: int | None = None,
        unit: str = "",
        done: int = 0,
        is_shown: bool = True,
        delay: float = 0.0,
    ) -> None:
        self._task = task
        self._total = total
        self._unit = unit
        self.done = self._done_before = done
        self._started_at = self._advanced_at = time.monotonic()
        self._delay = delay
        self._bar = tqdm(
            desc=task,
            total=total,
            initial=done,
            unit=unit,
            disable=not (is_shown and _can_draw()),
            delay=delay,
            leave=total is not None,
            miniters=0,
            smoothing=0,  # The items of a batch end in bursts, so only their mean rate predicts the rest.
            bar_format=None if unit else "{desc} [{elapsed}]",
        )
        self._logs = is_shown and self._bar.disable
        self._has_logged = False
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._clock = threading.Thread(target=self._keep_time, name="hpu-mm progress", daemon=True)
        self._has_clock = is_shown

    def __enter__(self) -> "Progress":
        if self._logs and not self._delay:
            self._log()
        if self._has_clock:
            self._clock.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        self._ended.set()
        if self._has_clock:
            self._clock.join()
        self._bar.close()
        if self._has_logged and self._unit and not error_type:
            self._log()

    def advance(self, count: int = 1) -> None:
        if count:
            with self._lock:
                self._bar.update(count)
                self.done += count
                self._advanced_at = time.monotonic()

    def clear(self) -> None:
        """Erases the progress bar, so that a log line can be printed in its place."""
        self._bar.clear()

    def _keep_time(self) -> None:
        while not self._ended.wait(_LOG_SECONDS if self._logs else _REDRAW_SECONDS):
            with self._lock:
                if self._logs:
                    self._log()
                else:
                    self._bar.update(0)

    def _log(self) -> None:
        """Logs a line such as "Answering: 12 of 30 pages, 01:04 so far, about 01:36 left"."""
        now = time.monotonic()
        facts = []
        if self._unit:
            facts.append(f"{self.done}{'' if self._total is None else f' of {self._total}'} {self._unit}s")
        if now - self._started_at >= 1:
            facts.append(f"{tqdm.format_interval(now - self._started_at)} so far")
        if self._total and self._done_before < self.done < self._total:
            item_seconds = (self._advanced_at - self._started_at) / (self.done - self._done_before)
            facts.append(f"about {tqdm.format_interval(item_seconds * (self._total - self.done))} left")
        logger.info("%s", f"{self._task}: {', '.join(facts)}" if facts else self._task)
        self._has_logged = True


def _can_draw() -> bool:
    """Tells whether stderr is a terminal with a size. A CI job's may have none, where tqdm draws nothing."""
    try:
        return all(os.get_terminal_size(sys.stderr.fileno()))
    except (OSError, ValueError, AttributeError):
        return False
