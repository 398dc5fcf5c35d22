"""A GGUF file's tensors, under the names that a checkpoint gives them."""

import re
from collections.abc import Iterator

from sglang_cohere.weights.gguf.header import Header, StoredTensor

_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
}
_STACKED_EXPERTS = {
    "ffn_gate_exps": ("gate_proj",),
    "ffn_up_exps": ("up_proj",),
    "ffn_gate_up_exps": ("gate_proj", "up_proj"),
    "ffn_down_exps": ("down_proj",),
}


def checkpoint_tensors(header: Header) -> dict[str, StoredTensor]:
    return dict(pair for name, tensor in header.tensors.items() for pair in _renamed(name, tensor))


def _renamed(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """A name that we do not know stays, for the loader to refuse."""
    module, _, leaf = name.rpartition(".")
    match = re.fullmatch(r"blk\.(\d+)\.(\w+)", module)
    if match and match[2] in _STACKED_EXPERTS and len(tensor.shape) == 3:
        (experts, rows, columns) = tensor.shape
        parts = _STACKED_EXPERTS[match[2]]
        size = tensor.size // (experts * len(parts))
        shape = (rows // len(parts), columns)
        for index in range(experts * len(parts)):
            expert, part = divmod(index, len(parts))
            piece = tensor._replace(offset=tensor.offset + index * size, size=size, shape=shape)
            yield f"model.layers.{match[1]}.mlp.experts.{expert}.{parts[part]}.{leaf}", piece
    elif match and match[2] in _LAYER_MODULES:
        yield f"model.layers.{match[1]}.{_LAYER_MODULES[match[2]]}.{leaf}", tensor
    else:
        yield f"{_MODULES[module]}.{leaf}" if module in _MODULES else name, tensor
