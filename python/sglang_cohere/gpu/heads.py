"""The per-head norm and the interleaved rotary embedding."""

import triton
import triton.language as tl
from torch import Tensor

from sglang_cohere.spec import NormSpec

# Eight heads of 128 give each thread of four warps one 16-byte load.
_HEADS_AT_ONCE = 8


@triton.jit
def _prepare(
    row: tl.tensor,
    result: tl.tensor,
    values: tl.tensor,
    weight: tl.tensor,
    angles: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    SUBTRACT_MEAN: tl.constexpr,
) -> None:
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, BLOCK_DIM)[None, :]
    at = heads * DIM + columns
    inside = (heads < HEADS) & (columns < DIM)
    x = tl.load(row + at, inside, 0.0).to(tl.float32)
    if weight is not None:
        if SUBTRACT_MEAN:
            x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / DIM, 0.0)
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x *= tl.load(weight + at, inside, 0.0).to(tl.float32)
    if angles is not None:
        pairs = tl.arange(0, BLOCK_DIM // 2)[None, :]
        cos = tl.load(angles + pairs, pairs < DIM // 2, 0.0).to(tl.float32)
        sin = tl.load(angles + DIM // 2 + pairs, pairs < DIM // 2, 0.0).to(tl.float32)
        even, odd = tl.split(tl.reshape(x, (BLOCK_HEADS, BLOCK_DIM // 2, 2)))
        turned = tl.join(even * cos - odd * sin, odd * cos + even * sin)
        x = tl.reshape(turned, (BLOCK_HEADS, BLOCK_DIM))
    if values is not None:
        is_finite = tl.abs(tl.load(values + at, inside, 0.0).to(tl.float32)) < float("inf")
        tl.store(values + at, 0.0, inside & ~is_finite)
        x = tl.where(is_finite, x, float("nan"))
    tl.store(result + at, x, inside)


@triton.jit
def heads_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    new_q: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    eps: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    SUBTRACT_MEAN: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    angles = None if table is None else table + tl.load(positions + token) * DIM
    q_row = q + token * q_stride
    k_row = k + token * k_stride
    v_row = v + token * v_stride
    new_row = new_q + token * Q_HEADS * DIM
    _prepare(
        q_row,
        new_row,
        None,
        q_weight,
        angles,
        eps,
        Q_HEADS,
        DIM,
        BLOCK_HEADS,
        BLOCK_DIM,
        SUBTRACT_MEAN,
    )
    if tl.program_id(1) * BLOCK_HEADS < K_HEADS:
        _prepare(
            k_row,
            k_row,
            v_row,
            k_weight,
            angles,
            eps,
            K_HEADS,
            DIM,
            BLOCK_HEADS,
            BLOCK_DIM,
            SUBTRACT_MEAN,
        )


def prepare_heads(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    head_dim: int,
    weights: tuple[Tensor, Tensor] | None,
    spec: NormSpec,
    table: Tensor | None,
    positions: Tensor,
) -> Tensor:
    """Normalises, then rotates, q and k, and does what `reference.confine` does to k and v.

    Each is [token, heads x head_dim], in rows that may lie apart. k and v change in place.
    q is returned in adjoining rows, which attention would otherwise copy it to.
    `weights` has a row for each head, and `table` a row of [cos | sin] for each position.
    """
    new_q = q.new_empty(q.shape)
    heads = q.shape[1] // head_dim
    heads_kernel[len(q), triton.cdiv(heads, _HEADS_AT_ONCE)](
        q,
        k,
        v,
        new_q,
        *(weights or (None, None)),
        table,
        positions,
        q.stride(0),
        k.stride(0),
        v.stride(0),
        spec.eps,
        Q_HEADS=heads,
        K_HEADS=k.shape[1] // head_dim,
        DIM=head_dim,
        BLOCK_HEADS=_HEADS_AT_ONCE,
        BLOCK_DIM=triton.next_power_of_2(head_dim),
        SUBTRACT_MEAN=spec.subtract_mean,
    )
    return new_q
