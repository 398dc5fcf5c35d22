"""Reads a server's KV pools, and finds how many long requests the same memory can hold."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sglang_cohere.evals.client import memory_usage_in
from sglang_cohere.evals.server import Server, serve
from sglang_cohere.sizing.capacity import Deployment
from sglang_cohere.sizing.pool_plan import SlidingNeeds
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.shards import Stage

LONG_REQUEST = 32768
# The goal, as a multiple of what a plain pool of equal bytes holds.
MIN_REQUESTS = 2.5


def pool_of(server: Server) -> dict[str, Any]:
    info = server.get("/server_info")
    kept = (
        "tp_size",
        "chunked_prefill_size",
        "page_size",
        "kv_cache_dtype",
        "max_total_num_tokens",
    )
    gibibytes = memory_usage_in(info)["kvcache"]
    return {"bytes": int(gibibytes * 2**30), **{key: info[key] for key in kept}}


def long_requests(
    spec: ModelSpec, model: str | Path, flags: Sequence[object], pool: dict[str, Any]
) -> dict[str, int]:
    """Starts again with the request limit that the same memory allows, and reads the pools."""
    stage = Stage(spec, range(len(spec.layers)))
    needs = SlidingNeeds((spec.window or 0) + 1, pool["chunked_prefill_size"], 2, pool["page_size"])
    value_bytes = 1 if "fp8" in pool["kv_cache_dtype"] else 2
    plan = Deployment(spec, pool["tp_size"], (stage,), needs, value_bytes)
    requests = max(
        plan.requests_that_fit(LONG_REQUEST, pool["bytes"] + plan.weight_bytes(stage)), 1
    )
    limits = ["--max-running-requests", requests, "--max-total-tokens", requests * LONG_REQUEST]
    with serve(model, *flags, *limits, start_seconds=None) as server:
        limited = pool_of(server)
    return {
        "ours": min(requests, limited["max_total_num_tokens"] // LONG_REQUEST),
        "plain": limited["bytes"] // plan.cache_bytes(stage, 1, LONG_REQUEST, plain=True),
    }
