"""Which tokens a draft model holds keys for.

A draft's keys stay out of SGLang's pool, so it costs nothing while it is not worth running. A few
lanes hold the ends of as many requests, and catch up when drafting starts again.
"""

import itertools
import operator
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False)
class Lane:
    index: int
    owner: str | None = None
    skipped: int = 0
    """How many of the request's early tokens the lane leaves out."""
    tokens: list[int] = field(default_factory=list)


class Feed(NamedTuple):
    """The tokens that a lane lacks. They follow the first `start` that it holds."""

    lane: Lane
    start: int
    tokens: list[int]


class Lanes:
    def __init__(self, count: int, capacity: int, max_drafts: int, keeps_first: bool) -> None:
        """A whole model `keeps_first`, because it leans on the first token of any text."""
        self._lanes = [Lane(index) for index in range(count)]
        self._room = capacity - max_drafts
        self._keeps_first = keeps_first

    def feed_for(
        self, owner: str, tokens: list[int], running: Collection[str], oldest: int = 0
    ) -> Feed:
        """`oldest` is the earliest token that can be fed. At least the last token is."""
        lane = next((lane for lane in self._lanes if lane.owner == owner), None)
        if lane is None:
            free = [lane for lane in self._lanes if lane.owner not in running]
            lane = max(free, key=lambda lane: self._held(lane, self._wanted(tokens, 0)))
            lane.owner = owner
            if lane.skipped:
                lane.skipped = 0
                lane.tokens = []
        wanted = self._wanted(tokens, lane.skipped)
        held = self._held(lane, wanted)
        is_full = len(wanted) > self._room
        # A client may give a new request an old one's name.
        if is_full or lane.skipped + held < oldest or len(tokens) < lane.skipped + 2:
            # Starting afresh at half costs a token a step. Dropping old keys would spoil the rest.
            lane.skipped = max(oldest, len(tokens) - self._room // 2 - 1)
            wanted = self._wanted(tokens, lane.skipped)
            held = 0
        del lane.tokens[held:]
        return Feed(lane, held, wanted[held:])

    def _wanted(self, tokens: list[int], skipped: int) -> list[int]:
        return tokens[: self._keeps_first] + tokens[skipped + 1 :]

    @staticmethod
    def _held(lane: Lane, wanted: list[int]) -> int:
        return sum(itertools.takewhile(bool, map(operator.eq, lane.tokens, wanted[:-1])))
