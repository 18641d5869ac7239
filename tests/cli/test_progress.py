"""A long task shows its progress from its start, and goes on showing it while nothing ends."""

import fcntl
import logging
import os
import queue
import struct
import termios
from logging.handlers import QueueHandler
from types import SimpleNamespace

import pytest

from hpu_mm.utils import progress
from hpu_mm.utils.progress import Progress


@pytest.fixture
def clock(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "hpu_mm")
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_resumed_task_predicts_its_end_from_its_own_items(clock, caplog):
    with Progress("Answering", 30, "page", done=10) as shown:
        clock.now = 60
        shown.advance(5)
    assert caplog.messages == [
        "Answering: 10 of 30 pages",
        "Answering: 15 of 30 pages, 01:00 so far, about 03:00 left",
    ]


def test_a_task_is_not_silent_while_one_item_runs(clock, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.001)
    records = queue.SimpleQueue()
    monkeypatch.setattr(progress.logger, "handlers", [QueueHandler(records)])
    with Progress("Loading the weights"):
        assert records.get().message == "Loading the weights"
        clock.now = 75
        assert "Loading the weights: 01:15 so far" in (records.get(timeout=60).message for _ in range(10**4))


@pytest.mark.parametrize("options", [{"is_shown": False}, {"delay": 60}])
def test_a_hidden_or_quick_task_shows_nothing(clock, caplog, options):
    with Progress("Answering", 2, "page", **options) as shown:
        shown.advance(2)
    assert not caplog.messages


@pytest.mark.parametrize(("size", "has_bar"), [((24, 80), True), ((0, 0), False)])
def test_a_terminal_gets_a_bar_or_without_a_size_log_lines(clock, caplog, monkeypatch, size, has_bar):
    reader, writer = os.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
    with (
        os.fdopen(reader, "rb") as screen,
        os.fdopen(writer, "w") as terminal,
        monkeypatch.context() as patch,
    ):
        patch.setattr("sys.stderr", terminal)
        with Progress("Answering", 2, "page") as shown:
            shown.advance(2)
        print("end", file=terminal, flush=True)
        assert (b"2/2" in screen.readline(), bool(caplog.messages)) == (has_bar, not has_bar)
