"""A linear layer's product for a few tokens, whose time is that of reading the weights."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# On an H100, each is within 3% of the best tile for every matrix of Command R7B.
_ONE_TOKEN = Tile(tokens=1, outputs=4, inputs=1024, warps=4, stages=1)
_FEW_TOKENS = Tile(tokens=16, outputs=16, inputs=256, warps=2, stages=4)
MAX_TOKENS = _FEW_TOKENS.tokens


@triton.jit
def product_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    x_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    outputs = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    tokens = tl.arange(0, BLOCK_TOKENS)[None, :]
    rows = weight + outputs.to(tl.int64) * INPUTS
    sums = tl.zeros(
        (BLOCK_OUTPUTS, BLOCK_INPUTS if BLOCK_TOKENS == 1 else BLOCK_TOKENS), tl.float32
    )
    for first in range(0, INPUTS, BLOCK_INPUTS):
        inputs = first + tl.arange(0, BLOCK_INPUTS)
        inside = (outputs < OUTPUTS) & (inputs < INPUTS)[None, :]
        # A weight is read once a step, so the cache is better spent on keys and activations.
        weights = tl.load(rows + inputs[None, :], inside, 0.0, eviction_policy="evict_first")
        if BLOCK_TOKENS == 1:
            values = tl.load(x + inputs, inputs < INPUTS, 0.0)
            sums += weights.to(tl.float32) * values.to(tl.float32)[None, :]
        else:
            present = (tokens < count) & (inputs < INPUTS)[:, None]
            values = tl.load(x + tokens * x_stride + inputs[:, None], present, 0.0)
            sums = tl.dot(weights, values, sums)
    if BLOCK_TOKENS == 1:
        sums = tl.sum(sums, 1, keep_dims=True)
    tl.store(result + tokens * OUTPUTS + outputs, sums, (tokens < count) & (outputs < OUTPUTS))


def product_pays(dtype: torch.dtype, device: str) -> bool:
    """Whether it is known to beat cuBLAS here, which was measured on Hopper only."""
    is_nvidia = device == "cuda" and bool(torch.version.cuda)
    return dtype.itemsize == 2 and is_nvidia and torch.cuda.get_device_capability()[0] == 9


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, for up to MAX_TOKENS rows that may lie apart, and a contiguous weight."""
    outputs, inputs = weight.shape
    result = x.new_empty(len(x), outputs)
    tile = _ONE_TOKEN if len(x) == 1 else _FEW_TOKENS
    product_kernel[(triton.cdiv(outputs, tile.outputs),)](
        x,
        weight,
        result,
        len(x),
        x.stride(0),
        OUTPUTS=outputs,
        INPUTS=inputs,
        BLOCK_TOKENS=tile.tokens,
        BLOCK_OUTPUTS=tile.outputs,
        BLOCK_INPUTS=tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return result
