"""Adds up the statistics of several engines, and those of the processes that one engine has had."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

Stats = dict[str, Any]

_GAUGE_SUFFIXES = ("running", "waiting", "_blocks_total", "_blocks_free", "_bytes")


def summed(parts: Iterable[Mapping[str, Any]]) -> Stats:
    """Returns the sums of the counts, the highest of the peaks, and the means of the shares of padding."""
    return {key: _combined(key, values) for key, values in _by_key(parts).items()}


def without_process(stats: Mapping[str, Any]) -> Stats:
    """Returns what remains of an engine's statistics once its process is gone: the totals, and zeros."""
    return {key: 0 if key.endswith(_GAUGE_SUFFIXES) else value for key, value in stats.items()}


def _combined(key: str, values: Sequence[Any]) -> Any:
    if key == "buckets":
        return _summed_buckets(entry for entries in values for entry in entries)
    if key.startswith("peak_"):
        return max(values)
    match values[0]:
        case dict():
            return summed(values)
        case list():
            return [item for items in values for item in items]
        case float():
            return fmean(values)
    return sum(values)


def _summed_buckets(entries: Iterable[Stats]) -> list[Stats]:
    """Returns one entry for each bucket, with the most used bucket first."""
    alike = defaultdict(list)
    for entry in entries:
        alike[entry["phase"], tuple(entry["shape"])].append(entry)
    totals = (
        group[0] | summed({"hits": entry["hits"], "padding": entry["padding"]} for entry in group)
        for group in alike.values()
    )
    return sorted(totals, key=lambda entry: -entry["hits"])


def _by_key(parts: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    values = defaultdict(list)
    for part in parts:
        for key, value in part.items():
            values[key].append(value)
    return values
