"""The tower's linear layers, activation and attention, for the device that serves."""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.linear import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn
from torch.nn import functional

from sglang_cohere.cpu.abi import Finish
from sglang_cohere.cpu.attention import attend_within_tiles
from sglang_cohere.cpu.library import active_library
from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.layers.packed.linear import PackedLinear


class Operations:
    def __init__(self, runtime: Runtime, quant_config: Any) -> None:
        self.runtime, self._quant_config, self._storage = runtime, quant_config, runtime.packed
        if self._storage and self._storage.quantization:
            # Four bits need calibrating, and the text model's passage holds no image.
            self._storage = dataclasses.replace(self._storage, quantization="int8")

    def spread(self, inputs: int, outputs: int, name: str, finish: Finish = Finish.STORE) -> Any:
        """Gives this rank's share of the outputs."""
        return self._linear(ColumnParallelLinear, inputs, outputs, name, finish)

    def gather(self, inputs: int, outputs: int, name: str) -> Any:
        """Takes this rank's share of the inputs, and sums the ranks."""
        return self._linear(RowParallelLinear, inputs, outputs, name, Finish.STORE)

    def norm(self, width: int, eps: float) -> nn.Module:
        return nn.LayerNorm(width, eps, dtype=self.runtime.exact_dtype)

    def finish_gelu(self, x: Tensor) -> Tensor:
        """After a layer built with `Finish.GELU`. Our CPU product has applied it already."""
        return x if self._storage else functional.gelu(x, approximate="tanh")

    def attend(self, heads: tuple[Tensor, ...], head_dim: int, patches: int) -> Tensor:
        if self._storage:
            return attend_within_tiles(active_library(), heads, head_dim, patches)
        q, k, v = (x.unflatten(1, (-1, head_dim)).unflatten(0, (-1, patches)) for x in heads)
        mixed = functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))
        return mixed.transpose(1, 2).flatten(2).flatten(0, 1)

    def _linear(self, kind: Any, inputs: int, outputs: int, name: str, finish: Finish) -> Any:
        if not self._storage:
            method = self.runtime.quant_config_for(name, self._quant_config)
            return kind(inputs, outputs, bias=True, quant_config=method, prefix=name)
        # The residual stays in float32, and float16 could overflow.
        is_narrow = kind is ColumnParallelLinear and self._storage.dtype == torch.bfloat16
        dtype = torch.bfloat16 if is_narrow else torch.float32
        method = PackedLinear(self._storage, self.runtime.shard.rank, dtype, finish)
        layer = kind(inputs, outputs, bias=False, quant_config=method, prefix=name)
        layer.bias, layer.skip_bias_add = method.bias, True
        return layer
