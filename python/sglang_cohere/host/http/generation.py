"""Everything that stands between a request and SGLang's `generate_request`."""

from collections.abc import Callable
from typing import Any

from sglang_cohere.host.http.checks.grammar import limit_grammars
from sglang_cohere.host.http.checks.request import check_batch
from sglang_cohere.host.http.results import check_results
from sglang_cohere.host.http.streams import space_out_chunks
from sglang_cohere.host.launch.plan import plan_of


def guard_generation(
    stock: Callable[..., Any], manager: Any, obj: Any, request: Any = None, **options: Any
) -> Any:
    """Checks a request as it arrives, and its results as they leave.

    Why:
    - Many prompts times `n`, a huge text or millions of logprobs stall every other request. A
      misshapen field stops the scheduler or gets a 500.
    - A small schema or pattern can keep every core busy for hours, also after a hang-up.
    - Numbers that are not finite reach the client as null scores, and a grammar that allows no
      token as a 500.
    - A stream that repeats its logprobs grows with the square of the reply.

    Remove when: `normalize_batch_and_arguments` bounds a request, SGLang can end a compile and
    answers both failures with a 400, and --incremental-streaming-output is the default.
    """
    if not plan_of(manager.model_config):
        return stock(manager, obj, request, **options)
    check_batch(manager, obj)
    results = limit_grammars(stock(manager, obj, request, **options), manager, obj)
    return space_out_chunks(check_results(results, manager), manager, obj, request)
