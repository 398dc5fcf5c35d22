"""Gives SGLang our sizes for the hybrid KV pool, and reports the size of the shared one."""

from typing import Any

from sglang_cohere.host.launch.plan import plan_of


def size_hybrid_pool(stock: Any, kv_setup: Any) -> Any:
    """Swaps in our pool sizes, unless the user chose a ratio or unified memory.

    Why: SGLang gives sliding layers 80% of the full length, and sizes them from the number of
    requests only when the prefix cache is off.
    Remove when: `SWARequestCapPoolConfigurator.is_applicable` accepts the prefix cache.
    """
    from sglang.srt.runtime_context import get_memory, get_schedule

    layers = kv_setup.layer_info
    plan = plan_of(kv_setup.model_config)
    if not plan or not kv_setup.is_hybrid_swa:
        return stock
    if not layers.full_attention_layer_ids or get_memory().enable_unified_memory:
        return stock

    from sglang.srt.model_executor.pool_configurator import HybridSWAPoolConfigurator

    from sglang_cohere.host.scheduler.pool_configurator import WindowPoolConfigurator

    if get_schedule()._swa_full_tokens_ratio_explicitly_set:
        return HybridSWAPoolConfigurator(kv_setup)
    return WindowPoolConfigurator(kv_setup, plan.spec)


def report_bytes(_: None, cache: Any, *, arena: Any, **__: Any) -> None:
    """Gives /server_info and the metrics the size of the KV cache, as they have with fixed pools.

    Why: SGLang reports unified memory as 0 GB.
    Remove when: it reports the arena's size.
    """
    cache.mem_usage = arena.total_bytes / 2**30
