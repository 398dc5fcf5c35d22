"""Bounds what a stream costs whose every chunk repeats all logprobs so far."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from sglang_cohere.host.http.checks.batch import listed
from sglang_cohere.host.http.limits import STREAM_BYTES_PER_TOKEN

# These send SGLang's chunks as they are. The other routes send only what is new.
_ROUTES = ("/generate", "/vertex_generate")


def space_out_chunks(results: Any, manager: Any, obj: Any, request: Any) -> Any:
    """Sends large chunks less often. Nothing is lost, since each holds all that came before."""
    route = getattr(request, "scope", {}).get("route")
    if getattr(route, "path", None) not in _ROUTES:
        return results
    has_logprobs = any(listed(obj.return_logprob) + listed(obj.return_sampling_mask))
    repeats = obj.stream and not manager.incremental_streaming_output
    return _spaced(results) if has_logprobs and repeats else results


async def _spaced(results: Any) -> AsyncIterator[Any]:
    from sglang.srt.utils.json_response import dumps_json

    # For each reply, the length in tokens at which its next chunk is sent.
    due: dict[int, int] = {}
    async with contextlib.aclosing(results):
        async for chunk in results:
            index = chunk.get("index", 0)
            info = chunk["meta_info"]
            if info.get("finish_reason"):
                yield chunk
            elif (tokens := info["completion_tokens"]) >= due.get(index, 0):
                due[index] = tokens + len(dumps_json(chunk)) // STREAM_BYTES_PER_TOKEN
                yield chunk
