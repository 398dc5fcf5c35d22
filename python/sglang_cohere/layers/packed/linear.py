"""Our kernels as the method of one of SGLang's linear layers."""

import functools
from typing import Any

import torch
from sglang.srt.layers.linear import RowParallelLinear
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from torch import Tensor, nn

from sglang_cohere.cpu.abi import Epilogue
from sglang_cohere.cpu.matrices.packed import Part
from sglang_cohere.cpu.matrices.storage import Storage


class PackedLinear(LinearMethodBase):
    """Stands in for a quantisation config. Build the layer with no bias: this method adds one."""

    def __init__(self, storage: Storage, rank: int, dtype: torch.dtype, epilogue: Epilogue) -> None:
        """`dtype` is that of the results."""
        self._storage = storage
        self._rank = rank
        self._dtype = dtype
        self._epilogue = epilogue

    def get_quant_method(self, layer: Any, prefix: str) -> "PackedLinear":
        return self

    def create_weights(self, layer: Any, *_: Any, **sizes: Any) -> None:
        inputs = sizes["input_size_per_partition"]
        (outputs,) = sizes["output_partition_sizes"]
        self.bias = nn.Parameter(torch.zeros(outputs, dtype=torch.float32), requires_grad=False)
        matrix = self._storage.matrix(inputs, {"y": Part(outputs, self._epilogue, self.bias)})
        layer.weight = matrix.weight
        layer.matrix = matrix
        by_input = isinstance(layer, RowParallelLinear)
        share = inputs if by_input else outputs
        mine = slice(self._rank * share, (self._rank + 1) * share)
        layer.weight.weight_loader = lambda _, rows: matrix.write(
            rows[:, mine] if by_input else rows[mine], "y"
        )
        layer.weight.weight_reader = functools.partial(matrix.read_part, "y")
        # Where the ranks' results are summed, only one brings the bias.
        self.bias.weight_loader = lambda bias, values: bias.data.copy_(  # type: ignore[attr-defined]
            values * (self._rank == 0) if by_input else values[mine]
        )

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        result = torch.empty(len(x), len(self.bias), dtype=self._dtype)
        layer.matrix.multiply(x, {"y": result})
        return result
