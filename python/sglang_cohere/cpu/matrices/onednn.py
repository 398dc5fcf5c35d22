"""Large bfloat16 products through PyTorch's oneDNN, which uses AMX where the CPU has it."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from sglang_cohere.cpu.abi import Epilogue
from sglang_cohere.cpu.calls import Step
from sglang_cohere.cpu.matrices.packed import PANEL_WIDTH, PackedMatrix, ceil_div
from sglang_cohere.cpu.norm import Norm

# Not measured on AMX. Unpacking costs a pass over the weights, which fewer tokens cannot repay.
MIN_TOKENS = 256
# This many panels are unpacked at once, so that they are still in the cache for oneDNN.
_SLAB_PANELS = 32


class OneDnnMatrix(PackedMatrix):
    """Multiplies long prompts with oneDNN, and fewer tokens with our kernels, from one copy."""

    def bind(self, x: Tensor, into: Mapping[str, Tensor], norm: Norm | None = None) -> Step:
        ours = super().bind(x, into, norm)  # It also checks the shapes.
        return ours if len(x) < MIN_TOKENS else functools.partial(self._multiply, x, into, norm)

    def _multiply(self, x: Tensor, into: Mapping[str, Tensor], norm: Norm | None) -> None:
        x = (norm.apply(x) if norm else x).bfloat16()
        for name, out in into.items():
            part = self.parts[name]
            start = self.first_panels[name]
            panels = self.weight[start : start + part.halves * ceil_div(part.outputs, PANEL_WIDTH)]
            targets = out.split(_SLAB_PANELS // part.halves * PANEL_WIDTH, dim=1)
            done = 0
            for slab, target in zip(panels.split(_SLAB_PANELS), targets, strict=True):
                sums = functional.linear(x, self._rows(slab))
                first = done
                done = done + target.shape[1]
                if part.bias is not None:
                    sums = sums[:, : done - first] + part.bias[first:done]
                if part.epilogue == Epilogue.GELU:
                    sums = functional.gelu(sums, approximate="tanh")
                elif part.epilogue == Epilogue.SWIGLU:
                    gate, up = sums.unflatten(1, (-1, 2, PANEL_WIDTH)).float().unbind(2)
                    sums = (functional.silu(gate) * up).flatten(1)
                elif part.epilogue == Epilogue.GATE:
                    sums = functional.silu(target.float()) * sums[:, : target.shape[1]]
                store = target.add_ if part.epilogue == Epilogue.ADD else target.copy_
                store(sums[:, : target.shape[1]])

    def _rows(self, panels: Tensor) -> Tensor:
        pairs = panels.view(torch.int32).squeeze(3).transpose(1, 2).contiguous()
        return pairs.flatten(0, 1).view(torch.bfloat16)[:, : self.inputs]
