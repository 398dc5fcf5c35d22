"""The joined CPU block, with room for LoRA adapters around its two products."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from torch import Tensor, nn
from torch.nn import functional

from sglang_cohere.cpu.calls import Step
from sglang_cohere.cpu.matrices.packed import Part
from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.layers.packed.block import PackedBlock
from sglang_cohere.layers.packed.workspace import Activations
from sglang_cohere.spec import ModelSpec


class PackedLoraBlock(PackedBlock):
    """SGLang finds linear layers under their usual names, and wraps them. They hold no weights."""

    # An adapter's rows are counted over all of a batch's tokens.
    skips_unread_tokens = False

    def __init__(self, spec: ModelSpec, index: int, runtime: Runtime, prefix: str) -> None:
        super().__init__(spec, index, runtime, prefix)
        hidden = spec.hidden_size
        mlp = spec.intermediate_size
        dim = spec.head_dim
        empty: dict[str, Any] = {"bias": False, "quant_config": _NoWeights()}
        to_residual = functools.partial(RowParallelLinear, reduce_results=False, **empty)
        self.self_attn.qkv_proj = QKVParallelLinear(hidden, dim, spec.heads, spec.kv_heads, **empty)
        self.self_attn.o_proj = to_residual(spec.heads * dim, hidden)
        self.mlp.gate_up_proj = self.mlp.down_proj = None
        # SGLang sizes adapters for one MLP width, and an MoE model has several.
        if not spec.experts:
            self.mlp.gate_up_proj = MergedColumnParallelLinear(hidden, [mlp, mlp], **empty)
            self.mlp.down_proj = to_residual(mlp, hidden)

    def _mlp_parts(self) -> dict[str, Part]:
        # An adapter changes gate and up, so SwiGLU must wait.
        return dict.fromkeys(("gate", "up"), Part(self._mlp_width))

    def _first_product(self, work: Activations, parts: tuple[str, ...]) -> Step:
        multiply = super()._first_product(work, parts)

        def multiply_and_adapt() -> None:
            multiply()
            normed = functools.cache(lambda: self.input_layernorm(work.x))
            _adapt(self.self_attn.qkv_proj, normed, work.qkv)
            _adapt(self.mlp.gate_up_proj, normed, work.gate_up)
            torch.mul(functional.silu(work.gate, inplace=True), work.up, out=work.mlp)

        return multiply_and_adapt

    def _second_product(self, work: Activations) -> Step:
        multiply = super()._second_product(work)

        def multiply_and_adapt() -> None:
            multiply()
            _adapt(self.self_attn.o_proj, lambda: work.attended, work.x)
            _adapt(self.mlp.down_proj, lambda: work.mlp, work.x)

        return multiply_and_adapt


def _adapt(layer: Any, x: Callable[[], Tensor], result: Tensor) -> None:
    if getattr(layer, "lora_active", False):
        layer.lora_backend.add_updates(x(), layer.lora_a, layer.lora_b, layer.lora_offsets, result)


class _NoWeights(LinearMethodBase):
    """Stands in for a quantisation config, which is how a linear layer takes a method."""

    def get_quant_method(self, layer: Any, prefix: str) -> "_NoWeights":
        return self

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        # SGLang's wrapper takes its device from a parameter.
        layer.anchor = nn.Parameter(torch.empty(0), requires_grad=False)

    def apply(self, *_: Any, **__: Any) -> Tensor:
        raise TypeError("This layer's weights lie in the block's joined matrices.")
