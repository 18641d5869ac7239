"""This module compares two measured accuracies item by item, from the results that `hpu-mm qa` stored."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from hpu_mm.errors import ConfigError
from hpu_mm.qa.labels import inference
from hpu_mm.qa.labels.accuracy import Share
from hpu_mm.utils import files
from hpu_mm.utils.stored_files import require_known_format

RESULTS_FORMAT = 1  # This is the version of the JSON and JUnit reports' format.


class _Item(BaseModel):
    key: str
    line: int
    correct: bool
    fields: dict[str, bool]


class _Miss(BaseModel):
    line: int
    id: str | None
    file: str | None
    pages: str | None
    prompt: str
    expected: Any
    answer: str | None
    error: str | None
    cut_off: bool
    wrong_fields: list[str]


class _Labels(BaseModel):
    items: list[_Item]
    misses: list[_Miss]


class _Check(BaseModel):
    name: str
    labels: _Labels | None = None


class _Card(BaseModel):
    card: str
    checks: list[_Check]


class _Versioned(BaseModel):
    format: int


class _Results(_Versioned):
    cards: list[_Card]


@dataclass(frozen=True)
class Measurement:
    """A measurement is one stored run of a dataset, by one QA card's base model or one of its adapters."""

    path: str
    card: str
    adapter: str | None
    items: dict[str, _Item]  # by key
    misses: dict[str, _Miss]  # by key

    @property
    def name(self) -> str:
        return f"{self.card} ({self.adapter})" if self.adapter else self.card


def read_measurements(path: str) -> list[Measurement]:
    """Returns the measurements in a file of QA results, and raises `ConfigError` if it has none."""
    text = files.read_text(path, "results")
    try:
        content = json.loads(text)
        require_known_format(path, _Versioned.model_validate(content).format, RESULTS_FORMAT)
        cards = _Results.model_validate(content).cards
    except (json.JSONDecodeError, RecursionError, ValidationError):
        raise ConfigError(f"{path} does not hold QA results; write them with hpu-mm qa --results") from None
    found = []
    for card in cards:
        for check in card.checks:
            if check.labels:
                items = {item.key: item for item in check.labels.items}
                missed = (key for key, item in items.items() if not item.correct)
                adapter = check.name.partition(" ")[2][1:-1] or None
                misses = dict(zip(missed, check.labels.misses, strict=False))
                found.append(Measurement(path, card.card, adapter, items, misses))
    if not found:
        raise ConfigError(
            f"{path} has no accuracy on a dataset; give the QA card a dataset, and run it again"
        )
    return found


class Difference(NamedTuple):
    """A difference compares two runs on the same items, or on one field of them."""

    before: Share
    after: Share
    gained: int  # This many items are right only after.
    lost: int  # This many items are right only before.

    @classmethod
    def of(cls, verdicts: Sequence[tuple[bool, bool]]) -> "Difference":
        """Counts the verdicts, which say for each item whether it was right before and after."""
        before, after = (Share(sum(side), len(verdicts)) for side in zip(*verdicts, strict=True))
        return cls(before, after, verdicts.count((False, True)), verdicts.count((True, False)))

    @property
    def change(self) -> float:
        return (self.gained - self.lost) / self.before.total

    @property
    def interval(self) -> tuple[float, float]:
        return inference.difference_interval(self.gained, self.lost, self.before.total)

    @property
    def p_value(self) -> float:
        return inference.mcnemar_p_value(self.gained, self.lost)

    @property
    def is_significant(self) -> bool:
        return self.p_value < 1 - inference.CONFIDENCE

    @property
    def items_needed(self) -> int | None:
        return inference.items_needed(self.gained, self.lost, self.before.total)

    @property
    def verdict(self) -> str:
        """Says in plain words whether the set tells the two runs apart, and what size of set would."""
        total = self.before.total
        subject = f"This set of {total:,} items"
        test = f"McNemar's exact test gives p = {self.p_value:.2g}"
        if self.is_significant:
            better = "better" if self.change > 0 else "worse"
            return f"{subject} is large enough to tell the two apart: after is {better} than before ({test})."
        if needed := self.items_needed:
            return (
                f"{subject} is not large enough to tell the two apart ({test}). "
                f"A difference of this size takes about {needed:,} items."
            )
        for_one_point = inference.items_needed(self.gained + total / 100, self.lost, total)
        return (
            f"{subject} cannot tell the two apart, as they score the same. "
            f"It does not rule out a difference of up to {100 * self.interval[1]:.1f} points. "
            f"A difference of one point takes about {for_one_point:,} items."
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "before": self.before.as_json(),
            "after": self.after.as_json(),
            "difference": self.change,
            "interval": list(self.interval),
            "gained": self.gained,
            "lost": self.lost,
            "p_value": self.p_value,
            "significant": self.is_significant,
            "items_needed": self.items_needed,
        }


class Comparison:
    """A comparison pairs the items of two measurements that have the same question, files and label."""

    def __init__(self, before: Measurement, after: Measurement) -> None:
        """Raises `ConfigError` if the two measurements have no item in common."""
        self.before = before
        self.after = after
        self._pairs = [(before.items[key], item) for key, item in after.items.items() if key in before.items]
        if not self._pairs:
            raise ConfigError(
                f"{before.path} and {after.path} ran on different labels, with no item in common; "
                "run both on one dataset"
            )
        self.overall = Difference.of([(old.correct, new.correct) for old, new in self._pairs])
        verdicts: dict[str, list[tuple[bool, bool]]] = {}
        for old, new in self._pairs:
            for name in filter(old.fields.__contains__, new.fields):
                verdicts.setdefault(name, []).append((old.fields[name], new.fields[name]))
        self.by_field = {name: Difference.of(listed) for name, listed in verdicts.items()}
        self.only_before, self.only_after = (len(run.items) - len(self._pairs) for run in (before, after))

    @property
    def notices(self) -> list[str]:
        """Returns the warnings without which the figures could mislead."""
        found = []
        if self.only_before or self.only_after:
            found.append(
                f"The two ran on different labels, so only the {len(self._pairs):,} common items count. "
                f"That leaves out {self.only_before:,} of before and {self.only_after:,} of after."
            )
        for side, run in (("before", self.before), ("after", self.after)):
            if failed := sum(miss.error is not None for miss in run.misses.values()):
                found.append(f"Failed requests count as misses, and {side} has {failed:,}.")
        return found

    @property
    def changes(self) -> list[dict[str, Any]]:
        """Returns each item whose verdict changed, as a whole or in a field, with its miss in each run."""
        return [
            {
                "line": new.line,
                "change": "fields" if old.correct == new.correct else "gained" if new.correct else "lost",
                "before": _miss_of(self.before, old),
                "after": _miss_of(self.after, new),
            }
            for old, new in self._pairs
            if (old.correct, old.fields) != (new.correct, new.fields)
        ]

    def as_json(self) -> dict[str, Any]:
        runs = {"before": self.before, "after": self.after}
        return {
            "format": 1,
            "runs": {side: {"results": run.path, "name": run.name} for side, run in runs.items()},
            **self.overall.as_json(),
            "confidence": inference.CONFIDENCE,
            "verdict": self.overall.verdict,
            "notices": self.notices,
            "only_before": self.only_before,
            "only_after": self.only_after,
            "fields": {name: difference.as_json() for name, difference in self.by_field.items()},
            "changes": self.changes,
        }


def _miss_of(run: Measurement, item: _Item) -> dict[str, Any] | None:
    return run.misses[item.key].model_dump() if item.key in run.misses else None
