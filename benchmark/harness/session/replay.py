"""The requests of a coding agent's session, as random tokens in turns of real lengths."""

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

from harness.one_user.files import FIRST_WORD

POOL_TOKENS = 16384
FIRST_READ = "The first request"
RESTART = "The same request after a restart"
_BOS, _END_OF_TURN = 1, 2
_SYSTEM, _QUESTION, _CALL, _RESULT, _TURNS = 6000, 180, 100, 1000, 8
_CHUNK = 512


class Request(NamedTuple):
    tokens: list[int]
    case: str | None = None
    """None for a request that only prepares a later one."""
    most_computed: float | None = None


def requests_of_a_session(vocabulary: int) -> Iterator[Request]:
    generator = random.Random(0)

    def turn(length: int) -> list[int]:
        return [*generator.choices(range(FIRST_WORD, vocabulary), k=length - 1), _END_OF_TURN]

    def joined(*turns: list[int]) -> list[int]:
        return [_BOS, *itertools.chain(*turns)]

    turns = [turn(_SYSTEM), turn(_QUESTION)]
    first = joined(*turns)
    yield Request(first, FIRST_READ)
    yield Request(first, RESTART, 0.05 * len(first))
    for _ in range(_TURNS):
        turns += [turn(_CALL), turn(_RESULT)]
        yield Request(joined(*turns))
    anew = joined(turns[0], turn(62))
    yield Request(anew, "A new session with the same system prompt", 0.1 * len(anew))
    edited = joined(*turns[:3], turn(_QUESTION))
    yield Request(edited, "An early message is edited", _QUESTION + _CHUNK)
    documents = [turn(100), turn(12), turn(_SYSTEM)]
    yield Request(joined(*documents, turn(20)))
    yield Request(joined(*documents, turn(20)), "A new question after the same documents", 20)
