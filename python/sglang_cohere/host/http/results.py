"""Fails a request whose numbers are not finite, or whose grammar left it no token."""

import contextlib
import math
from collections.abc import AsyncIterator, Callable
from typing import Any

from sglang_cohere.host.architectures import is_ours
from sglang_cohere.host.http.batch_checks import listed

# SGLang's finish reason for a token outside the vocabulary, which `non_finite.py` gives it.
_OUTSIDE_VOCABULARY = "NaN happened"
_LOGPROB_KEYS = ("input_token_logprobs", "output_token_logprobs", "output_token_ids_logprobs")
_GRAMMAR_FAILURE = "grammar"


def check_results(stock: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    """Turns such a reply into an error that says why.

    Why: SGLang ends the first as if it had stopped, with null scores, and the second with a 500.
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
                    raise ValueError(_explanation(manager))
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
    return ending.get("matched") == _OUTSIDE_VOCABULARY or _holds_nan(numbers)


def _holds_nan(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_nan, value))
    return isinstance(value, float) and math.isnan(value)


def _explanation(manager: Any) -> str:
    cause = "Its weights may be damaged, or the request's embeddings or penalties too large."
    if str(manager.model_config.dtype) == "torch.float16":
        cause = "An activation may be too large for float16: start with --dtype bfloat16."
    return f"The model's logits for this request are not finite. {cause}"
