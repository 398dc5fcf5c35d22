"""Ends a request whose logits are not finite, and lets the rest of its batch go on.

Such a request is given a token just outside the vocabulary. SGLang ends it for that on every rank
and pipeline stage, and `http/results.py` tells the client why.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_parallel, get_schedule
from torch import Tensor

# As good as minus infinity beside a real logit, but a row of nothing else can still be sampled.
_LOWEST_LOGIT = -1e4


def sample_finite(
    stock: Callable[..., Tensor], runner: Any, output: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """Makes such a row fit for the sampler, and marks it. A GPU is not waited for.

    Why: a sampler stops the server at a NaN, or draws a token that means nothing.
    Remove when: `ModelRunner.sample` aborts the requests of such rows.
    """
    logits = output.next_token_logits
    peaks = logits.amax(-1)
    if logits.is_cpu and all(map(math.isfinite, peaks.tolist())):
        return stock(runner, output, *args, **kwargs)
    logits.nan_to_num_(nan=0, posinf=0, neginf=_LOWEST_LOGIT)
    tokens = stock(runner, output, *args, **kwargs)
    if get_schedule().disable_overlap_schedule:
        return tokens.masked_fill(~peaks.isfinite(), runner.model_config.vocab_size)
    # The next step starts before this one's result is read, so it needs a real token.
    output.peaks = peaks.to("cpu", non_blocking=True)
    return tokens


def note_unsampled_peaks(result: Any, _runner: Any, forward_batch: Any, *_: Any, **__: Any) -> None:
    """Keeps each row's largest logit for a batch that is only scored.

    Why: `sample_finite` never sees it, and the next step may write over a graph's logits.
    Remove when: `sample_finite` goes.
    """
    # Only the last stage has logits, and all must cache alike.
    if forward_batch.is_prefill_only and get_parallel().pp_size == 1:
        output = result.logits_output
        if (logits := getattr(output, "next_token_logits", None)) is not None:
            overlaps = not get_schedule().disable_overlap_schedule
            output.peaks = logits.amax(-1).to("cpu", non_blocking=overlaps)


def mark_tokens(_processor: Any, result: Any, batch: Any) -> None:
    """Marks the rows that an overlapping scheduler has sampled.

    Why: beside a grammar, SGLang reads a step's tokens before it processes the result.
    Remove when: `sample_finite` goes.
    """
    broken = _broken_rows(result)
    if any(broken) and not batch.is_prefill_only:
        result.next_token_ids = tokens = result.next_token_ids.to("cpu", copy=True)
        tokens[broken] = batch.model_config.vocab_size


def mark_broken_rows(scheduler: Any, batch: Any, result: Any) -> None:
    """Marks those rows, and keeps their prompts out of the prefix cache.

    Why: see `sample_finite`. Also, attention multiplies a later token's NaN by a weight of zero,
    which spoils the tokens before it, and other requests would share those.
    Remove when: `sample_finite` goes.
    """
    mark_tokens(scheduler, result, batch)
    if not batch.forward_mode.is_extend() or batch.forward_mode.is_target_verify():
        return
    broken = _broken_rows(result)
    tokens = getattr(result, "next_token_ids", None)
    if not broken and isinstance(tokens, Tensor) and get_schedule().disable_overlap_schedule:
        broken = (tokens == scheduler.model_config.vocab_size).tolist()
    if len(broken) == len(batch.reqs):
        for request in itertools.compress(batch.reqs, broken):
            request.skip_radix_cache_insert = True


def _broken_rows(result: Any) -> list[bool]:
    peaks = getattr(getattr(result, "logits_output", None), "peaks", None)
    if peaks is None:
        return []
    if result.copy_done is not None:
        result.copy_done.synchronize()
    return [not math.isfinite(peak) for peak in peaks.tolist()]
