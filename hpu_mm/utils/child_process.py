"""Starts Python child processes that talk to their parent over a socket and never outlive it.

A child is a fresh interpreter, because a forked one can hang on exit, and multiprocessing's spawn method
would run the user's script a second time.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress

import psutil

# `python -m` would run a second copy of a module that importing the package has already imported. The empty
# entry that `-c` adds to `sys.path` is dropped, so that files in the working directory shadow no module.
_BOOTSTRAP = (
    "import sys; sys.path = list(filter(None, sys.path)); "
    "import importlib; importlib.import_module(sys.argv[1]).main()"
)
_KILL_SECONDS = 30  # A killed process may stay this long in a driver that is releasing its device.


def start_child(
    module: str, variables: Mapping[str, str], has_own_session: bool = False
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Runs `module.main()` in a new process, and returns that process and a socket connected to it.

    `variables` is the child's whole environment, and `main` must call `connect_to_parent` to get its end of
    the socket. The child's stdout goes to our stderr, because our stdout may carry results. With
    `has_own_session`, `end_child` can later find the child's own children, even after the child has died.
    """
    parent_end, child_end = socket.socketpair()
    for end in (parent_end, child_end):
        end.setblocking(True)  # The caller's `socket.setdefaulttimeout` must not apply here.
    with child_end:
        command = [sys.executable, "-c", _BOOTSTRAP, module, str(child_end.fileno())]
        process = subprocess.Popen(
            command,
            pass_fds=[child_end.fileno()],
            stdin=subprocess.PIPE,
            stdout=2,
            env=variables,
            start_new_session=has_own_session,
        )
    return process, parent_end


@contextmanager
def on_cpus(cpus: Set[int]) -> Iterator[None]:
    """Confines the children that this thread starts to `cpus`, if any, from their first instruction on."""
    if not cpus:
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def end_child(child: "subprocess.Popen[bytes]") -> None:
    """Kills a child and, if it has its own session, all that it started. It waits until they are gone."""
    child.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    deadline = time.monotonic() + _KILL_SECONDS
    while _has_live_process(child.pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    with suppress(ChildProcessError):  # As a container's first process, we inherit the orphans.
        while os.waitpid(-child.pid, os.WNOHANG)[0]:
            pass


def _has_live_process(group: int) -> bool:
    """Tells whether a process group has a member that may hold files. A zombie without threads holds none."""
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group:
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    return True
    return False


def connect_to_parent() -> socket.socket:
    """Returns the child's end of the socket, and makes this process exit as soon as its parent does.

    From then on, the process ignores SIGINT and SIGTERM.
    """
    # Ctrl-C and SIGTERM reach the whole process group, but the parent still needs us while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = socket.socket(fileno=int(sys.argv[2]))
    connection.set_inheritable(False)  # A grandchild that held the socket would hide our death.
    return connection


def describe_exit(status: int) -> str:
    """Describes a `Popen.returncode` as the end of a sentence, such as "was killed by SIGKILL"."""
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def _exit_with_parent() -> None:
    """Ends this process once its stdin closes, which happens however the parent ends, even by `kill -9`."""
    os.read(0, 1)
    os._exit(1)
