"""Fails a request whose numbers are not finite, or whose grammar left it no token."""

import contextlib
import math
from collections.abc import AsyncIterator, Callable
from typing import Any

from sglang_cohere.host.architectures import is_ours
from sglang_cohere.host.http.checks.batch import listed

_NOT_FINITE = "The model's logits for this request are not finite."
_LOGPROB_KEYS = ("input_token_logprobs", "output_token_logprobs", "output_token_ids_logprobs")
_GRAMMAR_FAILURE = "grammar"


def check_results(stock: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    """Turns such a reply into an error that says why.

    Why: SGLang sends the first with null scores or a meaningless token, and the second as a 500.
    Remove when: SGLang aborts both with a 400.
    """
    results = stock(manager, *args, **kwargs)
    return _checked(results, manager) if is_ours(manager.model_config.hf_config) else results


async def _checked(results: Any, manager: Any) -> AsyncIterator[Any]:
    from fastapi import HTTPException

    try:
        async with contextlib.aclosing(results):
            async for result in results:
                if any(map(_is_not_finite, listed(result))):
                    raise ValueError(explain_not_finite(manager.model_config.dtype))
                yield result
    except HTTPException as error:
        if _GRAMMAR_FAILURE in str(error.detail).lower():
            raise ValueError(f"The grammar allows no token here. {error.detail}") from error
        raise


def _is_not_finite(chunk: Any) -> bool:
    info = chunk["meta_info"]
    if not (ending := info.get("finish_reason")):
        return False
    numbers = [chunk.get("embedding"), *map(info.get, _LOGPROB_KEYS)]
    return _NOT_FINITE in (ending.get("message") or "") or _holds_nan(numbers)


def _holds_nan(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_nan, value))
    return isinstance(value, float) and math.isnan(value)


def explain_not_finite(dtype: Any) -> str:
    cause = "Its weights may be damaged, or the request's embeddings or penalties too large."
    if str(dtype) == "torch.float16":
        cause = "An activation may be too large for float16: start with --dtype bfloat16."
    return f"{_NOT_FINITE} {cause}"
