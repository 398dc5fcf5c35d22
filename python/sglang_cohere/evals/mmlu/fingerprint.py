"""Tells whether a server still has the same weights, which none of its settings show."""

import statistics
from collections.abc import Sequence

from sglang_cohere.evals.client import Client
from sglang_cohere.evals.mmlu.prompts import Item

_PROBES = 16
_PROBE_WORDS = 5
# The mean change in logprob that rounding may cause, as between a cold and a warm prefix cache.
_ROUNDING = 0.02


def take_fingerprint(client: Client, items: Sequence[Item]) -> list[float] | None:
    """The logprob of the likeliest token after a few short texts, or None if the server has none.

    Two similar models choose the same tokens, so those would not tell them apart. The texts are
    the first words of questions: a model is unsure there, so its logprobs move with its weights.
    """
    fingerprint = []
    for index in range(_PROBES):
        question = items[index * len(items) // _PROBES].prompt.rpartition("\n\n")[2]
        logprob = client.best_logprob(" ".join(question.split()[:_PROBE_WORDS]))
        if logprob is None:
            return None
        fingerprint.append(logprob)
    return fingerprint


def is_same_model(earlier: list[float] | None, now: list[float] | None) -> bool:
    if not earlier or not now:
        return False
    return statistics.fmean(abs(a - b) for a, b in zip(earlier, now, strict=True)) <= _ROUNDING
