"""The parallel block as two matrix products, with our Triton kernels between them.

[q | k | v | gate | up] = norm(x) @ joined_in
update = [attention(q, k, v) | swiglu(gate, up)] @ joined_out
"""

from typing import Any

from sglang.srt.distributed import tensor_model_parallel_all_reduce
from sglang.srt.layers.linear import ReplicatedLinear
from torch import Tensor, nn
from torch.nn import functional

from sglang_cohere.gpu.join import join_swiglu
from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.layers.attention import AttentionCore
from sglang_cohere.layers.norm import Norm
from sglang_cohere.layers.stream import Stream
from sglang_cohere.spec import ModelSpec


class TritonBlock(nn.Module):
    """Computes what `Block` does. Each linear layer holds this rank's share only."""

    def __init__(self, spec: ModelSpec, index: int, runtime: Runtime, prefix: str) -> None:
        super().__init__()
        self._shard = runtime.shard
        self._head_dim = spec.head_dim
        self.input_layernorm = Norm(spec.norm, spec.hidden_size, triton=True)
        self.self_attn = core = AttentionCore(spec, index, runtime, f"{prefix}.self_attn")
        mlp = len(runtime.shard.share(spec.mlp_width(index)))
        self._widths = [core.query_width, core.key_width, core.key_width, 2 * mlp]
        self.joined_in = ReplicatedLinear(spec.hidden_size, sum(self._widths), bias=False)
        self.joined_out = ReplicatedLinear(core.query_width + mlp, spec.hidden_size, bias=False)
        self.joined_in.weight.weight_loader = self.joined_out.weight.weight_loader = self._load

    def forward(self, stream: Stream, positions: Tensor, batch: Any) -> Stream:
        residual, normed = self.input_layernorm.of_stream(stream)
        q, k, v, gate_up = self.joined_in(normed)[0].split(self._widths, dim=1)
        joined = join_swiglu(self.self_attn.attend(q, k, v, positions, batch), gate_up)
        return Stream(residual, tensor_model_parallel_all_reduce(self.joined_out(joined)[0]))

    def attend(self, normed: Tensor, positions: Tensor, batch: Any) -> Tensor:
        projected = functional.linear(normed, self.joined_in.weight[: -self._widths[3]])
        q, k, v = projected.split(self._widths[:3], dim=1)
        return self.self_attn.attend(q, k, v, positions, batch)

    def update(self, normed: Tensor, attended: Tensor) -> Tensor:
        gate_up = functional.linear(normed, self.joined_in.weight[-self._widths[3] :])
        return self.joined_out(join_swiglu(attended, gate_up))[0]

    def _load(self, joined: nn.Parameter, weight: Tensor, source: str) -> None:
        queries = self._widths[0]
        mlp = self._widths[3] // 2
        if source in ("o", "down"):
            places = joined.data.split([queries, mlp], dim=1)
            place = places[("o", "down").index(source)]
        else:
            places = joined.data.split([*self._widths[:3], mlp, mlp])
            place = places[("q", "k", "v", "gate", "up").index(source)]
        place.copy_(self._shard.cut(weight, source, self._head_dim))
