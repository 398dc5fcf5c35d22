"""The parallel block, built from SGLang's layers, and the choice among its forms."""

from typing import Any

from sglang.srt.distributed import tensor_model_parallel_all_reduce
from torch import Tensor, nn

from sglang_cohere.host.model.runtime import BlockForm, Runtime
from sglang_cohere.host.model.side_stream import SideStream
from sglang_cohere.host.model.stages import make_stage_layers
from sglang_cohere.layers.attention import Attention
from sglang_cohere.layers.mlp import Mlp
from sglang_cohere.layers.norm import Norm
from sglang_cohere.layers.packed.block import PackedBlock
from sglang_cohere.layers.packed.lora_block import PackedLoraBlock
from sglang_cohere.layers.stream import Stream
from sglang_cohere.layers.triton.block import TritonBlock
from sglang_cohere.spec import ModelSpec


class Block(nn.Module):
    """Attention and the MLP both read one normalised input, and share one all-reduce."""

    def __init__(self, spec: ModelSpec, index: int, runtime: Runtime, prefix: str) -> None:
        super().__init__()
        self.input_layernorm = Norm(spec.norm, spec.hidden_size, triton=runtime.triton)
        self.self_attn = Attention(spec, index, runtime, f"{prefix}.self_attn")
        self.mlp = _mlp_class(spec, index)(spec, index, runtime, f"{prefix}.mlp")
        # One token's experts are too small to fill a GPU. LoRA's layers share their buffers.
        self._beside = SideStream("alt_mlp", wanted=bool(spec.experts) and not runtime.lora)

    def forward(self, stream: Stream, positions: Tensor, batch: Any) -> Stream:
        residual, normed = self.input_layernorm.of_stream(stream)
        update = self._beside.add(
            lambda: self.mlp(normed),
            lambda: self.self_attn(normed, positions, batch),
            overlap=batch.forward_mode.is_decode(),
        )
        return Stream(residual, tensor_model_parallel_all_reduce(update))

    def attend(self, normed: Tensor, positions: Tensor, batch: Any) -> Tensor:
        return self.self_attn.heads(normed, positions, batch)

    def update(self, normed: Tensor, attended: Tensor) -> Tensor:
        return self.self_attn.o_proj(attended)[0] + self.mlp(normed)


_FORMS = {
    BlockForm.PLAIN: Block,
    BlockForm.TRITON: TritonBlock,
    BlockForm.PACKED: PackedBlock,
    BlockForm.PACKED_LORA: PackedLoraBlock,
}


def make_blocks(spec: ModelSpec, runtime: Runtime, prefix: str) -> nn.ModuleList:
    """This stage's blocks. Every form takes the same arguments, and computes what `Block` does."""

    def make(index: int, name: str) -> nn.Module:
        form = runtime.block_form
        if form is BlockForm.TRITON and spec.experts_in(index):
            form = BlockForm.PLAIN  # SGLang's fused experts cannot join attention's products.
        return _FORMS[form](spec, index, runtime, name)

    return make_stage_layers(len(spec.layers), make, prefix)


def _mlp_class(spec: ModelSpec, index: int) -> Any:
    if not spec.experts_in(index):
        return Mlp
    from sglang_cohere.layers.experts import SparseMlp  # SGLang's MoE modules are slow to import.

    return SparseMlp
