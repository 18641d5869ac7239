"""This module scores answers against their labels, and sums the scores up as an accuracy."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hpu_mm.qa.labels.dataset import Label
from hpu_mm.qa.labels.inference import CONFIDENCE, wilson_interval
from hpu_mm.qa.labels.matching import fields_of, json_in, matches


class Share(NamedTuple):
    """A share counts the correct answers among all answers."""

    correct: int
    total: int

    @property
    def accuracy(self) -> float:
        return self.correct / self.total

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(*self)

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"accuracy": self.accuracy, "interval": list(self.interval)}

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"{self.correct} of {self.total}, or {self.accuracy:.1%} "
            f"({CONFIDENCE:.0%} interval {low:.1%} to {high:.1%})"
        )


@dataclass(frozen=True)
class Score:
    """A score records how one label was answered."""

    label: Label
    answer: str | None  # This is None if the request failed.
    error: str | None
    is_cut: bool  # This is true if the answer reached its token limit.
    is_correct: bool
    fields: dict[str, bool]  # Each field of a JSON label is right or wrong.

    @classmethod
    def of(cls, label: Label, answer: str, is_cut: bool = False, has_schema: bool = False) -> "Score":
        """Scores an answer. It is parsed as JSON unless both it and its label are plain text."""
        expected = label.expected
        given = json_in(answer) if has_schema or not isinstance(expected, str) else answer
        return cls(label, answer, None, is_cut, matches(expected, given), _verdicts(expected, given))

    @classmethod
    def of_failure(cls, label: Label, error: str) -> "Score":
        """Returns the score of a failed request, which misses its label and every field."""
        return cls(label, None, error, False, False, _verdicts(label.expected, None))

    def as_miss(self) -> dict[str, Any]:
        """Returns the entry of a miss in the JSON report."""
        label = self.label
        return {
            "line": label.line,
            "id": label.id,
            "file": ", ".join(label.names) or None,
            "pages": label.pages,
            "prompt": label.prompt,
            "expected": label.expected,
            "answer": self.answer,
            "error": self.error,
            "cut_off": self.is_cut,
            "wrong_fields": [name for name, is_right in self.fields.items() if not is_right],
        }


def _verdicts(expected: Any, given: Any) -> dict[str, bool]:
    fields = fields_of(expected, given) if isinstance(expected, dict) else ()
    return {name: is_right for name, *_, is_right in fields}


class MissRow(NamedTuple):
    """A miss row describes one miss, or one wrong field of it, in the words that reports show."""

    line: int
    item: str
    field: str
    expected: str
    answer: str


def miss_rows(miss: dict[str, Any]) -> Iterator[MissRow]:
    """Yields a row for each wrong field of a miss, or one row if the answer has no fields to compare."""
    pages = f", page {miss['pages']}" if miss["pages"] else ""
    item = miss["file"] + pages if miss["file"] else miss["id"] or miss["prompt"]
    expected, answer = miss["expected"], miss["answer"]
    if miss["error"] is not None:
        yield MissRow(miss["line"], item, "", _as_text(expected), f"error: {miss['error']}")
    elif isinstance(expected, dict) and isinstance(given := json_in(answer), dict):
        for name, wanted, value, is_right in fields_of(expected, given):
            if not is_right:
                yield MissRow(miss["line"], item, name, _as_text(wanted), _as_text(value))
    else:
        yield MissRow(miss["line"], item, "", _as_text(expected), "cut off: " * miss["cut_off"] + answer)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Accuracy:
    """An accuracy holds the score of each label of a dataset, in the order of its lines."""

    dataset: str
    scores: list[Score] = field(repr=False)
    threshold: float | None = None

    @property
    def overall(self) -> Share:
        return Share(sum(score.is_correct for score in self.scores), len(self.scores))

    @property
    def by_field(self) -> dict[str, Share]:
        """Returns each field's share of correct answers, among the lines that label that field."""
        totals = Counter(name for score in self.scores for name in score.fields)
        right = Counter(name for score in self.scores for name, is_right in score.fields.items() if is_right)
        return {name: Share(right[name], total) for name, total in totals.items()}

    @property
    def misses(self) -> list[dict[str, Any]]:
        return [score.as_miss() for score in self.scores if not score.is_correct]

    @property
    def miss_rows(self) -> list[MissRow]:
        return [row for miss in self.misses for row in miss_rows(miss)]

    @property
    def num_failed(self) -> int:
        return sum(score.error is not None for score in self.scores)

    @property
    def passes(self) -> bool:
        """Tells whether the threshold is met. Without one, any answered request makes a measurement."""
        if self.threshold is None:
            return self.num_failed < len(self.scores)
        # One division rounds as reading the threshold does, so 7 of 10 meets 0.7. 1 - 3 / 10 may not.
        return self.overall.accuracy >= self.threshold

    @property
    def summary(self) -> str:
        """Returns the line that reports show for the check."""
        clauses = [f"correct answers: {self.overall}"]
        if self.num_failed:
            clauses.append(f"failed requests, counted as misses: {self.num_failed}")
        if cut := sum(score.is_cut for score in self.scores):
            clauses.append(f"answers cut off by max_tokens or max_model_len: {cut}")
        required = (
            "no threshold is set" if self.threshold is None else f"the required share is {self.threshold}"
        )
        return "; ".join([*clauses, required])

    def as_json(self) -> dict[str, Any]:
        """Returns the measurement for the JSON report. A comparison pairs the `items` by their `key`."""
        return {
            "dataset": self.dataset,
            **self.overall.as_json(),
            "confidence": CONFIDENCE,
            "threshold": self.threshold,
            "failed_requests": self.num_failed,
            "fields": {name: share.as_json() for name, share in self.by_field.items()},
            "misses": self.misses,
            "items": [
                {"key": x.label.key, "line": x.label.line, "correct": x.is_correct, "fields": x.fields}
                for x in self.scores
            ],
        }
