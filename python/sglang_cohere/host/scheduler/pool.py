"""Gives SGLang our sizes for the hybrid KV pool."""

from typing import Any

from sglang_cohere.host.architectures import is_ours


def size_hybrid_pool(stock: Any, kv_setup: Any) -> Any:
    """Swaps in our pool sizes, unless the user chose a ratio or unified memory.

    Why: SGLang gives sliding layers 80% of the full length, and sizes them from the number of
    requests only when the prefix cache is off.
    Remove when: `SWARequestCapPoolConfigurator.is_applicable` accepts the prefix cache.
    """
    from sglang.srt.runtime_context import get_memory, get_schedule

    layers = kv_setup.layer_info
    if not is_ours(kv_setup.model_config.hf_config) or not kv_setup.is_hybrid_swa:
        return stock
    if not layers.full_attention_layer_ids or get_memory().enable_unified_memory:
        return stock

    from sglang.srt.model_executor.pool_configurator import HybridSWAPoolConfigurator

    from sglang_cohere.host.scheduler.pool_configurator import WindowPoolConfigurator

    if get_schedule()._swa_full_tokens_ratio_explicitly_set:
        return HybridSWAPoolConfigurator(kv_setup)
    return WindowPoolConfigurator(kv_setup)
