"""An MoE layer's feed-forward part, on SGLang's fused experts."""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.moe.utils import RoutingMethodType
from torch import Tensor, nn

from sglang_cohere.gpu import routing
from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.host.model.side_stream import SideStream
from sglang_cohere.layers.mlp import Mlp
from sglang_cohere.spec import ExpertsSpec, ModelSpec


class SparseMlp(nn.Module):
    """Returns this rank's part of the result; the block sums the ranks."""

    def __init__(self, spec: ModelSpec, index: int, runtime: Runtime, prefix: str) -> None:
        super().__init__()
        experts = spec.experts_in(index)
        assert experts
        self._scale = experts.scale
        self.gate = ReplicatedLinear(spec.hidden_size, experts.count, bias=False)
        self.experts = FusedMoE(
            num_experts=experts.count,
            top_k=experts.active,
            hidden_size=spec.hidden_size,
            intermediate_size=spec.intermediate_size,
            layer_id=index,
            quant_config=runtime.quant_config_for(f"{prefix}.experts.0.up_proj"),
            prefix=f"{prefix}.experts",
            routing_method_type=_routing_method(experts),
            reduce_results=False,
            inplace=False,  # Attention and the shared experts read the same input.
        )
        self.topk = TopK(
            top_k=experts.active,
            layer_id=index,
            renormalize=experts.normalise,
            scoring_func="sigmoid" if experts.sigmoid else "softmax",
            # SGLang's own sigmoid routing always normalises.
            custom_routing_function=None if experts.normalise else _plain_sigmoid(runtime),
        )
        self.topk.bind_runner_backend(
            self.experts.runner_backend, routing_method_type=self.experts.routing_method_type
        )
        self._beside = SideStream("alt", wanted=bool(experts.shared) and not runtime.lora)
        self.shared_experts = None
        if experts.shared:
            self.shared_experts = Mlp(spec, index, runtime, f"{prefix}.shared_experts")

    def forward(self, x: Tensor) -> Tensor:
        if not (shared := self.shared_experts):
            return self._routed(x)
        both = self._beside.add(lambda: shared(x), lambda: self._routed(x))
        return both if self._scale == 1 else both * self._scale

    def _routed(self, x: Tensor) -> Tensor:
        return self.experts(x, self.topk(x, self.gate(x)[0]))


def _routing_method(experts: ExpertsSpec) -> Any:
    if not experts.sigmoid:
        return RoutingMethodType.RenormalizeNaive
    return RoutingMethodType.SigmoidRenorm if experts.normalise else RoutingMethodType.Sigmoid


def _plain_sigmoid(runtime: Runtime) -> Callable[..., tuple[Tensor, Tensor]]:
    route = routing.route_by_sigmoid if runtime.triton else _route_in_pytorch
    return lambda gating_output, topk, **_: route(gating_output, topk)


def _route_in_pytorch(logits: Tensor, active: int) -> tuple[Tensor, Tensor]:
    scores, chosen = logits.float().topk(active)
    return scores.sigmoid(), chosen.int()
