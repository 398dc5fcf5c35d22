"""The sampling settings that SGLang accepts, and would then ignore or stop on."""

import re
from collections.abc import Mapping
from typing import Any

from sglang_cohere.host.http.limits import MAX_STOP_TOKENS, MAX_TOP_LOGPROBS
from sglang_cohere.host.launch.devices import on_our_cpu

# Within these ranges, no logit overflows even at the lowest temperature.
_RANGES = {"top_k": (-1, 2**31 - 1), "repetition_penalty": (1e-6, 2)}
_LARGEST_BIAS = 1e20
GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")
# The others, such as DFLASH, verify drafts with unseeded random numbers whatever the flags say.
_SEEDED_DRAFTS = ("EAGLE", "EAGLE3", "NGRAM", "STANDALONE")


def check_sampling(settings: Mapping[str, Any], vocab_size: int) -> None:
    for name, (minimum, maximum) in _RANGES.items():
        if settings.get(name) is not None:
            _check_range(name, settings[name], minimum, maximum)
    for bias in (settings.get("logit_bias") or {}).values():
        _check_range("A value of logit_bias", bias, -_LARGEST_BIAS, _LARGEST_BIAS)
    patterns = settings.get("stop_regex") or ()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        try:
            re.compile(pattern)
        except (OverflowError, RecursionError, re.error) as error:
            raise ValueError(f"stop_regex is not a regular expression: {error}.") from None
    if settings.get("min_new_tokens"):
        _check_some_token_stays(settings, vocab_size)
    is_greedy = settings.get("temperature") == 0 or settings.get("top_k") == 1
    if settings.get("sampling_seed") is not None and not is_greedy:
        _check_seed_is_honoured()


def check_logprobs(request: Any, vocab_size: int) -> None:
    maximum = min(vocab_size, MAX_TOP_LOGPROBS)
    _check_range("The number of top logprobs", request.top_logprobs_num or 0, 0, maximum)
    _check_range("logprob_start_len", request.logprob_start_len or 0, -1, 2**31 - 1)


def _check_seed_is_honoured() -> None:
    """Our CPU sampler always honours a seed. SGLang's drops it beside drafts."""
    from sglang.srt.runtime_context import get_exec, get_spec

    drafts = get_spec().speculative_algorithm
    if not drafts or on_our_cpu():
        return
    problem = f"This GPU server drafts with {drafts}, and would ignore the seed."
    if drafts.upper() not in _SEEDED_DRAFTS:
        raise ValueError(f"{problem} Send no seed or temperature 0, or start it with no drafts.")
    if not get_exec().deterministic.enable_deterministic_inference:
        raise ValueError(
            f"{problem} Send no seed or temperature 0, or start it with "
            "--enable-deterministic-inference."
        )


def _check_some_token_stays(settings: Mapping[str, Any], vocab_size: int) -> None:
    """`min_new_tokens` masks the stop tokens, and the draw needs one that is left."""
    if any(map(settings.get, GRAMMARS)):
        raise ValueError("A grammar decides when its reply ends, so it takes no min_new_tokens.")
    stops = settings.get("stop_token_ids") or ()
    _check_range("The number of stop_token_ids", len(stops), 0, MAX_STOP_TOKENS)
    for token_id in stops:
        _check_range("A stop token id", token_id, 0, vocab_size - 1)


def _check_range(name: str, value: Any, minimum: float, maximum: float) -> None:
    if not isinstance(value, int | float) or not minimum <= value <= maximum:
        raise ValueError(
            f"{name} is {value!r:.40}, but must be a number from {minimum} to {maximum}."
        )
