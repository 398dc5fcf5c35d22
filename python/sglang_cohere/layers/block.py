"""The parallel block, built from SGLang's layers, and the choice among its forms."""

from collections.abc import Sequence
from typing import Any

from sglang.srt.distributed import tensor_model_parallel_all_reduce
from torch import Tensor, nn

from sglang_cohere.host.model.runtime import BlockForm, Runtime
from sglang_cohere.host.model.side_stream import SideStream
from sglang_cohere.host.model.stages import make_stage_layers
from sglang_cohere.layers.attention import Attention
from sglang_cohere.layers.linear import use_triton_products
from sglang_cohere.layers.mlp import Mlp
from sglang_cohere.layers.norm import Norm
from sglang_cohere.layers.packed.block import PackedBlock
from sglang_cohere.layers.packed.lora_block import PackedLoraBlock
from sglang_cohere.layers.stream import Stream
from sglang_cohere.spec import ModelSpec


class Block(nn.Module):
    """Attention and the MLP both read one normalised input, and share one all-reduce."""

    def __init__(self, spec: ModelSpec, index: int, runtime: Runtime, prefix: str) -> None:
        super().__init__()
        self.input_layernorm = Norm(spec.norm, spec.hidden_size, triton=runtime.triton)
        self.self_attn = Attention(spec, index, runtime, f"{prefix}.self_attn")
        self.mlp = _mlp_class(spec, index)(spec, index, runtime, f"{prefix}.mlp")
        if runtime.triton_products:
            use_triton_products(self)
        # LoRA's layers share their buffers, and some quantised dense products share a workspace.
        shares_memory = runtime.lora or (runtime.quant_config and not spec.experts)
        self._beside = SideStream("alt_mlp", wanted=not shares_memory)

    def forward(self, stream: Stream, positions: Tensor, batch: Any) -> Stream:
        residual, normed = self.input_layernorm.of_stream(stream)
        # Attention's small kernels leave the memory idle, so the MLP reads its weights meanwhile.
        update = self._beside.add(
            lambda: self.mlp(normed),
            lambda: self.self_attn(normed, positions, batch),
            overlap=batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify(),
        )
        return Stream(residual, tensor_model_parallel_all_reduce(update))

    def attend(self, normed: Tensor, positions: Tensor, batch: Any) -> Tensor:
        return self.self_attn.heads(normed, positions, batch)

    def update(self, normed: Tensor, attended: Tensor) -> Tensor:
        return self.self_attn.o_proj(attended)[0] + self.mlp(normed)


_FORMS = {
    BlockForm.PLAIN: Block,
    BlockForm.PACKED: PackedBlock,
    BlockForm.PACKED_LORA: PackedLoraBlock,
}


def make_blocks(spec: ModelSpec, runtime: Runtime, prefix: str) -> nn.ModuleList:
    """This stage's blocks. Every form takes the same arguments, and computes what `Block` does."""

    def make(index: int, name: str) -> nn.Module:
        return _FORMS[runtime.block_form](spec, index, runtime, name)

    return make_stage_layers(len(spec.layers), make, prefix)


def can_run_as_one(blocks: Sequence[nn.Module]) -> bool:
    """Whether `PackedBlock.forward_all` computes all that these blocks would, hooks included."""
    return all(
        isinstance(block, PackedBlock) and not (block._forward_hooks or block._forward_pre_hooks)
        for block in blocks
    )


def _mlp_class(spec: ModelSpec, index: int) -> Any:
    if not spec.experts_in(index):
        return Mlp
    from sglang_cohere.layers.experts import SparseMlp  # SGLang's MoE modules are slow to import.

    return SparseMlp
