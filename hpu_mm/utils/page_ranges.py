"""Parses a choice of pages, such as "2-11,15", in the forms that people type into a print dialog."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from hpu_mm.errors import RequestError
from hpu_mm.utils.validation import brief, is_integer

MAX_PAGES = 10_000  # Pages can be chosen from a document of at most this many.
_MAX_CHARS = 2**16  # This is enough to list every one of those pages.
_OPEN_END = MAX_PAGES + 1  # This is the last page of a range such as "5-".
# Word processors turn a hyphen into a dash or a minus sign, and East Asian keyboards write a tilde.
_DASH = re.compile(r" ?(?:[-\u2010-\u2015\u2212~\u301c]{1,2}|\.\.|\bto\b) ?")
_SEPARATOR = re.compile(r"[ ,;\u060c\u3001]+")
_RANGE = re.compile(r"(\d{1,9})(?:(-)(\d{1,9}|end)?)?")


@dataclass(frozen=True)
class PageRanges:
    """Page ranges are a set of page numbers from 1. They yield each page once, in the document's order."""

    ranges: tuple[tuple[int, int], ...]  # the first and last page of each, sorted, with gaps between them

    @classmethod
    def parse(cls, given: Any, name: str = "pages") -> "PageRanges":
        """Reads a text such as "2-11,15" or "5-", a number, or a list of numbers. Errors call it `name`."""
        numbers = [given] if is_integer(given) else given
        if isinstance(numbers, str | list | tuple | range) and len(numbers) > _MAX_CHARS:
            raise RequestError(f"{name} is longer than {_MAX_CHARS:,}; write it with ranges, such as 2-11")
        if isinstance(given, str):
            ranges = _typed_ranges(given)
        elif isinstance(numbers, list | tuple | range) and all(map(is_integer, numbers)):
            ranges = [(int(number), int(number)) for number in numbers]
        else:
            ranges = []
        if not ranges:
            raise RequestError(f"{name} must be page numbers and ranges such as 2-11,15, not {brief(given)}")
        for first, last in ranges:
            if not 1 <= first <= MAX_PAGES or (last or 0) > MAX_PAGES:
                raise RequestError(f"{name} has a page outside 1 to {MAX_PAGES:,}; the first page is 1")
            if last is not None and last < first:
                raise RequestError(f"{name} has the range {first}-{last}; write its lower page first")
        return cls(_merged((first, last or _OPEN_END) for first, last in ranges))

    def within(self, count: int) -> "PageRanges":
        """Returns the pages that a document of `count` pages has, which may be none."""
        return PageRanges(tuple((first, min(last, count)) for first, last in self.ranges if first <= count))

    def exceeds(self, count: int) -> bool:
        """Tells whether a page past `count` is asked for. An open range asks only for its first page."""
        first, last = self.ranges[-1]
        return (first if last == _OPEN_END else last) > count

    def __iter__(self) -> Iterator[int]:
        return (page for first, last in self.ranges for page in range(first, last + 1))

    def __contains__(self, page: int) -> bool:
        return any(first <= page <= last for first, last in self.ranges)

    def __len__(self) -> int:
        return sum(last - first + 1 for first, last in self.ranges)

    def __str__(self) -> str:
        return ",".join(
            str(first) if first == last else f"{first}-{'' if last == _OPEN_END else last}"
            for first, last in self.ranges
        )


ALL_PAGES = PageRanges(((1, _OPEN_END),))


def _typed_ranges(text: str) -> list[tuple[int, int | None]]:
    """Returns each range's first and last page, or nothing if the text has anything but ranges."""
    plain = " ".join(unicodedata.normalize("NFKC", text).lower().split()).strip("[]'\"")
    ranges: list[tuple[int, int | None]] = []
    for word in filter(None, _SEPARATOR.split(_DASH.sub("-", "1-" if plain == "all" else plain))):
        if not (match := _RANGE.fullmatch(word)):
            return []
        first, dash, last = match.groups()
        ranges.append((int(first), None if dash and last in (None, "end") else int(last or first)))
    return ranges


def _merged(ranges: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return tuple(merged)
