"""Keeps the model's final states for an EAGLE head, which reads one with each token."""

import collections
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class TargetStates:
    def __init__(self, body: Any, capacity: int) -> None:
        self._capacity = capacity
        self._latest = torch.empty(0)
        self._rows: weakref.WeakKeyDictionary[Any, collections.deque[Tensor]] = (
            weakref.WeakKeyDictionary()
        )
        self._ends: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        body.layers[-1].skips_unread_tokens = False
        body.register_forward_hook(self._remember)

    def note(self, spans: Iterable[tuple[Any, int, int, int]]) -> None:
        """Each request of the last batch: its first position, its rows and those that count."""
        first = 0
        for req, start, rows, kept in spans:
            if self._ends.get(req) != start:  # The prefix cache holds no states.
                self._rows[req] = collections.deque(maxlen=self._capacity)
            self._rows[req].extend(self._latest[first : first + kept].clone())
            self._ends[req] = start + kept
            first += rows

    def count(self, req: Any) -> int:
        return len(self._rows[req])

    def last(self, req: Any, count: int) -> Tensor:
        return torch.stack(list(itertools.islice(reversed(self._rows[req]), count))[::-1])

    def _remember(self, _body: Any, _inputs: Any, final: Tensor) -> None:
        self._latest = final
