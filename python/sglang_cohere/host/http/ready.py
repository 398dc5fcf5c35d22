"""The last line of a start's log."""

import contextlib
import logging
import time
from typing import Any

import requests
from sglang.srt.entrypoints import http_server
from sglang.srt.runtime_context import get_serving

from sglang_cohere.host.launch.devices import on_our_cpu
from sglang_cohere.host.launch.memory_check import loaded_bytes
from sglang_cohere.host.launch.plan import plan_of
from sglang_cohere.sizing.capacity import GIB

logger = logging.getLogger(__name__)

_TRIES = 10


def say_ready(_: None, server_args: Any, *__: Any, **___: Any) -> None:
    """Gives the URL, the context that a request can use, and the memory taken.

    Why: SGLang's last line gives none of them, and each is somewhere in a long log.
    Remove when: that line gives them.
    """
    manager = http_server.get_global_state().tokenizer_manager
    plan = plan_of(manager.model_config)
    if not plan or manager.server_status.name != "Up":
        return
    weights = loaded_bytes(manager.model_config, plan, on_our_cpu()) / GIB
    cache = _cache_size(server_args)
    logger.info(
        "sglang-cohere is ready at %s. A request can hold %s tokens. The weights take %.2f GiB%s.",
        server_args.url(),
        f"{manager.max_req_len:,}",
        weights,
        "" if cache is None else f", and each rank's KV cache up to {cache:.2f} GiB",
    )


def _cache_size(server_args: Any) -> float | None:
    """Only the schedulers know it. With no warm-up, the server may not be listening yet."""
    for _ in range(_TRIES):
        with contextlib.suppress(LookupError, requests.RequestException):
            reply = requests.get(
                f"{server_args.url()}/server_info",
                headers={"Authorization": f"Bearer {get_serving().api_key}"},
                timeout=10,
                verify=http_server.ssl_verify_of(server_args),
            )
            return reply.json()["internal_states"][0]["memory_usage"]["kvcache"]
        time.sleep(0.2)
    return None
