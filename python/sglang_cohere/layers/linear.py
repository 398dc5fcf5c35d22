"""How we build SGLang's linear layers."""

from typing import Any

from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.model_executor.runner import get_is_capture_mode
from torch import Tensor, nn

from sglang_cohere.gpu.product import MAX_TOKENS, multiply
from sglang_cohere.host.model.runtime import Runtime


def linear_options(
    runtime: Runtime, prefix: str, name: str, stored_as: str | None = None
) -> dict[str, Any]:
    """A merged layer is quantised as the checkpoint's `stored_as`, one of its parts, is."""
    method = runtime.quant_config_for(f"{prefix}.{stored_as or name}")
    return {"bias": False, "quant_config": method, "prefix": f"{prefix}.{name}"}


class FewTokensMethod(UnquantizedLinearMethod):
    """Our product for a few tokens. Outside a graph, its launch would cost more than it saves."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(x) <= MAX_TOKENS and bias is None and get_is_capture_mode():
            return multiply(x, layer.weight)
        return super().apply(layer, x, bias)


def use_triton_products(block: nn.Module) -> None:
    layer: Any
    for layer in block.modules():
        if type(getattr(layer, "quant_method", None)) is UnquantizedLinearMethod:
            layer.quant_method = FewTokensMethod()
