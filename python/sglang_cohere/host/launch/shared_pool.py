"""Makes SGLang's unified memory the default: one budget for the sliding and the global layers."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from sglang_cohere import settings
from sglang_cohere.host.launch.devices import on_our_cpu, uses_our_kernels
from sglang_cohere.host.launch.obstacles import first_obstacle
from sglang_cohere.host.launch.plan import plan_for_flags
from sglang_cohere.host.launch.windows import keeps_shared_pool, window_arguments
from sglang_cohere.sizing.pool_plan import PoolPlan, SlidingNeeds, short_request_ratio
from sglang_cohere.spec import ModelSpec

logger = logging.getLogger(__name__)

# SGLang's unified memory refuses these, or switches them off.
_NEED_FIXED_POOLS = (
    "cuda_graph_persistence",
    "disable_hybrid_swa_memory",
    "enable_flexkv",
    "enable_hierarchical_cache",
    "enable_hisparse",
    "enable_kv_cache_sharding",
    "enable_lmcache",
    "enable_prefill_weight_versions",
    "enable_two_batch_overlap",
    "enable_unified_cache_external_linker",
    "prefill_only_disable_kv_cache",
    "radix_cache_backend",
)
_OTHER_MODEL = "a model that is not one of Cohere's with sliding and global layers"
_PLAIN_CACHE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2", "int8")


def share_by_default(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Switches unified memory on, in as many bytes as the two fixed pools would take.

    Why: no fixed division suits both long and short requests, and SGLang refuses unified memory
    with an attention backend that it does not know.
    Remove when: unified memory is SGLang's default, and a platform can vouch for its backend.
    """
    from sglang.srt.arg_groups.model_override_base import (
        attention_backends_of,
        resolving_view,
    )
    from sglang.srt.arg_groups.overrides import declare_resolution

    flags = resolving_view(server_args)
    plan = plan_for_flags(server_args)
    backends = attention_backends_of(flags)
    is_hybrid = plan and plan.spec.mixes_layer_kinds
    obstacle = _obstacle(flags, backends) if is_hybrid else _OTHER_MODEL
    if flags.enable_unified_memory:
        if obstacle and on_our_cpu():
            raise ValueError(f"On a CPU, --enable-unified-memory does not work with {obstacle}.")
    elif is_hybrid:
        if obstacle := obstacle or _wish_for_fixed_pools(flags):
            logger.info("sglang-cohere keeps a fixed KV pool for each kind of layer: %s.", obstacle)
        else:
            logger.info("sglang-cohere gives the sliding and the global layers one KV budget.")
            declare_resolution(server_args, __name__, enable_unified_memory=True)
    if plan and not obstacle and not flags._swa_full_tokens_ratio_explicitly_set:
        ratio = _sliding_ratio(flags, plan.spec, backends)
        declare_resolution(server_args, __name__, swa_full_tokens_ratio=ratio)
    if flags.enable_unified_memory and uses_our_kernels(backends):
        declare_resolution(server_args, __name__, enable_page_major_kv_layout=True)
    else:
        previous(server_args)


def _obstacle(flags: Any, backends: tuple[str, str]) -> str | None:
    from sglang.srt.environ import envs

    preempts = flags.enable_priority_scheduling and not flags.disable_priority_preemption
    others = {
        **{f"the {name} attention backend": not keeps_shared_pool(name) for name in backends},
        "--disaggregation-mode": flags.disaggregation_mode != "null",
        "--kv-canary": flags.kv_canary != "none",
        "--pp-size": flags.pp_size > 1,
        "--speculative-algorithm": flags.speculative_algorithm and not uses_our_kernels(backends),
        f"--kv-cache-dtype {flags.kv_cache_dtype}": flags.kv_cache_dtype not in _PLAIN_CACHE_DTYPES,
        "priority preemption": preempts,
        "SGLang's benchmark of one batch": runs_one_batch(),
        "SGLANG_DISABLE_LAZY_COMPACTION": envs.SGLANG_DISABLE_LAZY_COMPACTION.get(),
    }
    return first_obstacle(flags, _NEED_FIXED_POOLS, others)


def runs_one_batch() -> bool:
    """Its stand-in for the prefix cache lacks what unified memory calls."""
    program = getattr(sys.modules["__main__"], "__spec__", None)
    return getattr(program, "name", "").endswith((".model_batch", "one_batch"))


def _wish_for_fixed_pools(flags: Any) -> str | None:
    if flags._swa_full_tokens_ratio_explicitly_set:
        return "--swa-full-tokens-ratio"
    return None if settings.SHARED_KV.is_on() else f"{settings.SHARED_KV.name}=0"


def _sliding_ratio(flags: Any, spec: ModelSpec, backends: tuple[str, str]) -> float:
    """SGLang turns --max-total-tokens into bytes with this. It divides nothing."""
    from sglang.srt.environ import envs

    assert spec.window
    sliding = sum(layer.window is not None for layer in spec.layers)
    ratio = short_request_ratio(len(spec.layers) - sliding, sliding)
    if not (tokens := flags.max_total_tokens):
        return ratio
    needs = SlidingNeeds(
        window=window_arguments(spec.window, *backends).runner,
        chunk_tokens=max(flags.chunked_prefill_size or 0, 0) or spec.context_length,
        chunks_in_flight=1 if flags.disable_overlap_schedule else 2,
        page_size=flags.page_size or 1,
        eviction_interval=envs.SGLANG_SWA_EVICTION_INTERVAL.get(),
        step_tokens=flags.speculative_num_draft_tokens or 1,
    )
    plan = PoolPlan(1, 1, needs, ratio, flags.max_running_requests)
    # SGLang rounds the product down.
    return min((plan.sliding_tokens(tokens) + 0.5) / tokens, 1)
