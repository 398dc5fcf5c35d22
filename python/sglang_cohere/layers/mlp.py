"""The SwiGLU feed-forward layer."""

import functools

import torch
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    RowParallelLinear,
)
from torch import Tensor, nn

from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.layers.linear import linear_options
from sglang_cohere.spec import ModelSpec


class Mlp(nn.Module):
    """Returns this rank's part of the result; the block sums the ranks."""

    def __init__(self, spec: ModelSpec, index: int, runtime: Runtime, prefix: str) -> None:
        super().__init__()
        options = functools.partial(linear_options, runtime, prefix)
        hidden = spec.hidden_size
        width = spec.mlp_width(index)
        self.gate_up_proj = None
        if runtime.can_merge(f"{prefix}.gate_proj", f"{prefix}.up_proj"):
            self.gate_up_proj = MergedColumnParallelLinear(
                hidden, [width, width], **options("gate_up_proj", "gate_proj")
            )
        else:
            self.gate_proj = ColumnParallelLinear(hidden, width, **options("gate_proj"))
            self.up_proj = ColumnParallelLinear(hidden, width, **options("up_proj"))
        self.swiglu = SiluAndMul()
        self.down_proj = RowParallelLinear(
            width, hidden, reduce_results=False, **options("down_proj")
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_up_proj:
            gate_up = self.gate_up_proj(x)[0]
        else:
            gate_up = torch.cat([self.gate_proj(x)[0], self.up_proj(x)[0]], dim=-1)
        return self.down_proj(self.swiglu(gate_up))[0]
