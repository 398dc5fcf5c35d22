"""Ends a request whose logits are not finite, and lets the rest of its batch go on.

Such a request is given a token just outside the vocabulary. SGLang ends it for that on every rank
and pipeline stage, and `http/results.py` tells the client why.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_schedule
from torch import Tensor


def sample_finite(
    stock: Callable[..., Tensor], runner: Any, output: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """Samples such a row as if its logits were zeros, and marks it. A GPU is not waited for.

    Why: a sampler stops the server at a NaN, or draws a token that means nothing.
    Remove when: `ModelRunner.sample` aborts the requests of such rows.
    """
    logits = output.next_token_logits
    broken = ~logits.amax(-1).isfinite()
    if logits.is_cpu and not broken.any():
        return stock(runner, output, *args, **kwargs)
    logits.masked_fill_(broken[:, None], 0)
    tokens = stock(runner, output, *args, **kwargs)
    if get_schedule().disable_overlap_schedule:
        return tokens.masked_fill(broken, runner.model_config.vocab_size)
    # The next step starts before this one's result is read, so it needs a real token.
    output.broken_rows = broken.to("cpu", non_blocking=True)
    return tokens


def mark_broken_rows(scheduler: Any, batch: Any, result: Any) -> None:
    """Marks those rows when the overlapping scheduler reads their step's result.

    Why: see `sample_finite`.
    Remove when: `sample_finite` goes.
    """
    broken = getattr(getattr(result, "logits_output", None), "broken_rows", None)
    if broken is None:
        return
    if result.copy_done is not None:
        result.copy_done.synchronize()
    if broken.any():
        tokens = result.next_token_ids.cpu()
        result.next_token_ids = tokens.masked_fill(broken, scheduler.model_config.vocab_size)
