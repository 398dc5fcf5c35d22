"""The residual add and the norm, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_cohere.spec import NormSpec

# Sixteen warps of 64 lanes are the most that an AMD block holds.
_VALUES_PER_WARP = 512
_MAX_WARPS = 16


@triton.jit
def add_norm_kernel(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SUBTRACT_MEAN: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if update is not None:
        # The norm sees the sum as it is stored, so that where a pipeline is cut changes nothing.
        stored = (x + tl.load(update + at, inside, 0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, stored, inside)
        x = stored.to(tl.float32)
    if SUBTRACT_MEAN:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(normed + at, x * tl.load(weight + columns, inside, 0.0).to(tl.float32), inside)


def add_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, spec: NormSpec
) -> tuple[Tensor, Tensor]:
    """Returns residual + update, and its norm. The inputs stay as they are."""
    residual = residual.contiguous()
    tokens, width = residual.shape
    total = residual if update is None else torch.empty_like(residual)
    normed = torch.empty_like(residual)
    block = triton.next_power_of_2(width)
    add_norm_kernel[(tokens,)](
        residual,
        None if update is None else update.contiguous(),
        weight,
        total,
        normed,
        spec.eps,
        WIDTH=width,
        BLOCK=block,
        SUBTRACT_MEAN=spec.subtract_mean,
        num_warps=min(max(block // _VALUES_PER_WARP, 1), _MAX_WARPS),
    )
    return total, normed
