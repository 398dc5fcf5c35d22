"""Self-attention with a window and rotary positions chosen per layer."""

import functools
from typing import Any

from sglang.srt.layers.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding import get_rope
from torch import Tensor, nn

from sglang_cohere.gpu.heads import prepare_heads
from sglang_cohere.gpu.reference import confine
from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.layers.linear import linear_options
from sglang_cohere.layers.norm import Norm
from sglang_cohere.spec import ModelSpec


class AttentionCore(nn.Module):
    """All of a layer's attention but its projections."""

    def __init__(self, spec: ModelSpec, index: int, runtime: Runtime, prefix: str) -> None:
        super().__init__()
        layer = spec.layers[index]
        shard = runtime.shard
        self._spec = spec
        self._triton = runtime.triton and not spec.rotary_sections
        self.query_width = len(shard.heads) * spec.head_dim
        self.key_width = len(shard.kv_heads) * spec.head_dim
        norm = functools.partial(Norm, spec.norm, spec.head_dim, dtype=runtime.exact_dtype)
        self.q_norm = norm(shard.heads) if spec.qk_norm else None
        self.k_norm = norm(shard.kv_heads) if spec.qk_norm else None
        self.rotary_emb = _rotary(spec, runtime) if layer.rotary else None
        self.attn = RadixAttention(
            len(shard.heads),
            spec.head_dim,
            spec.head_dim**-0.5,
            num_kv_heads=len(shard.kv_heads),
            layer_id=index,
            sliding_window_size=runtime.window.layer if layer.window and runtime.window else -1,
            quant_config=runtime.quant_config,
            prefix=f"{prefix}.attn",
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, batch: Any) -> Tensor:
        if self._triton:
            weights = None
            if self.q_norm and self.k_norm:
                weights = self.q_norm.weight, self.k_norm.weight
            table = self.rotary_emb.cos_sin_cache if self.rotary_emb else None
            q = prepare_heads(
                q, k, v, self._spec.head_dim, weights, self._spec.norm, table, positions
            )
        else:
            if self.q_norm and self.k_norm:
                q = self.q_norm(q)
                k = self.k_norm(k)
            if self.rotary_emb:
                q, k = self.rotary_emb(positions, q, k)
            confine(k, v)
        return self.attn(q, k, v, batch).flatten(1)


class Attention(AttentionCore):
    """Returns this rank's part of the result; the block sums the ranks."""

    def __init__(self, spec: ModelSpec, index: int, runtime: Runtime, prefix: str) -> None:
        super().__init__(spec, index, runtime, prefix)
        options = functools.partial(linear_options, runtime, prefix)
        hidden = spec.hidden_size
        queries = spec.heads * spec.head_dim
        self.qkv_proj = None
        if runtime.can_merge(*(f"{prefix}.{part}_proj" for part in "qkv")):
            self.qkv_proj = QKVParallelLinear(
                hidden, spec.head_dim, spec.heads, spec.kv_heads, **options("qkv_proj", "q_proj")
            )
        elif runtime.shard.ranks > spec.kv_heads:
            raise ValueError(
                f"This checkpoint quantises the projections of {prefix} differently, so "
                f"--tp-size can be at most its {spec.kv_heads} KV heads."
            )
        else:
            keys = spec.kv_heads * spec.head_dim
            self.q_proj = ColumnParallelLinear(hidden, queries, **options("q_proj"))
            self.k_proj = ColumnParallelLinear(hidden, keys, **options("k_proj"))
            self.v_proj = ColumnParallelLinear(hidden, keys, **options("v_proj"))
        self.o_proj = RowParallelLinear(queries, hidden, reduce_results=False, **options("o_proj"))

    def forward(self, x: Tensor, positions: Tensor, batch: Any) -> Tensor:
        return self.o_proj(self.heads(x, positions, batch))[0]

    def heads(self, x: Tensor, positions: Tensor, batch: Any) -> Tensor:
        if self.qkv_proj:
            widths = [self.query_width, self.key_width, self.key_width]
            q, k, v = self.qkv_proj(x)[0].split(widths, dim=-1)
        else:
            q = self.q_proj(x)[0]
            k = self.k_proj(x)[0]
            v = self.v_proj(x)[0]
        return self.attend(q, k, v, positions, batch)


def _rotary(spec: ModelSpec, runtime: Runtime) -> Any:
    sections = {
        "rope_type": "default",
        "mrope_section": list(spec.rotary_sections),
        "mrope_interleaved": True,
    }
    return get_rope(
        spec.head_dim,
        rotary_dim=spec.head_dim,
        max_position=spec.context_length,
        base=spec.rope_theta,
        is_neox_style=bool(spec.rotary_sections),
        rope_scaling=sections if spec.rotary_sections else None,
        dtype=runtime.exact_dtype,
    )
