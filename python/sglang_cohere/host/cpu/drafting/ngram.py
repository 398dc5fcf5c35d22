"""Guesses a request's next tokens: those that followed when its last tokens were seen before."""

from array import array
from collections.abc import Sequence

_TYPE = "i"
_WIDTH = array(_TYPE).itemsize
# Each of a request's first few drafts is nearly free while memory sets the pace. In a larger
# batch the multipliers are busy, so only a long match is worth a guess.
_SMALL_BATCH = 2
_UNTRUSTED_ALONE = 2
_UNTRUSTED_IN_BATCH = 6


def guess_next(tokens: Sequence[int], max_drafts: int, batch_size: int) -> list[int]:
    """Guesses more tokens the longer the match is. The latest match wins a tie."""
    untrusted = _UNTRUSTED_ALONE if batch_size <= _SMALL_BATCH else _UNTRUSTED_IN_BATCH
    history = array(_TYPE, tokens).tobytes()
    end = None
    count = 0
    # Each token matched beyond the untrusted ones earns two drafts, but the first earns one.
    for length in range(untrusted + 1, untrusted + max_drafts // 2 + 2):
        if length >= len(tokens) or (found := _latest_end(history, length, end)) is None:
            break
        end = found
        count = min(2 * (length - untrusted) - 1, max_drafts)
    if end is None:
        return []
    # A match may run into the guess itself, when the text repeats with a short period.
    return [tokens[end + index % (len(tokens) - end)] for index in range(count)]


def _latest_end(history: bytes, length: int, limit: int | None) -> int | None:
    """The token after the latest earlier copy of the last `length` tokens, up to `limit`."""
    tail = history[-length * _WIDTH :]
    stop = len(history) - _WIDTH if limit is None else limit * _WIDTH
    while (start := history.rfind(tail, 0, stop)) >= 0:
        if start % _WIDTH == 0:
            return start // _WIDTH + length
        stop = start + len(tail) - 1
    return None
