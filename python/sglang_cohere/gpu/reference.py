"""What each Triton kernel computes, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from sglang_cohere.spec import NormSpec


def add_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, spec: NormSpec
) -> tuple[Tensor, Tensor]:
    total = residual if update is None else residual + update
    return total, (_normalise(total, spec) * weight).to(total.dtype)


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
    q = q.clone(memory_format=torch.contiguous_format)
    for values, weight in zip((q, k), weights or (None, None), strict=True):
        x = values.float().unflatten(1, (-1, head_dim))
        if weight is not None:
            x = _normalise(x, spec) * weight
        if table is not None:
            cos, sin = table[positions, None].float().chunk(2, dim=-1)
            even = x[..., 0::2]
            odd = x[..., 1::2]
            x = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
        values.copy_(x.flatten(1))
    confine(k, v)
    return q


def confine(k: Tensor, v: Tensor) -> None:
    """Moves a NaN or an infinity from a token's value to its key, in place.

    Attention masks a key out, but only gives a value a weight of zero. So a NaN value would spoil
    the tokens before it, which other requests share through the prefix cache.
    """
    k.masked_fill_(~v.isfinite(), torch.nan)
    v.nan_to_num_(0, 0, 0)


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    return (x.float() @ weight.float().T).to(x.dtype)


def route_by_sigmoid(logits: Tensor, active: int) -> tuple[Tensor, Tensor]:
    scores, chosen = logits.float().sort(descending=True, stable=True)
    return scores[:, :active].sigmoid(), chosen[:, :active].to(torch.int32)


def _normalise(x: Tensor, spec: NormSpec) -> Tensor:
    normalise = functional.layer_norm if spec.subtract_mean else functional.rms_norm
    return normalise(x.float(), x.shape[-1:], eps=spec.eps)
