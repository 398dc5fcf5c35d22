"""Cohere's norm: no bias, computed in float32."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sglang_cohere.cpu import norm as cpu_norm
from sglang_cohere.cpu.heads import normalise_rows
from sglang_cohere.cpu.library import active_library
from sglang_cohere.gpu.norm import add_norm
from sglang_cohere.layers.stream import Stream
from sglang_cohere.spec import NormSpec


class Norm(nn.Module):
    """Normalises the last axis. With `heads`, each of this rank's heads has a weight row."""

    def __init__(
        self,
        spec: NormSpec,
        width: int,
        heads: range | None = None,
        dtype: torch.dtype | None = None,
        triton: bool = False,
        packed: bool = False,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.width = width
        self._triton = triton
        self._packed = packed
        shape = (width,) if heads is None else (len(heads), width)
        self.weight = nn.Parameter(torch.ones(shape, dtype=dtype), requires_grad=False)
        if heads is not None:
            self.weight.weight_loader = (  # type: ignore[attr-defined]
                lambda weight, rows: weight.data.copy_(rows[heads.start : heads.stop])
            )

    def forward(self, x: Tensor) -> Tensor:
        if self._packed:
            return normalise_rows(active_library(), x, self.for_kernels())
        normalise = functional.layer_norm if self.spec.subtract_mean else functional.rms_norm
        if self.weight.dim() == 1:
            # PyTorch computes 16-bit inputs in float32 itself.
            return normalise(x, (self.width,), self.weight.to(x.dtype), eps=self.spec.eps)
        heads = normalise(
            x.float().unflatten(1, (-1, self.width)), (self.width,), eps=self.spec.eps
        )
        return (heads * self.weight).flatten(1).to(x.dtype)

    def for_kernels(self) -> cpu_norm.Norm:
        weight = self.weight.view(-1, self.width)
        return cpu_norm.Norm(weight, self.spec.eps, self.spec.subtract_mean)

    def of_stream(self, stream: Stream) -> tuple[Tensor, Tensor]:
        """The residual with its update added, and the norm of that."""
        if self._triton:
            return add_norm(*stream, self.weight, self.spec)
        total = stream.residual if stream.update is None else stream.total()
        return total, self(total)
