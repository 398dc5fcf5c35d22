"""Cohere checkpoints with random weights: small ones for parity, real shapes for speed."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch import Tensor

from sglang_cohere.evals.checkpoint import read_tensors, write_checkpoint
from sglang_cohere.spec import parse_spec
from sglang_cohere.weights.cache import new_folder
from sglang_cohere.weights.names import EMBEDDING, HEAD, POSITION_TABLES, checkpoint_shapes

_SPECIAL_TOKENS = {"pad_token": "<PAD>", "bos_token": "<BOS_TOKEN>", "eos_token": "<EOS_TOKEN>"}
_COMMON = {"dtype": "bfloat16", "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_COHERE2 = {**_COMMON, "architectures": ["Cohere2ForCausalLM"], "model_type": "cohere2"}

# No size is a multiple of a vector or a panel, and head_dim is not hidden / heads.
SMALL: Mapping[str, Any] = {
    **_COHERE2,
    "vocab_size": 331,
    "hidden_size": 108,
    "intermediate_size": 202,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "sliding_window": 8,
    "sliding_window_pattern": 4,
    "max_position_embeddings": 512,
    "rope_theta": 50000,
    "logit_scale": 0.0625,
}

COMMAND_R7B: Mapping[str, Any] = {
    **_COHERE2,
    "vocab_size": 256000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "sliding_window": 4096,
    "sliding_window_pattern": 4,
    "max_position_embeddings": 16384,
    "rope_theta": 50000,
    "logit_scale": 0.25,
}
R7B_EIGHTH: Mapping[str, Any] = {**COMMAND_R7B, "num_hidden_layers": 4, "vocab_size": 32000}

# North Mini Code's layers: the dense one and four of its 48 with experts, and an eighth of its
# vocabulary.
NORTH_TENTH: Mapping[str, Any] = {
    **_COMMON,
    "architectures": ["Cohere2MoeForCausalLM"],
    "model_type": "cohere2_moe",
    "vocab_size": 32768,
    "hidden_size": 2048,
    "intermediate_size": 768,
    "prefix_dense_intermediate_size": 3072,
    "first_k_dense_replace": 1,
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "expert_selection_fn": "sigmoid",
    "norm_topk_prob": False,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "max_position_embeddings": 16384,
    "rope_theta": 50000,
    "logit_scale": 1.0,
}
# All its layers and vocabulary, but few enough experts to fit a small machine. A token reads
# as many weights as in the real model.
NORTH_DEEP: Mapping[str, Any] = {
    **NORTH_TENTH,
    "vocab_size": 262144,
    "num_hidden_layers": 49,
    "num_experts": 16,
}


def random_tensors(config: Mapping[str, Any], seed: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Scaled so that attention is sharp and logits differ: a wrong key then shows."""
    spec = parse_spec(config)
    generator = torch.Generator().manual_seed(seed)
    for name, shape in checkpoint_shapes(spec).items():
        values = torch.randn(shape, generator=generator)
        if name.endswith((".bias", *POSITION_TABLES)):
            values *= 0.3
        elif "norm" in name:
            # Random signs keep a tied head from always predicting the token that it was given.
            signs = values.flip(-1).sign() if name == "model.norm.weight" else 1
            values = (1 + 0.2 * values) * signs
        elif name in (EMBEDDING, HEAD):
            values *= 1.5 / spec.logit_scale / shape[1] ** 0.5
        else:
            values *= 1.5 / math.prod(shape[1:]) ** 0.5
        yield name, values.to(getattr(torch, config["dtype"]))


def write_random_model(folder: Path, config: Mapping[str, Any], seed: int = 0) -> Path:
    with new_folder(folder) as staging:
        write_checkpoint(staging, config, random_tensors(config, seed))
        write_byte_tokenizer(staging, config["vocab_size"])
    return folder


def write_repeated_model(folder: Path, part: Path, config: Mapping[str, Any]) -> None:
    """Repeats a smaller model's layers and vocabulary, which is quicker than drawing weights."""
    source = dict(read_tensors(part))
    layers = sum(name.endswith("input_layernorm.weight") for name in source)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, shape in checkpoint_shapes(parse_spec(config)).items():
            tensor = source[re.sub(r"\d+", lambda index: str(int(index[0]) % layers), name)]
            yield name, torch.cat([tensor] * (shape[0] // len(tensor)))

    with new_folder(folder) as staging:
        write_checkpoint(staging, config, tensors())
        write_byte_tokenizer(staging, config["vocab_size"])


def write_byte_tokenizer(folder: Path, vocab_size: int, controls: Sequence[str] = ()) -> None:
    """A BOS, one token per byte, then the `controls`. Spare ids decode to placeholders."""
    from transformers import PreTrainedTokenizerFast

    tokens = [*_SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet()), *controls]
    tokens += [f"<{index}>" for index in range(len(tokens), vocab_size)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(controls))
    bos = _SPECIAL_TOKENS["bos_token"]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokens.index(bos))]
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL_TOKENS).save_pretrained(folder)
