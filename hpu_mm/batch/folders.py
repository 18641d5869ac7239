"""Turns listed files into a batch, with one request for each file or for each of its pages."""

import json
import logging
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hpu_mm.batch.files import Fate, Line, StoredRow, key_of
from hpu_mm.batch.listing import ListedFile, Listing
from hpu_mm.batch.questions import Json, Question
from hpu_mm.config import EngineConfig
from hpu_mm.config.flags import with_flag_names
from hpu_mm.errors import ConfigError, RequestError
from hpu_mm.inputs.questions import cause_of, media_part
from hpu_mm.multimodal.documents import count_pages
from hpu_mm.multimodal.pools import MAX_PARALLEL_JOBS
from hpu_mm.utils.files import sha256_of
from hpu_mm.utils.numbers import cdiv
from hpu_mm.utils.page_ranges import ALL_PAGES, PageRanges
from hpu_mm.utils.progress import Progress

logger = logging.getLogger(__name__)

_FILES_PER_JOB = 32  # One process counts the pages of this many PDFs, as starting it takes far longer.


class _File(NamedTuple):
    """A file holds what one pass over a listed file has found. No line reads the whole file again."""

    listed: ListedFile
    place: str  # its path, with the folder resolved
    sha256: str  # This is empty if the file cannot be read.
    num_pages: int | RequestError | None  # This is None for a video or a recording, or if nothing needs it.


class _Item(NamedTuple):
    """An item is what one line asks about: a whole file, some of its pages, or one page."""

    file: _File
    pages: PageRanges | None = None  # None stands for the whole file.
    page: int | None = None  # the row's `page`, which only a run by page has


class FolderInput:
    """A folder input yields one batch line for each file, or with `per_page` for each page.

    A line's id hashes the file's name, its content and the request, so any change makes the line run again.
    """

    def __init__(
        self,
        listing: Listing,
        question: Question,
        config: EngineConfig,
        pages: PageRanges | None = None,
        per_page: bool = False,
    ) -> None:
        """Hashes the files and counts their pages. A file gives those of `pages` that it has."""
        self.question = question
        self.per_page = per_page
        self.has_pictures = any(file.kind == "image" for file in listing.files)
        self._root = listing.root
        files = _read_files(listing.files, config, counts_pages=per_page or pages is not None)
        self._files = {file.place: file for file in files}
        self._items = [item for file in files for item in _items_of(file, pages or ALL_PAGES, per_page)]
        if pages:
            _report_short_files(files, pages, has_items=bool(self._items))
        self._ids = [self._ids_of(item) for item in self._items]
        self._indices: dict[str, dict[int | None, int]] = {place: {} for place in self._files}
        for index, item in enumerate(self._items):
            self._indices[item.file.place][item.page] = index
        self._has_early_rows = False  # True if a file has a row from the first releases (no `made_by`)

    def __iter__(self) -> Iterator[Line]:
        for number, (item, (key, former_key)) in enumerate(zip(self._items, self._ids, strict=True), 1):
            file = item.file
            part = media_part(str(file.listed.path.absolute()), file.listed.kind, item.pages)
            fault = str(file.num_pages) if isinstance(file.num_pages, RequestError) else None
            content = self._entry(item, self.question.request(part))
            yield Line(key, number, content, former_key, item.page, fault)

    def match(self, rows: Mapping[str, StoredRow]) -> None:
        """Gives a line a path-specific id if an equal file in another folder has a row under the same id."""
        self._report_undescribed(rows)
        hash_of = cache(_content_hash)
        for index, ((file, *_), (key, former_key)) in enumerate(zip(self._items, self._ids, strict=True)):
            stored = [rows[known] for known in (key, former_key or "") if known in rows]
            self._has_early_rows |= any(row.made_by is None for row in stored)
            other = rows[key].source.get("path") if key in rows else None
            is_twin = other not in (None, file.place) and hash_of(Path(str(other))) == file.sha256
            path_id = f"{key_of(key.encode() + os.fsencode(file.place))}_1"
            if is_twin or path_id in rows:
                self._ids[index] = path_id, None

    def place_of(self, line: Line) -> str:
        name = self._items[line.number - 1].file.listed.name
        return f"{name}, page {line.page}" if line.page else name

    def source_of(self, line: Line, entry: Mapping[str, Any]) -> Json:
        """Returns a row's `source`: the file's path, hash and chosen pages, and the request's options."""
        file, pages, page = self._items[line.number - 1]
        chosen = {"page": page} if page else {"pages": str(pages)} if pages else {}
        return {"path": file.place, "sha256": file.sha256, **chosen, "options": self.question.options}

    def extra_fields(self, reply: Any) -> Json:
        return self.question.fields(reply)

    def fate_of(self, row: StoredRow, names: Container[str], answered: Container[str]) -> Fate:
        """Decides whether a stored answer whose id matches no current line is "kept", "gone" or "replaced".

        It is "replaced" only if the file at the same path has new content or a newer answer, and "gone" if no
        file is there. A row from the first releases (it has no `made_by`) records no path. It may belong to
        any folder, and so stays as it is unless other such rows match this folder.
        """
        if not isinstance(path := row.source.get("path"), str):
            if not self._has_early_rows:
                return "gone" if row.is_gone else "kept"
            return "kept" if row.name not in names and os.path.exists(self._root / row.name) else "gone"  # noqa: PTH110
        if path not in self._files:
            return "kept" if os.path.exists(path) else "gone"  # noqa: PTH110
        if self._files[path].sha256 not in ("", row.source.get("sha256")):
            return "replaced"
        # An old answer is kept until it has a new one, so a prompt that only fails loses nothing.
        successors = [self._ids[index][0] for index in self._successors(row, self._indices[path])]
        return "replaced" if successors and all(key in answered for key in successors) else "kept"

    def in_page_order(self, ids: Sequence[str], rows: Mapping[str, StoredRow]) -> list[str]:
        """Returns the lines' `ids`, with the stored rows of the files' other pages in their places.

        Runs over several ranges of pages thus add up to the output of a single run.
        """
        rank = {place: index for index, place in enumerate(self._files)}
        order = {
            key: (rank[item.file.place], item.page or 0) for key, item in zip(ids, self._items, strict=True)
        }
        for key, row in rows.items():
            file = self._files.get(str(row.source.get("path")))
            is_valid = file and row.source.get("sha256") == file.sha256
            if file and is_valid and row.page and not self._successors(row, self._indices[file.place]):
                order[key] = rank[file.place], row.page
        return sorted(order, key=order.__getitem__)

    def _report_undescribed(self, rows: Mapping[str, StoredRow]) -> None:
        """Says why rows run again whose command is this run's, but whose model saw no descriptions."""
        options = json.loads(json.dumps(self.question.options))
        ours = (row for row in rows.values() if row.is_answered and row.source.get("path") in self._files)
        if options.pop("shows_descriptions", False) and any(x.source.get("options") == options for x in ours):
            logger.warning("Some rows were made without the schema's descriptions, and are answered again")

    def _successors(self, row: StoredRow, indices: Mapping[int | None, int]) -> list[int]:
        """Returns the lines whose answers take the place of a stored row. `indices` are its file's lines."""
        if row.page is None:
            return list(indices.values())
        if None not in indices:
            return [indices[row.page]] if row.page in indices else []
        pages = self._items[indices[None]].pages
        return [indices[None]] if pages is None or row.page in pages else []

    def _ids_of(self, item: _Item) -> tuple[str, str | None]:
        """Returns an item's id, and its id in the first releases' rows if that differs."""
        part = media_part(item.file.sha256, item.file.listed.kind, item.pages)
        former = self.question.former_request(part)
        key = f"{key_of(self._entry(item, self.question.request(part)))}_1"
        return key, f"{key_of(self._entry(item, former))}_1" if former else None

    def _entry(self, item: _Item, request: Json) -> bytes:
        # A file whose pages cannot be counted must not share the id of an answer about the whole file.
        is_uncounted = isinstance(item.file.num_pages, RequestError)
        page = {"page": item.page} if item.page or is_uncounted else {}
        return json.dumps({"custom_id": item.file.listed.name, **page, **request}).encode()


def naming_flags(error: Exception) -> Exception:
    """Returns an error whose advice names the command's flags, and not a request's parts or the settings."""
    if not isinstance(error, RequestError):
        return error
    advice = "ask about each page with --per-page, choose fewer with --pages"
    named = copy(error)
    named.args = (with_flag_names(cause_of(error, advice)),)
    return named


def _items_of(file: _File, wanted: PageRanges, per_page: bool) -> list[_Item]:
    if not isinstance(file.num_pages, int):
        return [_Item(file)]
    pages = wanted.within(file.num_pages)
    if per_page:
        return [_Item(file, PageRanges(((page, page),)), page) for page in pages]
    return [_Item(file, pages if len(pages) < file.num_pages else None)] if pages else []


def _report_short_files(files: Sequence[_File], pages: PageRanges, has_items: bool) -> None:
    """Warns of the files that have none of `pages`, and raises if that leaves nothing to ask about."""
    counts = {file.listed.name: file.num_pages for file in files if isinstance(file.num_pages, int)}
    if not has_items:
        longest = max(counts, key=counts.__getitem__)
        raise ConfigError(f"--pages {pages} chooses nothing, as {longest} ends at page {counts[longest]}")
    if left_out := [name for name, count in counts.items() if not pages.within(count)]:
        logger.warning(
            "%d files have none of --pages %s, and get no row, such as %s", len(left_out), pages, left_out[0]
        )
    if counts and pages.exceeds(most := max(counts.values())):
        logger.warning("--pages %s goes past page %d, which is the last of any file", pages, most)


def _read_files(listed: Sequence[ListedFile], config: EngineConfig, counts_pages: bool) -> list[_File]:
    """Hashes the files in parallel, and counts their pages if the run needs that."""

    def read(group: Sequence[ListedFile]) -> list[_File]:
        paged = [file.path for file in group if counts_pages and file.kind not in ("video", "audio")]
        counts = dict(zip(paged, count_pages(paged, config), strict=True))
        return [_File(x, _place(x.path), _content_hash(x.path), counts.get(x.path)) for x in group]

    size = min(_FILES_PER_JOB, cdiv(len(listed), MAX_PARALLEL_JOBS))
    groups = [listed[start : start + size] for start in range(0, len(listed), size)]
    files: list[_File] = []
    with (
        Progress("Reading", len(listed), "file", delay=1) as progress,
        ThreadPoolExecutor(MAX_PARALLEL_JOBS) as pool,
    ):
        try:
            for file in (file for group in pool.map(read, groups) for file in group):
                files.append(file)
                progress.advance()
        finally:
            pool.shutdown(cancel_futures=True)
    return files


def _place(path: Path) -> str:
    """Returns a file's path with its folder resolved. A file that is itself a link keeps its name."""
    return str(path.parent.resolve() / path.name)


def _content_hash(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:  # The file's row will say why it is unreadable.
        return sha256_of(file).hex()
    return ""
