"""The tower's linear layers, activation and attention, for the device that serves."""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.linear import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn
from torch.nn import functional

from sglang_cohere.cpu.abi import Epilogue
from sglang_cohere.cpu.attention import attend_within_tiles
from sglang_cohere.cpu.library import active_library
from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.layers.packed.linear import PackedLinear


class Operations:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._storage = runtime.packed
        if self._storage and self._storage.quantization:
            # Four bits need calibrating, and the text model's passage holds no image.
            self._storage = dataclasses.replace(self._storage, quantization="int8")

    def column_parallel(
        self, inputs: int, outputs: int, name: str, epilogue: Epilogue = Epilogue.STORE
    ) -> Any:
        """A linear layer that gives this rank's share of the outputs."""
        return self._linear(ColumnParallelLinear, inputs, outputs, name, epilogue)

    def row_parallel(self, inputs: int, outputs: int, name: str) -> Any:
        """A linear layer that takes this rank's share of the inputs, and sums the ranks."""
        return self._linear(RowParallelLinear, inputs, outputs, name, Epilogue.STORE)

    def whole(self, inputs: int, outputs: int, name: str) -> Any:
        """A linear layer that shares the work among the ranks, and gives each the whole result."""
        layer = self.row_parallel(inputs, outputs, name)
        layer.input_is_parallel = False
        return layer

    def norm(self, width: int, eps: float) -> nn.Module:
        return nn.LayerNorm(width, eps, dtype=self.runtime.exact_dtype)

    def gelu(self, x: Tensor) -> Tensor:
        """GELU, after a layer built with `Epilogue.GELU`. On a CPU that layer has applied it."""
        return x if self._storage else functional.gelu(x, approximate="tanh")

    def attend(self, heads: tuple[Tensor, ...], head_dim: int, patches: int) -> Tensor:
        if self._storage:
            return attend_within_tiles(active_library(), heads, head_dim, patches)
        q, k, v = (x.unflatten(1, (-1, head_dim)).unflatten(0, (-1, patches)) for x in heads)
        mixed = functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))
        return mixed.transpose(1, 2).flatten(2).flatten(0, 1)

    def _linear(self, kind: Any, inputs: int, outputs: int, name: str, epilogue: Epilogue) -> Any:
        if not self._storage:
            method = self.runtime.quant_config_for(name)
            return kind(inputs, outputs, bias=True, quant_config=method, prefix=name)
        # The residual stays in float32, and float16 could overflow.
        is_narrow = kind is ColumnParallelLinear and self._storage.dtype == torch.bfloat16
        dtype = torch.bfloat16 if is_narrow else torch.float32
        method = PackedLinear(self._storage, self.runtime.shard.rank, dtype, epilogue)
        layer = kind(inputs, outputs, bias=False, quant_config=method, prefix=name)
        layer.bias = method.bias
        layer.skip_bias_add = True
        return layer
