"""Our attention kernels as an SGLang attention backend."""

from typing import Any

import numpy as np
import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from sglang_cohere.cpu.abi import CACHE_DTYPES, FP8_DTYPES, Rounding
from sglang_cohere.cpu.attention import (
    MAX_HEAD_DIM,
    MIN_INT8_HEAD_DIM,
    CurrentBatch,
    PagedBatch,
    bind_attention,
)
from sglang_cohere.cpu.calls import Step
from sglang_cohere.cpu.library import active_library
from sglang_cohere.host.cpu.drafting.batches import new_token_counts
from sglang_cohere.host.cpu.kv_access import layer_cache, slot_translator
from sglang_cohere.host.launch.devices import CPU_BACKEND


class CpuAttentionBackend(AttentionBackend):
    def __init__(self, runner: Any) -> None:
        super().__init__()
        _refuse_unsupported(runner)
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self._runner = runner
        self._library = active_library()
        self._translators = [slot_translator(runner, sliding) for sliding in (False, True)]
        self._caches: dict[int, tuple[Tensor, Tensor]] = {}
        self._has_fp8_cache = runner.kv_cache_dtype in FP8_DTYPES
        self._batches = {layer.sliding_window_size: CurrentBatch() for layer in _layers(runner)}

    def support_triton(self) -> bool:
        return False

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for window, current in self._batches.items():
            current.set(self._locate(forward_batch, window if window > 0 else None))

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        *,
        out: Tensor | None = None,
        tails: list[int] | None = None,
        **others: Any,
    ) -> Tensor:
        """With `tails`, `q` holds only that many of each request's last tokens."""
        if (
            not save_kv_cache
            or k is None
            or (others and any(x is not None for x in others.values()))
        ):
            raise _unsupported(", ".join(others) or "layers that share their keys")
        current = self._batches[layer.sliding_window_size]
        if tails is not None:
            current = CurrentBatch(current.batch.with_queries(tails))
        q = q.flatten(1)
        out = q.new_empty(q.shape) if out is None else out
        self.bind(q, k.flatten(1), v.flatten(1), layer, out, current)()
        return out

    forward_decode = forward_extend

    def bind(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        out: Tensor,
        batch: CurrentBatch | None = None,
    ) -> Step:
        """A layer's attention on these tensors, for this step and any later one of its size."""
        if layer.layer_id not in self._caches:
            self._caches[layer.layer_id] = layer_cache(self._runner, layer.layer_id)
        batch = batch or self._batches[layer.sliding_window_size]
        cache = self._caches[layer.layer_id]
        scales = self._cache_scales(layer)
        return bind_attention(
            self._library, batch, q, (k, v), cache, layer.head_dim, layer.scaling, out, scales
        )

    def _cache_scales(self, layer: Any) -> tuple[float, float]:
        if not self._has_fp8_cache:
            return 1, 1
        # An old checkpoint has one scale for both.
        return layer.k_scale_float or 1, layer.v_scale_float or layer.k_scale_float or 1

    def _locate(self, batch: Any, window: int | None) -> PagedBatch:
        lengths = batch.seq_lens.tolist()
        queries = new_token_counts(batch)
        if batch.forward_mode.is_target_verify():
            lengths = [length + count for length, count in zip(lengths, queries, strict=True)]
        # Slots from before the first query's window may already belong to another request.
        starts = [
            0 if window is None else max(length - count - window, 0)
            for length, count in zip(lengths, queries, strict=True)
        ]
        table = self.req_to_token_pool.req_to_token.numpy()
        spans = list(zip(batch.req_pool_indices.tolist(), starts, lengths, strict=True))
        runs = [table[row, start:end] for row, start, end in spans]
        slots = torch.from_numpy(np.concatenate(runs, dtype=np.int64))
        if translate := self._translators[window is not None]:
            slots = translate(slots).long()
        keys = [end - start for _, start, end in spans]
        return PagedBatch.ending_in_new(slots, keys, queries, starts, window, _rounding(batch))


def _rounding(batch: Any) -> Rounding:
    if get_exec().deterministic.enable_deterministic_inference:
        return Rounding.AS_PREFILL
    # A token must round alike whether or not it was drafted.
    if batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify():
        return Rounding.AS_DECODE
    # A seeded prompt must round alike whether or not the prefix cache has most of it.
    is_seeded = batch.sampling_info.sampling_seeds is not None
    return Rounding.AS_PREFILL if is_seeded else Rounding.AS_FASTEST


def _layers(runner: Any) -> list[Any]:
    return [layer for layer in runner.model.modules() if isinstance(layer, RadixAttention)]


def _refuse_unsupported(runner: Any) -> None:
    if runner.kv_cache_dtype not in CACHE_DTYPES:
        raise _unsupported(f"a {runner.kv_cache_dtype} KV cache")
    if runner.use_mla_backend:
        raise _unsupported("latent attention")
    if runner.model_config.has_attention_sinks:
        raise _unsupported("attention sinks")
    for layer in _layers(runner):
        lacks = {
            "logit caps": layer.logit_cap,
            "chunked local attention": layer.use_irope,
            "non-causal attention": (
                layer.is_cross_attention or layer.attn_type != AttentionType.DECODER
            ),
            f"key heads of {layer.qk_head_dim} with value heads of {layer.v_head_dim}": (
                layer.qk_head_dim != layer.v_head_dim or layer.qk_head_dim > MAX_HEAD_DIM
            ),
            f"an int8 KV cache with heads of {layer.qk_head_dim}": (
                runner.kv_cache_dtype == torch.int8 and layer.qk_head_dim < MIN_INT8_HEAD_DIM
            ),
        }
        for feature, used in lacks.items():
            if used:
                raise _unsupported(feature)


def _unsupported(feature: str) -> ValueError:
    return ValueError(
        f"The {CPU_BACKEND} attention backend does not support {feature}. "
        "Try --attention-backend torch_native."
    )
