"""This module reads a QA card's dataset into labels, each of which is a question with its expected answer."""

import difflib
import hashlib
import json
import logging
import math
import os
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from hpu_mm.errors import ConfigError
from hpu_mm.qa.labels.cells import LabelTypes
from hpu_mm.qa.labels.matching import normalized
from hpu_mm.qa.labels.records import BadLineError, Record, read_records
from hpu_mm.utils.files import sha256_of
from hpu_mm.utils.nesting import nesting_depth
from hpu_mm.utils.page_ranges import PageRanges
from hpu_mm.utils.validation import brief, is_number

logger = logging.getLogger(__name__)

_KEYS = ("prompt", "expected", "file", "files", "page", "pages", "id")
# Other tools name a line's media with these keys. Ignoring one would ask the question without its picture.
_OTHER_NAMES_OF_FILE = ("image", "images", "image_path", "path", "filename", "file_name", "file_path", "pdf")
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Dataset:
    """A dataset names a label file, and the options of the `generate` job that the labels measure."""

    path: Path
    prompt: str | None = None  # A line without a prompt of its own gets this one.
    system: str | None = None
    schema: dict[str, Any] | None = None
    max_tokens: int | None = None  # Without a limit, an answer may fill the context.
    folder: Path | None = None  # The lines name their files relative to this, or else to the label file.


@dataclass(frozen=True)
class Label:
    """A label is one line of a dataset: a question about some files, and the answer that is expected."""

    line: int
    prompt: str
    expected: Any
    names: tuple[str, ...] = ()  # These are the files as the line names them, and `paths` is where they are.
    paths: tuple[Path, ...] = ()
    pages: str | None = None
    id: str | None = None
    key: str = ""  # This fingerprint pairs the label with itself in another run.


def read_labels(dataset: Dataset) -> tuple[list[Label], list[str]]:
    """Returns a dataset's labels and any notices about them. A mistake raises `ConfigError` with its line."""
    reader = _LabelReader(dataset)
    try:
        labels = list(map(reader.label, read_records(dataset.path)))
    except BadLineError as error:
        raise ConfigError(f"dataset {dataset.path}, line {error.args[0]}: {error.args[1]}") from None
    if not labels:
        raise ConfigError(f"dataset {dataset.path} has no labels; add a line with prompt and expected")
    notices = []
    if missing := [(label, path) for label in labels for path in label.paths if not os.path.isfile(path)]:  # noqa: PTH113
        label, path = missing[0]
        count = len({label.line for label, _ in missing})
        cause = f"dataset {dataset.path}, line {label.line}: there is no file {path}"
        if count == len(labels):
            raise ConfigError(
                f"{cause}; name files relative to the dataset, or give the card their folder as input"
            )
        notices.append(f"{cause}; lines that lack a file, and so count as misses: {count}")
        logger.warning("%s", notices[-1])  # A long run is better stopped now than read about at its end.
    if reader.ignored:
        notices.append(f"the dataset's {', '.join(map(brief, reader.ignored))} is not read")
    if repeats := len(labels) - len(reader.fingerprints):
        notices.append(f"lines of the dataset that repeat another, and so count twice: {repeats}")
    return labels, notices


class _LabelReader:
    """This class turns the records of one label file into labels."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._listing = cache(_listing)
        self._digest = cache(_digest)
        self.ignored: dict[str, None] = {}  # These are the keys or columns that mean nothing here, in order.
        self.fingerprints: Counter[str] = Counter()

    def label(self, record: Record) -> Label:
        try:
            if nesting_depth(record.values) > _MAX_DEPTH:
                raise ValueError(f"the line is nested more than {_MAX_DEPTH} levels deep; flatten it")
            return self._label(record._replace(values=_composed(record.values)))
        except ValueError as error:
            raise BadLineError(record.line, str(error)) from None

    def _label(self, record: Record) -> Label:
        types = LabelTypes(self._dataset.schema, record.delimiter)
        given = self._known(types.line_of(record.values) if record.delimiter else record.values)
        if given.get("expected") in (None, {}):
            raise ValueError("the line has no expected answer; add one under expected, or remove the line")
        own_prompt = _text(given, "prompt")
        if not (prompt := own_prompt or self._dataset.prompt):
            raise ValueError("the line has no prompt; add one, or give the QA card a prompt for all lines")
        names = _names(_either(given, "file", "files"), record.delimiter)
        if (pages := _either(given, "page", "pages")) is not None:
            if len(names) != 1:
                raise ValueError("pages are chosen from one file; name exactly one, or leave the pages out")
            pages = str(PageRanges.parse(_whole(pages)))
        paths = tuple(map(self._locate, names))
        expected = types.typed(given["expected"])
        label = Label(record.line, prompt, expected, names, paths, pages, _text(given, "id"))
        return replace(label, key=self._key(label, label.id or own_prompt))

    def _known(self, values: dict[str, Any]) -> dict[str, Any]:
        """Returns the values that a line gives for `_KEYS`, and takes note of its other keys."""
        given = {name.strip().lower(): value for name, value in values.items()}
        if len(given) < len(values):
            raise ValueError("a key appears twice, in different case; keep one")
        for key in [key for key in given if key not in _KEYS]:
            _require_not_misspelt(key, given)
            self.ignored[key] = None
        return {key: value for key, value in given.items() if value is not None}

    def _locate(self, name: str) -> Path:
        """Returns a file's path. Where the exact name is absent, case and Unicode form do not count."""
        path = self._dataset.folder or self._dataset.path.parent
        for part in Path(os.path.expanduser(name)).parts:  # noqa: PTH111 - Unlike Path's, these never raise.
            is_there = os.path.lexists(path / part)
            alike = [] if is_there else self._listing(path).get(_folded(part), [])
            path /= alike[0] if len(alike) == 1 else part
        return path

    def _key(self, label: Label, question: str | None) -> str:
        """Returns a fingerprint of a label's question, its files' content and its expected answer.

        The card's prompt is no part of it, and an id stands in for the line's own, so that two runs with
        different prompts can be compared.
        """
        contents = [self._digest(path) or name for name, path in zip(label.names, label.paths, strict=True)]
        text = json.dumps([question, contents, label.pages, _canonical(label.expected)], sort_keys=True)
        fingerprint = hashlib.sha256(text.encode()).hexdigest()[:16]
        self.fingerprints[fingerprint] += 1
        return f"{fingerprint}-{self.fingerprints[fingerprint]}"


def _require_not_misspelt(key: str, given: dict[str, Any]) -> None:
    """Raises if an unknown key seems to stand for a known one that the line lacks."""
    if key == "system":
        raise ValueError("a line takes no system message; give the QA card one for all lines")
    present = {known.removesuffix("s") for known in given}
    absent = [known for known in _KEYS if known.removesuffix("s") not in present and known != "id"]
    meant = "file" if key in _OTHER_NAMES_OF_FILE else key
    if close := difflib.get_close_matches(meant, absent, n=1, cutoff=0.75):
        raise ValueError(f"unknown key {brief(key)}; did you mean {close[0]}?")


def _either(given: dict[str, Any], one: str, several: str) -> Any:
    if one in given and several in given:
        raise ValueError(f"the line has both {one} and {several}; keep one")
    return given.get(one, given.get(several))


def _text(given: dict[str, Any], key: str) -> str | None:
    value = given.get(key, "")
    if not (isinstance(value, str) or is_number(value)):
        raise ValueError(f"{key} must be text, not {brief(value)}")
    return str(value).strip() or None


def _names(listed: Any, delimiter: str | None) -> tuple[str, ...]:
    """Returns a line's file names, with forward slashes. A table's cell has one name on each of its lines."""
    if isinstance(listed, str):
        listed = listed.split("\n") if delimiter else [listed]
    if not isinstance(listed, list | None) or not all(isinstance(x, str) and x.strip() for x in listed or ()):
        raise ValueError(f"a file must be a path, and files a list of paths, not {brief(listed)}")
    if remote := [name for name in listed or () if "://" in name]:
        raise ValueError(
            f"{brief(remote[0])} is a URL; download the file, so that every run sees the same one"
        )
    return tuple(name.strip().replace("\\", "/") for name in listed or ())


def _whole(pages: Any) -> Any:
    """Turns a page that a spreadsheet or a data frame wrote as 2.0 into 2."""
    return str(pages).removesuffix(".0") if isinstance(pages, float | str) else pages


def _composed(value: Any) -> Any:
    """Returns JSON data with its accents composed (NFC). It refuses the numbers that JSON cannot hold."""
    if isinstance(value, dict):
        return {_composed(key): _composed(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_composed, value))
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a number that an answer can have; write null for an absent value")
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def _canonical(expected: Any) -> Any:
    """Returns one spelling for the labels that differ only in what the comparison of answers ignores."""
    if isinstance(expected, dict):
        return {key: _canonical(inner) for key, inner in expected.items()}
    if isinstance(expected, list):
        return list(map(_canonical, expected))
    if isinstance(expected, float) and expected.is_integer():
        return int(expected)
    return normalized(expected) if isinstance(expected, str) else expected


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _listing(folder: Path) -> dict[str, list[str]]:
    """Returns the names in a folder, grouped by their spelling without case and Unicode form."""
    names: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        for path in folder.iterdir():
            spelling = os.fsencode(path.name).decode(errors="replace")  # The locale need not be UTF-8.
            names.setdefault(_folded(spelling), []).append(path.name)
    return names


def _digest(path: Path) -> str | None:
    with suppress(OSError, ValueError):  # The label's request will say why the file is unreadable.
        if path.is_file():
            with path.open("rb") as file:
                return sha256_of(file).hex()
    return None
