"""Fails a request whose numbers are not finite, or whose grammar left it no token."""

import contextlib
import math
from collections.abc import AsyncIterator
from typing import Any

from sglang_cohere.host.http.checks.batch import listed
from sglang_cohere.host.scheduler.messages import NOT_FINITE, explain_not_finite

_LOGPROB_KEYS = ("input_token_logprobs", "output_token_logprobs", "output_token_ids_logprobs")
_GRAMMAR_FAILURE = "grammar"


async def check_results(results: Any, manager: Any) -> AsyncIterator[Any]:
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
    return NOT_FINITE in (ending.get("message") or "") or _holds_nan(numbers)


def _holds_nan(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_nan, value))
    return isinstance(value, float) and math.isnan(value)
