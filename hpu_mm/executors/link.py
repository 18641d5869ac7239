"""A link carries calls from the engine to a rank on the same host, over a Unix socket.

A call is pickled once for all ranks. Its large arrays, such as pixels and LoRA tensors, are written once into
shared memory, and each rank gets only a file descriptor for them.
"""

import os
import pickle
import socket
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from hpu_mm.utils import shared_memory
from hpu_mm.utils.shared_memory import SharedPickle


class Parcel:
    """A parcel is a pickled value that any number of links can send. It owns the value's shared memory."""

    def __init__(self, value: Any) -> None:
        try:
            self.pickled, self.descriptor = shared_memory.dump(value)
            if self.descriptor is None and len(self.pickled.data) >= shared_memory.MIN_SHARED_BYTES:
                self.pickled, self.descriptor = shared_memory.dump(_LargePickle(self.pickled.data))
        except OSError:  # The process is out of file descriptors, so the arrays go through the sockets.
            self.pickled, self.descriptor = SharedPickle(pickle.dumps(value, 5), []), None
        if self.descriptor is not None:
            weakref.finalize(self, os.close, self.descriptor)


class _LargePickle:
    """This wrapper moves a whole pickle into shared memory, as one with a token mask for every row needs."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.PickleBuffer(self._data),)


class Link(Connection):
    """A link is one end of a connection, which can send parcels as well as plain pickles."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(os.dup(connection.fileno()))
        self._socket = connection  # File descriptors can be passed only through a socket object.

    def send_parcels(self, parcels: Sequence[Parcel]) -> None:
        """Sends the parcels' pickles as one message, followed by the descriptors of any shared memory."""
        self.send([parcel.pickled for parcel in parcels])
        for parcel in parcels:
            if parcel.descriptor is not None:
                socket.send_fds(self._socket, [b"\0"], [parcel.descriptor])

    def recv_parcels(self) -> list[Any]:
        """Waits for one message of parcels, and returns their values, whose large arrays are mapped."""
        return [self._unpack(pickled) for pickled in self.recv()]

    def close(self) -> None:
        super().close()
        self._socket.close()

    def _unpack(self, pickled: SharedPickle) -> Any:
        if not pickled.extents:
            return shared_memory.load(pickled, None)
        _, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
        if not descriptors:
            raise EOFError("the connection closed before the message's shared memory arrived")
        try:
            return shared_memory.load(pickled, descriptors[0])
        finally:
            os.close(descriptors[0])
