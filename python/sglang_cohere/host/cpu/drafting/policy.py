"""Decides how far a draft model runs ahead, from the measured acceptance and step times.

A draft is worth making while the time that it should save exceeds what it adds to the step. A
balance of time guards against wrong estimates: drafting stops when it is spent.
"""

import math
from collections.abc import Sequence

import numpy as np

# The share of plain decode's time that may go to finding out whether drafts pay.
_TRIAL_SHARE = 0.02
# In plain steps: what the balance starts with and keeps back from trials, and the most it holds.
_RESERVE_STEPS = 10
_MAX_STEPS = 100
# A run of the draft with more tokens than this shows what catching up costs.
_LONG_FEED = 16
# A time is measured again after this many steps, because contexts grow and machines get busy.
_STALE_STEPS = 256
# Catching up must pay within this many tokens, since most replies end soon.
_HORIZON_TOKENS = 128
_CONFIDENCE_LEVELS = 10
# The weight of a new time, and of a new draft's chance or outcome.
_TIME_WEIGHT = 0.25
_CHANCE_WEIGHT = 0.04


class StepTimes:
    """A model's recent seconds for a step, by the number of tokens in it."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}
        self._ages: dict[int, int] = {}

    def note(self, rows: int, seconds: float) -> None:
        known = self._seconds.get(rows, seconds)
        self._seconds[rows] = known + _TIME_WEIGHT * (seconds - known)
        self._ages[rows] = 0

    def age(self) -> None:
        self._ages = {rows: age + 1 for rows, age in self._ages.items() if age < _STALE_STEPS}
        self._seconds = {rows: self._seconds[rows] for rows in sorted(self._ages)}

    def knows(self, rows: int) -> bool:
        return rows in self._seconds

    @property
    def max_rows(self) -> int:
        return max(self._seconds, default=0)

    def estimate(self, rows: int) -> float:
        """Beyond what was measured it is hopeful, so that those sizes get measured too."""
        return float(np.interp(rows, [0, *self._seconds], [0, *self._seconds.values()]))


class FixedLength:
    """Always drafts as far as it may. `rows` are the tokens that the model will be given."""

    def starts(self, batch: int, rows: int, feeds: Sequence[int], tokens_left: int) -> bool:
        """`feeds` are the tokens that the draft must read for each request."""
        return True

    def chance(self, confidence: float) -> float:
        """How often drafts of this probability are accepted."""
        return 1

    def keeps(self, chance: float, rows: int) -> bool:
        return True

    def continues(self, chances: Sequence[float], rows: int) -> bool:
        """Whether to draft once more after chains that have these chances."""
        return True

    def note(
        self,
        rows: int,
        seconds: float,
        rounds: Sequence[tuple[int, float]],
        outcomes: Sequence[tuple[Sequence[float], int]],
    ) -> None:
        """A step's size and time, those of the draft's runs, and each request's result.

        A result is the confidences of the model's drafts, and how many of them were accepted.
        """


class AdaptiveLength(FixedLength):
    def __init__(self) -> None:
        self._target = StepTimes()
        self._draft = StepTimes()
        # Until it is shown wrong, a draft is believed.
        self._hits = [(level + 0.5) / _CONFIDENCE_LEVELS for level in range(_CONFIDENCE_LEVELS)]
        self._tries = [1.0] * _CONFIDENCE_LEVELS
        self._usual_chance = 0.6
        self._speedup = 1.0
        self._balance = float(_RESERVE_STEPS)
        self._feed_seconds = 0.0
        self._token_seconds = 0.0
        self._owed_trials = 0

    def starts(self, batch: int, rows: int, feeds: Sequence[int], tokens_left: int) -> bool:
        if not self._target.knows(batch):
            return False  # A plain step is the measure of all others.
        plain = self._target.estimate(batch)
        self._token_seconds = plain / batch / self._speedup
        backlog = self._feed_seconds * (sum(feeds) - len(feeds))
        steps = min(tokens_left, _HORIZON_TOKENS) / (1 + self._usual_chance)
        gain = self._gain([1] * len(feeds), rows)
        pays = backlog < min(gain * steps, self._balance * plain)
        is_trial = not pays and self._balance >= _RESERVE_STEPS + backlog / plain
        self._owed_trials = len(feeds) * is_trial
        return pays or is_trial

    def chance(self, confidence: float) -> float:
        level = _level(confidence)
        chance = self._hits[level] / self._tries[level]
        self._usual_chance += _CHANCE_WEIGHT * (chance - self._usual_chance)
        return chance

    def keeps(self, chance: float, rows: int) -> bool:
        self._owed_trials -= 1
        return self._owed_trials >= 0 or chance * self._token_seconds > self._added(rows, 1)

    def continues(self, chances: Sequence[float], rows: int) -> bool:
        return self._gain(chances, rows) > 0

    def note(
        self,
        rows: int,
        seconds: float,
        rounds: Sequence[tuple[int, float]],
        outcomes: Sequence[tuple[Sequence[float], int]],
    ) -> None:
        batch = len(outcomes)
        plain = self._target.estimate(batch) if self._target.knows(batch) else seconds
        if rounds:
            drafts = sum(len(confidences) for confidences, _ in outcomes)
            without = self._target.estimate(rows - drafts)
            saved = sum(accepted for _, accepted in outcomes) * plain / batch
            spent = sum(taken for _, taken in rounds) + seconds - without
            self._balance += (saved - spent) / plain
            speedup = max((without + saved) / (without + spent), 1)
            self._speedup += _CHANCE_WEIGHT * (speedup - self._speedup)
        self._balance = min(self._balance + _TRIAL_SHARE, _MAX_STEPS)
        for confidences, accepted in outcomes:
            for index, confidence in enumerate(confidences[: accepted + 1]):
                level = _level(confidence)
                self._hits[level] = (1 - _CHANCE_WEIGHT) * self._hits[level] + (index < accepted)
                self._tries[level] = (1 - _CHANCE_WEIGHT) * self._tries[level] + 1
        self._target.note(rows, seconds)
        for draft_rows, taken in rounds:
            self._draft.note(draft_rows, taken)
            if draft_rows > _LONG_FEED:
                self._feed_seconds = taken / draft_rows
        self._target.age()
        self._draft.age()

    def _gain(self, chances: Sequence[float], rows: int) -> float:
        """The seconds that one more draft on each of these chains should save."""
        saved = sum(chances) * self._usual_chance * self._token_seconds
        return saved - self._draft.estimate(len(chances)) - self._added(rows, len(chances))

    def _added(self, rows: int, more: int) -> float:
        if rows + more > 2 * self._target.max_rows:
            return math.inf  # An unmeasured step could take any time, so they grow by doubling.
        return max(self._target.estimate(rows + more) - self._target.estimate(rows), 0)


def _level(confidence: float) -> int:
    return min(int(confidence * _CONFIDENCE_LEVELS), _CONFIDENCE_LEVELS - 1)
