"""This script starts an isolated decoder: it applies the resource limits, then runs the decoder's script.

Its arguments are the parent's process id, the CPU seconds, the memory bytes, the script and the script's
arguments. It imports nothing from `hpu_mm`, so that it starts quickly.
"""

import ctypes
import os
import resource
import runpy
import signal
import sys

_PR_SET_PDEATHSIG = 1  # This asks Linux to send this process a signal when its parent dies.


def _lower_limit(kind: int, value: int) -> None:
    """Sets a resource limit, but never above the inherited hard limit, which only root may raise."""
    inherited = resource.getrlimit(kind)[1]
    value = value if inherited == resource.RLIM_INFINITY else min(value, inherited)
    resource.setrlimit(kind, (value, value))


def main() -> None:
    parent_id, cpu_seconds, memory_bytes = map(int, sys.argv[1:4])
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_CPU, cpu_seconds)
    if sys.platform == "linux":
        _lower_limit(resource.RLIMIT_DATA, memory_bytes)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_id:  # The parent died before the signal was requested.
        sys.exit(1)
    del sys.argv[:4]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
