"""Counts work instead of timing it, so that a test of growth gives the same result on any machine."""

import sys


def lines_run(function):
    """Returns how many lines of Python the call runs in this thread."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count
