"""A channel carries messages between the server's process and the engine's, over a Unix socket.

Each end has one thread that writes and one that reads, so neither the step loop nor the event loop ever waits
for the other process. Media, LoRA adapters and constraints cross once, however many requests use
them, and large arrays cross in shared memory. A request holds only a handle for each of them, and the
receiver keeps the object until the sender's copy is gone.
"""

import io
import itertools
import os
import pickle
import queue
import socket
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from hpu_mm.engine.protocol import Add
from hpu_mm.media import Media
from hpu_mm.request import Adapter, ConstraintSpec
from hpu_mm.utils import shared_memory

_LENGTH = struct.Struct("<Q")  # Each pickle on the socket follows its length.
_READ_BYTES = 2**18
_CLOSE = object()

_SharedFile = tuple[shared_memory.SharedPickle, int | None]
_adapter_files: "weakref.WeakKeyDictionary[Adapter, _SharedFile]" = weakref.WeakKeyDictionary()
_adapter_lock = threading.Lock()  # Each engine's channel has its own writer thread.


class _Share(NamedTuple):
    """This message gives the receiver an object to keep under a handle.

    If the object's arrays are in shared memory, a file descriptor for that memory comes with the message.
    """

    handle: int
    pickled: shared_memory.SharedPickle


class _PickledAdd(NamedTuple):
    """This message wraps the pickle of an `Add`, so that a failure to load it names its request."""

    request_id: str
    data: bytes


class _Forget(NamedTuple):
    """This message tells the receiver that no later message will use a handle."""

    handle: int


class Channel:
    """A channel sends and receives pickled messages at one end of the socket between server and engine."""

    def __init__(
        self,
        connection: socket.socket,
        on_message: Callable[[Any], None],
        on_closed: Callable[[BaseException | None], None],
        on_undeliverable: Callable[[str, Exception], None],
    ) -> None:
        """Starts the two threads, which run the callbacks.

        `on_closed` gets None when the other end has gone, or else the error that broke the connection.
        `on_undeliverable` gets the id of a request that this end could not pickle, share or load.
        """
        self._socket = connection
        self._on_undeliverable = on_undeliverable
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._next_handles = itertools.count()
        self._sent: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # handles, by object
        self._received: dict[int, Any] = {}  # objects, or the errors from loading them, by handle
        # These file descriptors have arrived ahead of their `_Share` messages.
        self._descriptors: deque[int] = deque()
        self._writer = threading.Thread(target=self._write_all, name="hpu-mm channel writer", daemon=True)
        self._writer.start()
        threading.Thread(
            target=self._read_all, args=(on_message, on_closed), name="hpu-mm channel reader", daemon=True
        ).start()

    def send(self, message: Any) -> None:
        """Queues a message without blocking. Messages arrive in the order in which they were queued."""
        self._outbox.put(message)

    def finish_writing(self, seconds: float) -> None:
        """Ends the writer thread after the queued messages, and waits up to `seconds` for that."""
        self._outbox.put(_CLOSE)
        self._writer.join(seconds)
        while not (self._writer.is_alive() or self._outbox.empty()):
            self._outbox.get()  # The other end has died, and an unsent request must not keep its media alive.

    def _write_all(self) -> None:
        while self._write_next():
            pass

    def _write_next(self) -> bool:
        """Writes one message, and returns False when the connection has ended.

        As a function of its own, it drops its reference to the message before it waits for the next one.
        """
        if (message := self._outbox.get()) is _CLOSE:
            return False
        try:
            self._write(self._pickle_request(message) if isinstance(message, Add) else message)
        except Exception as error:
            if isinstance(error, ConnectionError) or self._socket.fileno() < 0:
                return False  # The other end has gone, which the reader thread reports.
            if not isinstance(message, Add):
                self._socket.shutdown(socket.SHUT_RDWR)  # The other end must not wait for a lost message.
                raise
            self._on_undeliverable(message.request_id, error)
        return True

    def _write(self, message: Any, descriptor: int | None = None) -> None:
        data = pickle.dumps(message, 5)
        frame = _LENGTH.pack(len(data)) + data
        written = 0 if descriptor is None else socket.send_fds(self._socket, [frame], [descriptor])
        self._socket.sendall(frame[written:])

    def _pickle_request(self, message: Add) -> _PickledAdd:
        pickler = _HandlePickler(data := io.BytesIO(), self._handle_of)
        pickler.dump(message)
        return _PickledAdd(message.request_id, data.getvalue())

    def _handle_of(self, value: Media | Adapter | ConstraintSpec) -> int:
        """Returns the object's handle, and first sends the object if the other end does not have it yet.

        Sending moves the object's large arrays into shared memory, in place.
        """
        if (handle := self._sent.get(value)) is not None:
            return handle
        handle = next(self._next_handles)
        with _in_shared_memory(value) as (pickled, descriptor):
            self._write(_Share(handle, pickled), descriptor)
        self._sent[value] = handle
        weakref.finalize(value, self._outbox.put, _Forget(handle))
        return handle

    def _read_all(
        self, on_message: Callable[[Any], None], on_closed: Callable[[BaseException | None], None]
    ) -> None:
        try:
            with self._socket, suppress(ConnectionError):
                for data in self._frames():
                    self._receive(data, on_message)
        except BaseException as error:
            on_closed(error)
        else:
            on_closed(None)
        self._received.clear()

    def _frames(self) -> Iterator[bytearray]:
        """Yields the pickles on the socket, and queues the file descriptors that arrive with them.

        One read takes many small messages at once, so that a late reader catches up.
        """
        buffer = bytearray()
        while True:
            chunk, descriptors, _, _ = socket.recv_fds(self._socket, _READ_BYTES, 16)
            if not chunk:
                return
            self._descriptors += descriptors
            buffer += chunk
            while len(buffer) >= _LENGTH.size:
                if len(buffer) < (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
                    break
                yield buffer[_LENGTH.size : end]
                del buffer[:end]

    def _receive(self, data: bytearray, on_message: Callable[[Any], None]) -> None:
        match message := pickle.loads(data):
            case _Share(handle, pickled):
                descriptor = self._descriptors.popleft() if pickled.extents else None
                try:
                    self._received[handle] = shared_memory.load(pickled, descriptor)
                except Exception as error:  # Only the requests that use this object will fail.
                    self._received[handle] = error
                if descriptor is not None:
                    os.close(descriptor)
            case _Forget(handle):
                del self._received[handle]
            case _PickledAdd(request_id, request_data):
                try:
                    command = _HandleUnpickler(io.BytesIO(request_data), self._received).load()
                except Exception as error:
                    self._on_undeliverable(request_id, error)
                else:
                    on_message(command)
            case _:
                on_message(message)


@contextmanager
def _in_shared_memory(value: Media | Adapter | ConstraintSpec) -> Iterator[_SharedFile]:
    """Yields an object's pickle, and the descriptor of the shared memory that its large arrays have moved to.

    An adapter's file stays open while the adapter lives, so that every engine maps the same copy. Media is
    too plentiful to keep a descriptor each.
    """
    if isinstance(value, Adapter):
        with _adapter_lock:
            if (file := _adapter_files.get(value)) is None:
                file = _adapter_files[value] = _move_to_shared_memory(value)
                weakref.finalize(value, _close, file)
        yield file
        return
    file = _move_to_shared_memory(value)
    try:
        yield file
    finally:
        _close(file)


def _move_to_shared_memory(value: Media | Adapter | ConstraintSpec) -> _SharedFile:
    """Makes an object's large arrays views of a new file, so that the host holds one copy, not two."""
    file = pickled, descriptor = shared_memory.dump(value)
    try:
        if descriptor is not None:
            vars(value).update(vars(shared_memory.load(pickled, descriptor)))
    except BaseException:
        _close(file)
        raise
    return file


def _close(file: _SharedFile) -> None:
    if (descriptor := file[1]) is not None:
        os.close(descriptor)


class _HandlePickler(pickle.Pickler):
    """This pickler writes a handle in place of each media item, adapter and constraint.

    It overrides `reducer_override`, because pickle would call `persistent_id` for every token id too.
    """

    def __init__(self, file: io.BytesIO, handle_of: Callable[[Any], int]) -> None:
        super().__init__(file, 5)
        self._handle_of = handle_of

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Media | Adapter | ConstraintSpec):
            return _Handle, (self._handle_of(value),)
        return NotImplemented


class _Handle(NamedTuple):
    """A handle stands for a shared object inside a request's pickle."""

    number: int


class _HandleUnpickler(pickle.Unpickler):
    """This unpickler replaces each handle with the object that was shared under it."""

    def __init__(self, file: io.BytesIO, received: dict[int, Any]) -> None:
        super().__init__(file)
        self._received = received

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(_shared_object, self._received) if found is _Handle else found


def _shared_object(received: dict[int, Any], handle: int) -> Any:
    if isinstance(value := received[handle], Exception):
        raise pickle.UnpicklingError(str(value))
    return value
