"""The KV pool as an attention backend sees it, on every supported SGLang."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor


def slot_translator(runner: Any, sliding: bool) -> Callable[[Tensor], Tensor] | None:
    """Maps the slots in a request's row to those of one kind of layer. None if they are alike."""
    pool = runner.token_to_kv_pool
    if hasattr(runner, "runner_ids"):
        from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

        if sliding and pool.layer_router.routes_to(IdSpaceKind.SLIDING_WINDOW):
            return functools.partial(runner.runner_ids.ids_in, IdSpaceKind.SLIDING_WINDOW)
        if runner.runner_ids.is_translating:
            return functools.partial(runner.runner_ids.ids_in, IdSpaceKind.FULL)
        return None

    from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

    return pool.translate_loc_from_full_to_swa if sliding and isinstance(pool, SWAKVPool) else None


def layer_cache(runner: Any, layer_id: int) -> tuple[Tensor, Tensor]:
    """A layer's keys and values, each as [slot, KV heads x head_dim]."""
    pool = runner.token_to_kv_pool
    keys = pool.get_key_buffer(layer_id)
    values = pool.get_value_buffer(layer_id)
    if keys.dim() != 3:
        raise ValueError("The CPU attention backend needs SGLang's default KV cache layout.")
    return keys.view(len(keys), -1), values.view(len(values), -1)
