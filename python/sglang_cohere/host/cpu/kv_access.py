"""The KV pool's memory and slots."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sglang_cohere.cpu.memory import huge_zeros


class CpuKVPool(MHATokenToKVPool):
    """A fixed pool whose pages take memory only once they are written."""

    def __init__(self, *args: Any, **options: Any) -> None:
        # That copy is a Triton kernel, and a chain's accepted tokens are in the right slots anyway.
        options["enable_kv_cache_copy"] = False
        with _UntouchedZeros():
            super().__init__(*args, **options)


class _UntouchedZeros(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.zeros and isinstance(args[0], tuple):
            return huge_zeros(args[0], kwargs["dtype"])
        return function(*args, **kwargs or {})


def slot_translator(runner: Any, sliding: bool) -> Callable[[Tensor], Tensor] | None:
    """Maps the slots in a request's row to those of one kind of layer. None if they are alike."""
    pool = runner.token_to_kv_pool
    ids = runner.runner_ids
    slides = sliding and pool.layer_router.routes_to(IdSpaceKind.SLIDING_WINDOW)
    kind = IdSpaceKind.SLIDING_WINDOW if slides else IdSpaceKind.FULL
    if ids.is_translating and runner.page_size == 1:
        # SGLang's general form takes a dozen operations.
        return functools.partial(ids.space(kind).table.index_select, 0)
    return functools.partial(ids.ids_in, kind) if slides or ids.is_translating else None


def layer_cache(runner: Any, layer_id: int) -> tuple[Tensor, Tensor]:
    """A layer's keys and values, each as [slot, KV heads x head_dim]."""
    pool = runner.token_to_kv_pool
    keys = pool.get_key_buffer(layer_id)
    values = pool.get_value_buffer(layer_id)
    if keys.dim() != 3:
        raise ValueError("The CPU attention backend needs SGLang's default KV cache layout.")
    return keys.view(len(keys), -1), values.view(len(values), -1)
