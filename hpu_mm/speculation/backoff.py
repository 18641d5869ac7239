"""The back-off chooses how many drafts each decode step gets, so that speculation is safe to leave on.

It estimates how often drafts are accepted, times the steps with and without drafts at each batch size, and
picks the number of drafts that yields the most tokens a second. While that number is zero, it still sends an
occasional probe, and the probes may waste only a fixed share of the time.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

# The engine begins with a trial, in which every step drafts. The trial ends when its steps have taken this
# long, or when fewer than this share of first drafts are accepted.
_TRIAL_SECONDS = 1.0
_TRIAL_ACCEPTANCE = 0.45
_LARGE_TRIAL_SECONDS = 0.1  # The trial of a large batch without padding is shorter, since it seldom pays.
# The next four amounts of time are in units of one plain step.
_CREDIT_PER_STEP = 0.015  # Each plain step earns the probes this much time to waste.
_MAX_CREDIT = 0.5
_MAX_DEBT = 16.0  # One stall, such as the compilation of a CPU kernel, must not end the probes for good.
_MIN_FAILED_PROBE = 0.3  # A probe without an accepted draft is charged at least this, since clocks are noisy.
_MAX_PROBE_STEPS = 3  # A probe goes on while it is accepted, since its first step also catches a drafter up.
# Without padding, every draft takes time. A probe of a batch above this size then drafts for only a few rows.
_SMALL_BATCH, _PROBED_ROWS = 8, 2
# Such a probe says little about drafting for all rows. So a pass over n tokens without padding is assumed to
# take time in proportion to n plus this number, which stands for reading the weights.
_WEIGHT_TOKENS = 24

_BATCH_RATIO = 1.25  # Batch sizes within this ratio share their timings.
_NUM_TIMINGS = 5  # A time is the least of this many steps, since noise only ever slows a step.
_MIN_PLAIN_TIMINGS = 2  # The first plain step after drafts cannot overlap with the host, so two are timed.
_RETIME_AFTER = 64  # Plain steps are timed again after this many steps with drafts, as contexts change.
_MIN_VERIFY_COST = 0.03  # Verifying is assumed to add at least this share of a plain step.
# More drafts are preferred if they yield this share of the best rate, since clocks are noisy.
_TOLERANCE = 0.97
# A proposer that takes time must promise this gain to resume, because a draft model then has to catch up.
_MIN_GAIN_TO_RESUME = 1.1
_DECAY = 0.96  # Each verified row leaves this share of the weight of the earlier rows in the acceptance.
_PRIOR, _PRIOR_WEIGHT = 0.75, 4.0  # The acceptance starts at this share, with the weight of this many rows.


class Allowance(NamedTuple):
    """An allowance says how many drafts a row of the next step may get."""

    proposed: int = 0  # The proposer may draft this many tokens for a row.
    forced: int = 0  # A row may get this many tokens from its constraint.
    max_rows: int = 0  # At most this many rows may get drafts.


class Outcome(NamedTuple):
    """An outcome says what became of one row's drafts."""

    drafted: int
    accepted: int
    is_forced: bool  # The drafts came from the row's constraint, and not from the proposer.


class _Rate:
    """A rate is a moving average of how often a draft is accepted. It starts from an optimistic prior."""

    def __init__(self) -> None:
        self._accepted = self._tried = 0.0
        self.prior_weight = _PRIOR_WEIGHT

    @property
    def value(self) -> float:
        return (self._accepted + _PRIOR * self.prior_weight) / (self._tried + self.prior_weight)

    def add(self, accepted: int, tried: int) -> None:
        self._accepted = _DECAY * self._accepted + accepted
        self._tried = _DECAY * self._tried + tried
        self.prior_weight *= _DECAY


class _Acceptance:
    """This class tracks one source of drafts. A right first draft makes the later ones much likelier."""

    def __init__(self) -> None:
        self.first = _Rate()
        self._later = _Rate()

    def add(self, outcome: Outcome) -> None:
        self.first.add(min(outcome.accepted, 1), 1)
        if outcome.drafted == 1:  # A single draft stands in for later ones, so the length can grow again.
            self._later.add(outcome.accepted, 1)
        elif outcome.accepted:
            self._later.add(outcome.accepted - 1, min(outcome.accepted, outcome.drafted - 1))

    def expected(self, count: int) -> float:
        """Returns how many of `count` drafts are accepted on average."""
        return self.first.value * sum(self._later.value**position for position in range(count))


@dataclass
class _Timings:
    """This class holds the seconds of the latest steps of about one batch size."""

    plain: deque[float] = field(default_factory=partial(deque, maxlen=_NUM_TIMINGS))
    # Each entry has a verify step's seconds, without those of the proposer, and its number of drafts.
    verify: deque[tuple[float, int]] = field(default_factory=partial(deque, maxlen=_NUM_TIMINGS))
    # Each entry has the proposer's seconds for one position of all rows.
    propose: deque[float] = field(default_factory=partial(deque, maxlen=_NUM_TIMINGS))
    steps_since_plain: int = 0


class Backoff:
    """A back-off gives each decode step an `Allowance`, and learns from the outcome of the step."""

    def __init__(self, max_drafts: int, pads: bool) -> None:
        """Creates a back-off that allows a row at most `max_drafts` drafts.

        `pads` says that the back end pads steps, so that a verify step takes the same time however many of
        its positions hold drafts.
        """
        self._max_drafts = max_drafts
        self._pads = pads
        self._proposed, self._forced = _Acceptance(), _Acceptance()
        self._timings: defaultdict[int, _Timings] = defaultdict(_Timings)
        self._trial_seconds_left = _TRIAL_SECONDS
        self._trial_drafts = max_drafts  # After a miss, the trial drafts one token, which costs the least.
        self._is_large = False  # The batch of the latest allowance was large, or about to be.
        self._is_proposing = True  # The latest estimate was in favour of the proposer.
        self._credit = 0.0  # Probes may waste this much time, in units of one plain step.
        self._probe_steps = 0  # The probe in progress has had this many steps, all with an accepted draft.
        self._is_probing = False  # The latest allowance was a probe.

    def allowance(self, rows: int, guessed_rows: int, forced_rows: int, joining_rows: int = 0) -> Allowance:
        """Returns the allowance for a step of `rows` rows, which `joining_rows` more are about to join.

        The proposer has a guess for `guessed_rows` of them, and the constraints for `forced_rows`.
        """
        self._is_probing = False
        if not (guessed_rows or forced_rows):
            return Allowance()
        self._is_large = not self._pads and rows + joining_rows > _SMALL_BATCH
        probed_rows = min(rows, _PROBED_ROWS) if self._is_large else rows
        if self._trial_seconds_left > 0:
            return Allowance(self._trial_drafts, self._max_drafts, probed_rows)
        timings = self._timings_of(rows)
        if len(timings.plain) < _MIN_PLAIN_TIMINGS:
            return Allowance()
        best = self._fastest(timings, rows, guessed_rows, forced_rows) if timings.verify else Allowance()
        self._is_proposing = bool(best.proposed) if guessed_rows else self._is_proposing
        # Each source is probed while it is off, even if the other is on.
        is_off = (guessed_rows and not best.proposed) or (forced_rows and not best.forced)
        self._is_probing = bool(is_off and (self._credit >= 0 or self._probe_steps))
        if not self._is_probing:
            return best
        return Allowance(best.proposed or 1, self._max_drafts, max(probed_rows, best.max_rows))

    def record(
        self, rows: int, seconds: float, outcomes: list[Outcome], proposed: int, propose_seconds: float
    ) -> None:
        """Learns from a decode step that took `seconds` in all, with an outcome for each row that asked.

        Of that time, the proposer took `propose_seconds` to draft `proposed` positions.
        """
        timings = self._timings_of(rows)
        drafted = sum(outcome.drafted for outcome in outcomes)
        if proposed:
            scale = 1 if self._pads else (rows + _WEIGHT_TOKENS) / (len(outcomes) + _WEIGHT_TOKENS)
            timings.propose.append(scale * propose_seconds / proposed)
        if drafted:
            timings.verify.append((seconds - propose_seconds, drafted))
            timings.steps_since_plain += 1
            if timings.steps_since_plain == _RETIME_AFTER:
                timings.plain.clear()
        else:
            timings.plain.append(seconds - propose_seconds)
            timings.steps_since_plain = 0

        in_trial = self._trial_seconds_left > 0
        for outcome in outcomes:
            # A drafter gives nothing while it catches up on a prompt, which must not end the trial.
            if outcome.drafted or not in_trial:
                (self._forced if outcome.is_forced else self._proposed).add(outcome)
        if in_trial and outcomes:
            self._advance_trial(seconds, outcomes)
            # No plain step may have been timed yet, so the target's share of this step stands in for one.
            self._charge(seconds / (seconds - propose_seconds), rows, outcomes)
        elif self._is_probing and outcomes and timings.plain:
            self._charge(seconds / min(timings.plain), rows, outcomes)
            is_accepted = any(outcome.accepted for outcome in outcomes)
            self._probe_steps = (self._probe_steps + 1) % _MAX_PROBE_STEPS if is_accepted else 0
        else:
            self._credit = min(self._credit + _CREDIT_PER_STEP, _MAX_CREDIT)

    def _advance_trial(self, seconds: float, outcomes: list[Outcome]) -> None:
        """Counts a step against the trial's time, and shortens or ends the trial if drafts are rejected."""
        self._trial_seconds_left -= seconds * (_TRIAL_SECONDS / _LARGE_TRIAL_SECONDS if self._is_large else 1)
        for rate in (self._proposed.first, self._forced.first):
            if rate.value < _TRIAL_ACCEPTANCE:
                # The prior would keep cheap drafts going for dozens of steps, although all were wrong.
                self._trial_seconds_left = rate.prior_weight = 0.0
        if proposals := [outcome for outcome in outcomes if outcome.drafted and not outcome.is_forced]:
            self._trial_drafts = self._max_drafts if any(outcome.accepted for outcome in proposals) else 1

    def _charge(self, time: float, rows: int, outcomes: list[Outcome]) -> None:
        """Takes the time that a step of the trial or of a probe wasted from the credit, or adds its gain."""
        accepted = sum(outcome.accepted for outcome in outcomes)
        wasted = time - (1 + accepted / rows)
        credit = self._credit - (wasted if accepted else max(wasted, _MIN_FAILED_PROBE))
        self._credit = max(-_MAX_DEBT, min(credit, _MAX_CREDIT))

    def _fastest(self, timings: _Timings, rows: int, guessed_rows: int, forced_rows: int) -> Allowance:
        """Returns the allowance with the highest expected rate of tokens, which may allow nothing."""
        plain = min(timings.plain)
        position_cost = min(timings.propose or [0.0]) / plain
        # With padding, this is the cost of a whole verify step. Otherwise it is the cost of each draft.
        # A step with few drafts shows their cost less clearly than the noise, so the largest steps decide.
        most = 0 if self._pads else max(drafts for _, drafts in timings.verify)
        verify_cost = min(
            (seconds / plain - 1) / (1 if self._pads else drafts)
            for seconds, drafts in timings.verify
            if 2 * drafts >= most
        )
        if not self._pads:
            verify_cost = max(verify_cost, 1 / (rows + _WEIGHT_TOKENS))

        def rate(proposed: int, forced: int) -> float:
            """Returns the expected tokens a second, as a multiple of those of plain steps."""
            accepted = guessed_rows * self._proposed.expected(proposed)
            accepted += forced_rows * self._forced.expected(forced)
            drafts = guessed_rows * proposed + forced_rows * forced
            verifying = max(verify_cost * (1 if self._pads else drafts), _MIN_VERIFY_COST)
            return (1 + accepted / rows) / (1 + verifying + position_cost * proposed)

        counts = range(1 + self._max_drafts * bool(guessed_rows))
        most_forced = self._max_drafts * bool(forced_rows)
        if not self._is_proposing and position_cost > _MIN_VERIFY_COST:
            least = _MIN_GAIN_TO_RESUME * max(1.0, rate(0, most_forced))
            counts = counts if any(rate(n, most_forced) >= least for n in counts) else range(1)
        rates = {(n, forced): rate(n, forced) for n in counts for forced in {0, most_forced}}
        least = max(1.0, _TOLERANCE * max(rates.values()))
        good = [choice for choice, value in rates.items() if value >= least]
        return Allowance(*max(good), rows) if good else Allowance()

    def _timings_of(self, rows: int) -> _Timings:
        return self._timings[round(math.log(rows, _BATCH_RATIO))]
