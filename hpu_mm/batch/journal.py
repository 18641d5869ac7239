"""Keeps the rows of a folder run in a journal, when the output is a view of them such as a CSV file.

The journal is the folder `OUTPUT.journal`. Its `rows.jsonl` is an ordinary batch output, which alone decides
what a rerun answers. The view is written from it before and after each run, and is never read back.
"""

import json
import logging
import os
import shlex
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hpu_mm.batch.files import BatchOutput, Fate, StoredRow
from hpu_mm.batch.questions import Question
from hpu_mm.errors import ConfigError
from hpu_mm.utils import files

logger = logging.getLogger(__name__)

State = Literal["current", "gone", "changed", "outdated"]  # An outdated row answers other options.


class Entry(NamedTuple):
    """An entry is a row of the journal as a view shows it."""

    row: StoredRow
    path: str  # where the row's file is now
    state: State


def journal_of(output: str | Path) -> Path:
    """Returns the folder that holds an output's journal. It lies beside the file that a link leads to."""
    return Path(f"{os.path.realpath(os.path.expanduser(output))}.journal")  # noqa: PTH111


class JournaledOutput(BatchOutput, ABC):
    """A journaled output stores rows in the journal, and a subclass writes the user's file from them.

    Deleting the user's file starts over.
    """

    mixes_models = False  # A view does not show which model made each row.

    def __init__(self, name: str, question: Question, cleanup: ExitStack) -> None:
        self.name = name
        self._options = json.loads(json.dumps(question.options))
        self._journal = journal_of(name)
        self._view = self._journal.with_suffix("")
        self._hashes: dict[str, str] = {}
        record = self._journal / "rows.jsonl"
        with self._write_errors():
            if self._view.exists() and not (self._view.is_file() and os.access(self._view, os.W_OK)):
                raise ConfigError(f"{name} is not a file that can be written; give --output another path")
            if self._has_content() and not record.exists():
                raise ConfigError(
                    f"{name} has no journal, so hpu-mm cannot tell what it holds, and leaves it alone; give "
                    f"--output a new file, or put the folder {self._journal.name} back beside it"
                )
        super().__init__(name, cleanup, record)
        with self._write_errors():
            self._require_unedited()
            for draft in self._journal.glob(f"{files.DRAFT_PREFIX}*"):  # A killed run leaves these.
                shutil.rmtree(draft)

    def show(
        self, ids: Sequence[str], fate_of: Callable[[StoredRow], Fate], moved: Mapping[str, Any]
    ) -> None:
        # The run is about to try the failed rows again, and will add their new rows.
        entries = [entry for entry in self._entries(ids, fate_of, moved) if entry.row.is_answered]
        with self._write_errors():
            self._require_unedited()
            self._write_view(entries, is_complete=False)

    def tidy(
        self, ids: Sequence[str], fate_of: Callable[[StoredRow], Fate], moved: Mapping[str, Any]
    ) -> None:
        """Writes the view, and only then tidies the journal, since that moves its rows and ends its lock."""
        entries = self._entries(ids, fate_of, moved)
        with self._write_errors():
            os.fsync(self._file.fileno())
            self._require_unedited()
            self._write_view(entries, is_complete=True)
        super().tidy(ids, fate_of, moved)

    @abstractmethod
    def _is_unedited(self) -> bool:
        """Tells whether the user's file, which is not empty, holds only what an earlier run wrote."""

    @abstractmethod
    def _write_view(self, entries: Sequence[Entry], is_complete: bool) -> None:
        """Replaces the user's file with one that shows `entries`."""

    def _has_content(self) -> bool:
        return self._view.exists() and self._view.stat().st_size > 0

    def _require_unedited(self) -> None:
        if not self._has_content() or self._is_unedited():
            return
        aside = self._view
        while aside.exists():
            aside = aside.with_stem(f"{aside.stem}-edited")
        old, new = shlex.quote(str(self._view)), shlex.quote(str(aside))
        raise ConfigError(
            f"{self.name} was edited or saved by another program, so hpu-mm leaves it alone. To keep it and "
            f"lose no answer, run `mv -n {old} {new} && touch {old}` and then this command again. To start "
            "over, delete it"
        )

    def _read_rows(self) -> None:
        super()._read_rows()  # This call refuses a journal that holds anything else than rows.
        if self.rows and not self._view.exists():
            logger.warning("%s is gone, so the run starts over, and empties its journal", self.name)
            self._file.truncate(0)
            os.fsync(self._file.fileno())
            self.rows.clear()

    def _contents(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, dict[str, Any]]]:
        """Yields each entry with its whole row, of which only one is in memory at a time."""
        with self._path.open("rb") as file:
            for entry in entries:
                file.seek(entry.row.start)
                yield entry, json.loads(file.read(entry.row.end - entry.row.start))

    def _entries(
        self, ids: Sequence[str], fate_of: Callable[[StoredRow], Fate], moved: Mapping[str, Any]
    ) -> list[Entry]:
        """Returns the rows that `tidy` keeps, by file and page. Files that the input lacks come first."""
        listed = [
            Entry(row, moved.get(key, row.source)["path"], self._state_by_options(row))
            for key in ids
            if (row := self.rows.get(key))
        ]
        paths = dict.fromkeys(entry.path for entry in listed)
        others = []
        keys = set(ids)
        for key, row in self.rows.items():
            if key not in keys and row.is_answered and (fate := fate_of(row)) != "replaced":
                path = row.source["path"]
                # If the run has rows for this file, it asks something else, which has no answer yet.
                state = "outdated" if path in paths else "gone" if fate == "gone" else self._state_of(row)
                others.append(Entry(row, path, state))
        other_paths = sorted({entry.path for entry in others} - paths.keys(), key=Path)
        ranks = {path: rank for rank, path in enumerate([*other_paths, *paths])}
        return sorted([*others, *listed], key=lambda entry: (ranks[entry.path], entry.row.page or 0))

    def _state_of(self, row: StoredRow) -> State:
        """Tells whether a row that this run does not ask for, such as one of another folder, still holds."""
        if (path := row.source["path"]) not in self._hashes:
            self._hashes[path] = row.source["sha256"]  # A file that cannot be read is not known to differ.
            with suppress(OSError), Path(path).open("rb") as file:
                self._hashes[path] = files.sha256_of(file).hex()
        return self._state_by_options(row) if self._hashes[path] == row.source["sha256"] else "changed"

    def _state_by_options(self, row: StoredRow) -> State:
        return "current" if row.source["options"] == self._options else "outdated"
