"""This module defines the results of a QA run, and the exceptions by which a check fails or is skipped."""

from dataclasses import dataclass, field
from typing import Literal

from PIL.Image import Image

from hpu_mm.qa.card import CHECKS
from hpu_mm.qa.labels.accuracy import Accuracy

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Evidence:
    """Evidence is the prompt that exposed a failure, with the place where the engine went wrong."""

    prompt: str
    pictures: list[Image]
    answer: str = ""  # This is the engine's answer up to the first wrong token.
    wrong_token: str = ""  # This says how the engine differs from what was expected at that token.


@dataclass
class CheckResult:
    """A `CheckResult` records whether one QA check passed, with its measurements or its failure's cause."""

    name: str
    status: Status
    detail: str
    evidence: Evidence | None = None
    seconds: float = 0.0
    repeat: str = ""  # This shell command runs the check again.
    labels: Accuracy | None = None  # Only the accuracy check on a dataset has this measurement.


@dataclass
class CardResult:
    """A `CardResult` collects the outcomes of one QA card's checks, and the setup that they ran on."""

    card: str
    model: str = ""
    device: str = ""
    checks: list[CheckResult] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    # This is true if a mistake in the card, its settings or its model kept the engine from starting.
    is_bad_input: bool = False
    limits: str = ""
    facts: dict[str, str] = field(default_factory=dict)  # These describe the device and its driver.

    def with_status(self, status: Status) -> list[CheckResult]:
        return [check for check in self.checks if check.status == status]

    @property
    def not_run(self) -> list[str]:
        """Returns the names of the checks that this run did not include."""
        return [name for name in CHECKS if all(check.name != name for check in self.checks)]

    def assert_passed(self, strict: bool = False) -> None:
        """Raises `AssertionError` if a check failed or, with `strict`, was skipped.

        This is meant for pytest.
        """
        if wrong := self.with_status("failed") + (self.with_status("skipped") if strict else []):
            lines = (f"{check.name} {check.status}: {check.detail}\n  {check.repeat}" for check in wrong)
            raise AssertionError("\n".join([self.card, *lines]))


class CannotRunError(Exception):
    """A check raises this error to be skipped, and the message says why it cannot run."""


class CheckFailedError(Exception):
    """A check raises this error to fail, with its measurements and any evidence for the report."""

    def __init__(self, detail: str, evidence: Evidence | None = None) -> None:
        super().__init__(detail)
        self.evidence = evidence
