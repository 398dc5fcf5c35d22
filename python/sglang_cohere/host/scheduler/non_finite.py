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


def sample_finite(
    stock: Callable[..., Tensor], runner: Any, output: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """Samples such a row as if its logits were zeros, and marks it. A GPU is not waited for.

    Why: a sampler stops the server at a NaN, or draws a token that means nothing.
    Remove when: `ModelRunner.sample` aborts the requests of such rows.
    """
    logits = output.next_token_logits
    peaks = logits.amax(-1)
    if logits.is_cpu and all(map(math.isfinite, peaks.tolist())):
        return stock(runner, output, *args, **kwargs)
    broken = ~peaks.isfinite()
    logits.masked_fill_(broken[:, None], 0)
    tokens = stock(runner, output, *args, **kwargs)
    if get_schedule().disable_overlap_schedule:
        return tokens.masked_fill(broken, runner.model_config.vocab_size)
    # The next step starts before this one's result is read, so it needs a real token.
    output.broken_rows = broken.to("cpu", non_blocking=True)
    return tokens


def mark_broken_rows(scheduler: Any, batch: Any, result: Any) -> None:
    """Marks those rows for the overlapping scheduler, and keeps them out of the prefix cache.

    Why: see `sample_finite`. Also, attention multiplies a later token's NaN by a weight of zero,
    which spoils the tokens before it, and other requests would share those.
    Remove when: `sample_finite` goes.
    """
    output = getattr(result, "logits_output", None)
    mark = scheduler.model_config.vocab_size
    broken = getattr(output, "broken_rows", None)
    if broken is not None:
        if result.copy_done is not None:
            result.copy_done.synchronize()
        if broken.any():
            result.next_token_ids = result.next_token_ids.cpu().masked_fill(broken, mark)
    if not batch.forward_mode.is_extend() or batch.forward_mode.is_target_verify():
        return
    tokens = getattr(result, "next_token_ids", None)
    logits = getattr(output, "next_token_logits", None)
    # Such a batch is not sampled. Only the last stage has logits, and all must cache alike.
    if batch.is_prefill_only and logits is not None and get_parallel().pp_size == 1:
        broken = ~logits.amax(-1).isfinite()
    elif broken is None and isinstance(tokens, Tensor) and get_schedule().disable_overlap_schedule:
        broken = tokens == mark
    if broken is not None and len(broken) == len(batch.reqs):
        for request in itertools.compress(batch.reqs, broken.tolist()):
            request.skip_radix_cache_insert = True
