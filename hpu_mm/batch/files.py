"""Reads a batch's input and writes its output. A row's id is a hash of its line, so a run can resume."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import stat
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, TextIO

from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError, RequestError
from hpu_mm.multimodal.sources import Origin, file_digest, resolve_file, url_scheme
from hpu_mm.utils import files
from hpu_mm.utils.stored_files import require_known_format
from hpu_mm.utils.validation import is_number

logger = logging.getLogger(__name__)

FORMAT = 1
_ROW_START = b'{"id": "batch_req_'
_MEDIA_KEYS = (
    "url",
    "file_url",
    "file_data",
    "image",
    "video",
    "audio",
    "image_url",
    "video_url",
    "audio_url",
)
_SYNC_SECONDS = 1.0  # The output is synced to disk this often, so a power cut loses only the latest rows.


class Line(NamedTuple):
    """A line is one request of a batch, with its number in the input and an id that hashes its content."""

    id: str
    number: int
    content: bytes
    former_id: str | None = None  # its id in the first releases' rows (no `made_by`), if that differs
    page: int | None = None  # the one page of a file that the line asks about, in a run by page
    fault: str | None = None  # why the line cannot run, if its input already knows


def key_of(content: bytes) -> str:
    """Returns the stem of a row's id, which is a hash of the input line's content."""
    return f"batch_req_{hashlib.sha256(content).hexdigest()[:24]}"


class BatchInput:
    """A batch input yields the lines of a JSONL file. A pipe is first copied, as lines are read twice."""

    def __init__(self, name: str, config: EngineConfig, cleanup: ExitStack) -> None:
        self._path = Path(name).expanduser()
        self._config = config
        try:
            with self._path.open("rb") as source:
                if not stat.S_ISREG(os.fstat(source.fileno()).st_mode):
                    copy = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix="hpu-mm-batch-"))  # noqa: SIM115
                    shutil.copyfileobj(source, copy)
                    copy.flush()
                    self._path = Path(copy.name)
            is_empty = next(iter(self), None) is None
        except OSError as error:
            raise ConfigError(f"{name} cannot be read: {error.strerror}") from error
        if is_empty:
            raise ConfigError(f"{name} has no requests; put one JSON object on each line")

    def __iter__(self) -> Iterator[Line]:
        repeats: Counter[str] = Counter()
        with self._path.open("rb") as file:
            for number, raw in enumerate(files.utf8_lines(file), 1):
                if content := raw.strip(b" \t\x1a"):
                    repeats[key := key_of(content)] += 1
                    yield Line(f"{key}_{repeats[key]}", number, content)

    def place_of(self, line: Line) -> str:
        """Returns the words with which an error message points to this line."""
        return f"line {line.number}"

    def source_of(self, line: Line, entry: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the hash of each local file that the line names, since its id covers only its own text."""
        paths = _local_files(entry.get("body"), self._config) if self._config.allowed_local_media_path else ()
        return {"files": hashes} if (hashes := dict(paths)) else {}

    def extra_fields(self, reply: Any) -> dict[str, Any]:
        """Returns the fields to add to an output row beside OpenAI's. A batch file adds none."""
        return {}

    def fate_of(self, row: "StoredRow", names: Container[str], answered: Container[str]) -> "Fate":
        """Decides what happens to a stored answer whose line is missing from the input.

        The row is marked "gone" if another line has its custom id, and is otherwise "kept" as it is. `names`
        are the input's custom ids, and `answered` the ids of the lines that have an answer.
        """
        return "gone" if row.name in names else "kept"


def _local_files(body: Any, config: EngineConfig) -> Iterator[tuple[str, str]]:
    """Yields the path and the hash of each file behind any of a body's media keys.

    The request itself reports those that it cannot read.
    """
    pending: list[tuple[Any, Any]] = [(None, body)]
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.items() if isinstance(value, dict) else ((key, item) for item in value)
        elif key in _MEDIA_KEYS and isinstance(value, str):
            with suppress(RequestError):
                url = Origin.BATCH_FILE.url(value)
                if url_scheme(url) == "file" and (file := resolve_file(url, config)):
                    yield str(file), file_digest(file).hex()


Fate = Literal["kept", "gone", "replaced"]


class StoredRow(NamedTuple):
    """A stored row holds what a rerun needs to know about a row of the output, without its answer."""

    start: int  # the byte offsets of the row in the output file
    end: int
    name: str  # the row's custom_id
    is_answered: bool
    is_gone: bool
    is_cut: bool  # True if a token limit cut the answer short
    is_number: bool  # True if the answer is a bare JSON number, which loses digits if it is cut
    source: Mapping[str, Any]
    made_by: Mapping[str, Any] | None  # Only the rows of the first releases have no `made_by`.
    model: str | None  # the model's name in the row's reply

    @property
    def page(self) -> int | None:
        """Returns the row's page, from 1, or None if the row is about a whole file."""
        return self.source.get("page")

    @classmethod
    def of(cls, row: Mapping[str, Any], start: int, end: int) -> "StoredRow":
        body = _object(_object(row.get("response")).get("body"))
        choices = body["choices"] if isinstance(body.get("choices"), list) else []
        return cls(
            start,
            end,
            str(row.get("custom_id")),
            is_answered=row.get("error") is None,
            is_gone=bool(row.get("gone")),
            is_cut=any(_object(choice).get("finish_reason") == "length" for choice in choices),
            is_number=is_number(row.get("answer")),
            source=_object(row.get("source")),
            made_by=_object(row.get("made_by")) or None,
            model=body["model"] if isinstance(body.get("model"), str) else None,
        )


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


class BatchOutput:
    """A batch output appends rows to a JSONL file, and `tidy` later drops those that newer rows replace.

    Opening locks the file and indexes its rows. A pipe or a device only gets the rows, and cannot be resumed.
    """

    mixes_models = True  # Each row names its model, so the rows that a run keeps may be of any.

    def __init__(self, name: str, cleanup: ExitStack, journal: Path | None = None) -> None:
        """Opens the output `name`. Its rows are stored in that file, or else in `journal`."""
        self.name = name
        self._path = journal or Path(name).expanduser()
        self.rows: dict[str, StoredRow] = {}
        self._has_waste = False
        self._synced_at = time.monotonic()
        with self._write_errors():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._is_file = self._path.is_file() or not self._path.exists()
            self._file = cleanup.enter_context(self._path.open("ab", buffering=0))
            if self.is_same_file(sys.stderr):  # Rows and log lines must share stderr's file position.
                self._file = cleanup.enter_context(os.fdopen(os.dup(sys.stderr.fileno()), "wb", buffering=0))
                self._is_file = False
            if self._is_file:
                self._lock()
                self._read_rows()

    def is_same_file(self, stream: TextIO) -> bool:
        """Tells whether the rows go to the same file as `stream`, unless that is /dev/null."""
        with suppress(OSError, ValueError, AttributeError):
            is_discarded = os.path.samestat(os.fstat(self._file.fileno()), Path(os.devnull).stat())
            return not is_discarded and os.path.sameopenfile(self._file.fileno(), stream.fileno())
        return False

    def append(self, row: dict[str, Any], text: Iterable[str]) -> None:
        with self._write_errors():
            start = self._file.seek(0, os.SEEK_END) if self._is_file else 0
            size = sum(_write_all(self._file, part.encode()) for part in text)
            if self._is_file and time.monotonic() - self._synced_at > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced_at = time.monotonic()
        self._record_row(row["id"], StoredRow.of(row, start, start + size))

    def forget(self, key: str) -> None:
        """Marks a row as stale. It stays in the file until `tidy`, so that a crash loses no answer."""
        del self.rows[key]
        self._has_waste = True

    def show(
        self, ids: Sequence[str], fate_of: Callable[[StoredRow], Fate], moved: Mapping[str, Any]
    ) -> None:
        """Brings a view of the rows up to date before a run, with `tidy`'s arguments. JSONL has no view."""

    def tidy(
        self, ids: Sequence[str], fate_of: Callable[[StoredRow], Fate], moved: Mapping[str, Any]
    ) -> None:
        """Rewrites the output file so that it has one row for each of `ids`, in their order.

        Other stored answers come first, unless `fate_of` says that they were replaced.
        `moved` has the new source of each row whose file has moved.
        """
        if not self._is_file:
            return
        current = set(ids)
        fates = {
            key: fate_of(row) for key, row in self.rows.items() if row.is_answered and key not in current
        }
        kept = [key for key, fate in fates.items() if fate != "replaced"]
        if kept:
            logger.warning("%s keeps %d rows whose lines are no longer in the input", self._path, len(kept))
        order = [*kept, *(key for key in ids if key in self.rows)]
        gone = {key for key in kept if fates[key] == "gone"}
        remarked = {key for key in order if key in moved or self.rows[key].is_gone != (key in gone)}
        with self._write_errors():
            os.fsync(self._file.fileno())
            if not (self._has_waste or remarked) and order == list(self.rows):
                return
            with self._path.open("rb") as old, files.replacing(self._path) as new:
                for key in order:
                    row = self.rows[key]
                    old.seek(row.start)
                    text = files.without_byte_order_mark(old.read(row.end - row.start)).strip()
                    text = _marked(text, key in gone, moved.get(key)) if key in remarked else text
                    new.write(text + b"\n")

    def _record_row(self, key: str, row: StoredRow) -> None:
        """Remembers a row under its id, in place of any earlier row with that id.

        A failed row does not replace an answer that was made from the same input files.
        """
        earlier = self.rows.get(key)
        self._has_waste |= earlier is not None
        if row.is_answered or not (earlier and earlier.is_answered and earlier.source == row.source):
            self.rows[key] = row

    def _lock(self) -> None:
        """Takes an exclusive lock on the output, and raises `ConfigError` if another run holds it."""
        with suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Another run may have replaced the file between our opening and our locking it.
            if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                return
        raise ConfigError(f"another run is writing {self.name}; wait for it")

    def _read_rows(self) -> None:
        """Reads the stored rows, and repairs what a crash leaves behind.

        A kill or a full disk tears the last row, and a power cut may leave zeros in place of any row.
        """
        end = 0
        raw = b"\n"
        with self._path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                start = end
                end = end + len(raw)
                before_zeros, zeros, content = raw.rpartition(b"\0")
                self._has_waste |= bool(zeros)
                if self._read_row(content, end):
                    continue
                remains = (before_zeros.partition(b"\0")[0] if zeros else content).strip()
                is_torn = bool(zeros) or not raw.endswith(b"\n")
                if not (is_torn and remains.startswith(_ROW_START[: len(remains)])) or (
                    zeros and not remains and content and not self.rows
                ):
                    raise ConfigError(
                        f"line {number} of {self._path} is not a row of hpu-mm's; give --output a new file"
                    )
                if not raw.endswith(b"\n"):
                    self._file.truncate(start)
                    return
        if not raw.endswith(b"\n"):
            _write_all(self._file, b"\n")

    def _read_row(self, content: bytes, end: int) -> bool:
        """Indexes one line of an earlier run's output, and returns whether it is a whole row or a blank line.

        `end` is the file offset at which the line ends. Empty `content`, which is what a zero-filled end of
        the file leaves, is not a blank line. A row in an unknown format raises `ConfigError`.
        """
        if not files.without_byte_order_mark(content).strip():
            return bool(content)
        try:
            row = json.loads(content)
            key = str(row["id"])
            require_known_format(self.name, row["format"], FORMAT)
        except ConfigError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError):
            return False
        self._record_row(key, StoredRow.of(row, end - len(content), end))
        return True

    @contextmanager
    def _write_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise ConfigError(
                f"{self.name} cannot be written: {error.strerror}; fix that and run again"
            ) from error


def _marked(text: bytes, is_gone: bool, source: Any) -> bytes:
    """Returns a row's text with its `gone` flag set or cleared, and with its new `source` if it moved."""
    row = {key: value for key, value in json.loads(text).items() if key != "gone"}
    row |= {"source": source} if source else {}
    return json.dumps(row | {"gone": True} if is_gone else row).encode()


def _write_all(file: BinaryIO, content: bytes) -> int:
    """Writes all of `content` to an unbuffered file, so that nothing is left to fail when it closes."""
    view = memoryview(content)
    while view:
        view = view[file.write(view) :]
    return len(content)
