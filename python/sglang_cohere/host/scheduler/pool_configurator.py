"""Our pool plan behind SGLang's configurator interface."""

import dataclasses
import logging
import math
from typing import Any

from sglang.srt.mem_cache.kv.alloc.demand import window_retirement
from sglang.srt.model_executor.pool_configurator import HybridSWAPoolConfigurator
from sglang.srt.runtime_context import get_disagg, get_memory, get_parallel, get_schedule, get_spec

from sglang_cohere.sizing.pool_plan import PoolPlan, SlidingNeeds, short_request_ratio
from sglang_cohere.spec import ModelSpec

logger = logging.getLogger(__name__)

# A decode server moves a retracted request to host pools of a fifth the size, where its window
# must fit.
_MIN_DECODE_WINDOWS = 6


class WindowPoolConfigurator(HybridSWAPoolConfigurator):
    def __init__(self, kv_setup: Any, spec: ModelSpec) -> None:
        super().__init__(kv_setup)
        self._setup = kv_setup
        sliding_bytes = self._swa_cell_bytes()
        # What is left also counts a draft model's layers.
        global_bytes = math.ceil(self._cell_size - self._swa_full_tokens_ratio * sliding_bytes)
        layers = spec.layers
        sliding = sum(layer.window is not None for layer in layers)
        # A draft's bytes count as layers. A pipeline has no draft.
        mix = (global_bytes, sliding_bytes)
        if get_parallel().pp_size > 1:
            mix = (len(layers) - sliding, sliding)
        self._plan = PoolPlan(
            global_token_bytes=global_bytes,
            sliding_token_bytes=sliding_bytes,
            needs=_sliding_needs(kv_setup),
            ratio=short_request_ratio(*mix),
            requests=get_schedule().max_running_requests,
        )
        self._plan, self._reason = _adapt_to_transfers(self._plan)

    def calculate_pool_sizes(self, available_bytes: int, page_size: int) -> Any:
        tokens = self._plan.global_tokens(available_bytes)
        return self.calculate_pool_sizes_from_max_tokens(tokens, page_size)

    def calculate_pool_sizes_from_max_tokens(self, tokens: int, page_size: int) -> Any:
        tokens -= tokens % page_size
        sliding_tokens = self._plan.sliding_tokens(tokens)
        if sliding_tokens <= self._setup.sliding_window_size + page_size:
            raise ValueError(
                f"The KV pool would hold {tokens:,} tokens, which is less than one sliding window "
                f"({self._setup.sliding_window_size:,}). Raise --max-total-tokens or "
                "--mem-fraction-static, or free some memory."
            )
        return self._make_pool_config(tokens, sliding_tokens)

    def finalize_with_max_running_requests(self, config: Any) -> Any:
        tokens = config.full_max_total_num_tokens
        logger.info(
            "sglang-cohere KV pool: %s tokens in global layers, %s in sliding layers.%s",
            f"{tokens:,}",
            f"{config.swa_max_total_num_tokens:,}",
            self._reason or ("" if self._plan.requests else self._gain_from_request_limit(tokens)),
        )
        return super().finalize_with_max_running_requests(config)

    def _gain_from_request_limit(self, tokens: int) -> str:
        budget = self._plan.total_bytes(tokens)

        def tokens_with(requests: int) -> int:
            return dataclasses.replace(self._plan, requests=requests).global_tokens(budget)

        gains = [
            f"{gained:,} ({gained / tokens:.1f}x) with --max-running-requests {requests}"
            for requests in (1, 8)
            if (gained := tokens_with(requests)) > tokens
        ]
        if not gains:
            return " At this size --max-running-requests would gain nothing."
        return f" The same memory holds {' and '.join(gains)}."


def _adapt_to_transfers(plan: PoolPlan) -> tuple[PoolPlan, str]:
    """Keys that come from or go to another place need sliding slots too. Also says why."""
    transfers = get_disagg()
    mode = transfers.disaggregation_mode
    if mode == "decode" or (mode == "prefill" and transfers.enable_pd_role_switch):
        if plan.needs.page_size == 1:
            reason = (
                " A decode server takes whole prompts into both, unless --page-size is above 1."
            )
            return dataclasses.replace(plan, ratio=1, requests=None), reason
        if plan.requests:
            arriving = transfers.disaggregation_decode_extra_slots or 0
            requests = max(plan.requests + arriving, _MIN_DECODE_WINDOWS)
            # A request also reserves slots for its reply as it arrives.
            needs = dataclasses.replace(
                plan.needs, reserved_tokens=transfers.num_reserved_decode_tokens
            )
            plan = dataclasses.replace(plan, needs=needs, requests=requests)
    if get_memory().enable_hierarchical_cache:
        reason = " The host cache is divided in the same way, so the request limit is not applied."
        return dataclasses.replace(plan, requests=None), reason
    return plan, ""


def _sliding_needs(kv_setup: Any) -> SlidingNeeds:
    schedule = get_schedule()
    is_chunked = (schedule.chunked_prefill_size or 0) > 0
    return SlidingNeeds(
        window=kv_setup.sliding_window_size,
        chunk_tokens=schedule.chunked_prefill_size
        if is_chunked
        else kv_setup.model_config.context_len,
        chunks_in_flight=get_parallel().pp_size if schedule.disable_overlap_schedule else 2,
        page_size=kv_setup.page_size,
        eviction_interval=window_retirement(shares_prefixes=False).eviction_interval,
        step_tokens=get_spec().speculative_num_draft_tokens or 1,
    )
