"""Accuracy with its interval, and how it compares with the published figures."""

import enum
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from sglang_cohere.evals.mmlu.prompts import USUAL_SHOTS, Item
from sglang_cohere.evals.mmlu.subjects import CATEGORIES, CATEGORY_OF, TEST_QUESTIONS

ALLOWED_DROP = 1.5
_Z_95 = 1.959964


@dataclass(frozen=True)
class Score:
    correct: int
    total: int

    @property
    def percent(self) -> float:
        return 100 * self.correct / self.total

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, in percent."""
        return self.interval_among(math.inf)

    def interval_among(self, population: float) -> tuple[float, float]:
        """The population's 95% interval, which narrows as the sample nears all of it."""
        unseen = 1 - (self.total - 1) / (population - 1)
        share = self.correct / self.total
        spread = _Z_95**2 * unseen / self.total
        half = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
        low, high = ((share + spread / 2 + side) / (1 + spread) for side in (-half, half))
        return 100 * max(low, 0), 100 * min(high, 1)

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.percent:5.1f}  (95%: {low:.1f} to {high:.1f}; {self.total} questions)"


@dataclass(frozen=True)
class Published:
    model: str
    percent: float
    method: str
    source: str
    is_our_method: bool = False


_REPORT = "Command A report, arXiv 2504.00698"
# Keyed by what a model's name or path holds. Other members of each family have other scores.
_PUBLISHED = {
    r"command-r7b(?!-arabic)": (
        Published("Command R7B", 66.1, "5-shot, one token", "SGLang pull request 16927", True),
        Published("Command R7B", 65.2, "5-shot, chain of thought", _REPORT),
    ),
    r"command-a(?![\w+]|-(plus|reasoning|translate|vision))": (
        Published("Command A", 85.5, "5-shot, chain of thought", _REPORT),
    ),
    r"command-r-plus(?!-08)": (Published("Command R+", 75.7, "5-shot", "its model card"),),
}


def published_scores(model: str) -> tuple[Published, ...]:
    name = re.sub(r"[_ ]", "-", model.lower().replace("r+", "r-plus"))
    return next((scores for key, scores in _PUBLISHED.items() if re.search(key, name)), ())


def scores_by_category(items: Sequence[Item], predictions: Sequence[str]) -> dict[str, Score]:
    """The categories that have questions, then `overall`."""
    marks: dict[str, list[bool]] = {name: [] for name in (*CATEGORIES, "overall")}
    for item, prediction in zip(items, predictions, strict=True):
        for name in (CATEGORY_OF.get(item.subject, "other"), "overall"):
            marks[name].append(prediction == item.answer)
    return {name: Score(sum(right), len(right)) for name, right in marks.items() if right}


class Verdict(enum.Enum):
    """Each value is the script's exit status."""

    PASS = 0
    FAIL = 1
    TOO_FEW_QUESTIONS_TO_TELL = 3


@dataclass(frozen=True)
class Gate:
    published: Published

    @classmethod
    def for_run(cls, model: str, shots: int, available: int) -> "Gate":
        """Raises ValueError for a run that cannot be compared with a published score."""
        published = next((s for s in published_scores(model) if s.is_our_method), None)
        if published is None:
            raise ValueError(
                f"--check needs a published one-token score, and none is known for {model}. "
                "If the path hides which model it is, name it with --model."
            )
        if shots != USUAL_SHOTS or available != TEST_QUESTIONS:
            raise ValueError(
                f"--check needs --ntrain {USUAL_SHOTS} and all {TEST_QUESTIONS} questions to draw "
                f"from, but this run has {shots} shots and {available} questions."
            )
        return cls(published)

    def judge(self, score: Score) -> tuple[Verdict, str]:
        """A sample decides only when its whole interval lies on one side of the mark."""
        mark = self.published.percent - ALLOWED_DROP
        low, high = score.interval_among(TEST_QUESTIONS)
        found = f"the score is {score.percent:.2f}"
        if score.total < TEST_QUESTIONS:
            found = f"the score on all questions lies between {low:.2f} and {high:.2f} (95%)"
        reason = f"{found}, and must be at least {mark:.1f}."
        if low >= mark:
            return Verdict.PASS, reason
        if high < mark:
            return Verdict.FAIL, reason
        return Verdict.TOO_FEW_QUESTIONS_TO_TELL, f"{reason} Raise --limit, or drop it."
