"""The input of a block's second product: attention's result, with SwiGLU written beside it."""

import triton
import triton.language as tl
from torch import Tensor

# One 16-byte load for each thread of four warps.
_BLOCK = 1024


@triton.jit
def join_kernel(
    attended: tl.tensor,
    gate_up: tl.tensor,
    joined: tl.tensor,
    attended_stride: tl.tensor,
    gate_up_stride: tl.tensor,
    ATTENDED: tl.constexpr,
    MLP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    out = joined + token * (ATTENDED + MLP) + columns
    if first < ATTENDED:
        inside = columns < ATTENDED
        tl.store(out, tl.load(attended + token * attended_stride + columns, inside), inside)
    if first < MLP:
        inside = columns < MLP
        gates = gate_up + token * gate_up_stride + columns
        gate = tl.load(gates, inside, 0.0).to(tl.float32)
        up = tl.load(gates + MLP, inside, 0.0).to(tl.float32)
        tl.store(out + ATTENDED, gate * tl.sigmoid(gate) * up, inside)


def join_swiglu(attended: Tensor, gate_up: Tensor) -> Tensor:
    """[attended | silu(gate) * up]. The rows of either input may lie apart."""
    (tokens, width) = attended.shape
    mlp = gate_up.shape[1] // 2
    joined = gate_up.new_empty(tokens, width + mlp)
    join_kernel[tokens, triton.cdiv(max(width, mlp), _BLOCK)](
        attended,
        gate_up,
        joined,
        attended.stride(0),
        gate_up.stride(0),
        ATTENDED=width,
        MLP=mlp,
        BLOCK=_BLOCK,
    )
    return joined
