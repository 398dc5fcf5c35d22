"""North's routing in one launch: the best experts, each weighted by its own sigmoid."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def route_kernel(
    logits: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    stride: tl.tensor,
    COUNT: tl.constexpr,
    ACTIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, BLOCK)
    scores = tl.load(logits + token * stride + experts, experts < COUNT, 0.0).to(tl.float32)
    # A graph's padding rows hold anything, and must still name experts that exist and differ.
    scores = tl.where(scores > -1e38, scores, -1e38)
    scores = tl.where(experts < COUNT, scores, float("-inf"))
    for place in tl.static_range(ACTIVE):
        best = tl.max(scores)
        expert = tl.min(tl.where(scores == best, experts, BLOCK))
        tl.store(weights + token * ACTIVE + place, tl.sigmoid(best))
        tl.store(chosen + token * ACTIVE + place, expert)
        scores = tl.where(experts == expert, float("-inf"), scores)


def route_by_sigmoid(logits: Tensor, active: int) -> tuple[Tensor, Tensor]:
    """Each token's weights and experts, the best first."""
    tokens, count = logits.shape
    weights = logits.new_empty(tokens, active, dtype=torch.float32)
    chosen = logits.new_empty(tokens, active, dtype=torch.int32)
    route_kernel[(tokens,)](
        logits,
        weights,
        chosen,
        logits.stride(0),
        COUNT=count,
        ACTIVE=active,
        BLOCK=triton.next_power_of_2(count),
        num_warps=1,
    )
    return weights, chosen
