"""The small checkpoints that tests serve."""

import json

import torch

from sglang_cohere.evals.checkpoint import write_checkpoint
from sglang_cohere.evals.random_model import (
    COMMAND_R7B,
    SMALL,
    random_tensors,
    write_byte_tokenizer,
)
from sglang_cohere.evals.random_vision import (
    as_published,
    compass_config,
    vision_config,
    write_processor,
)
from sglang_cohere.spec import GLOBAL, SLIDING

WINDOW = SMALL["sliding_window"]


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


COMMAND_R = {
    **{key: value for key, value in SMALL.items() if not key.startswith("sliding")},
    "architectures": ["CohereForCausalLM"],
    "model_type": "cohere",
    "num_hidden_layers": 3,
    "use_qk_norm": True,
    "tie_word_embeddings": False,
}

COMMAND_A = {
    **COMMAND_R7B,
    "hidden_size": 12288,
    "intermediate_size": 36864,
    "num_hidden_layers": 64,
    "num_attention_heads": 96,
    "max_position_embeddings": 131072,
}

# Sizes that every quantised format takes. MLX needs each key spelled out, and heads that fill
# the hidden size.
BLOCKY = {
    **SMALL,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "head_dim": 64,
    "layer_norm_eps": 1e-5,
}
BLOCKY_COMMAND_R = {**BLOCKY, **{key: COMMAND_R[key] for key in COMMAND_R.keys() - SMALL.keys()}}
BLOCKY_COMMAND_R |= {"architectures": ["CohereForCausalLM"], "model_type": "cohere"}

# Its two pipeline stages have 1 and 2 sliding layers, and 2 global ones each.
SEVEN_LAYERS = {
    **SMALL,
    "num_hidden_layers": 7,
    "layer_types": [{"s": SLIDING, "g": GLOBAL}[kind] for kind in "gsgsgsg"],
}

# Few and wide enough heads for every GPU backend, and small enough for Triton's interpreter.
GPU_SHAPED = {
    **SMALL,
    "num_hidden_layers": 2,
    "sliding_window_pattern": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}


# Command A+'s rules, and North's.
MOE = {
    **SMALL,
    "architectures": ["Cohere2MoeForCausalLM"],
    "model_type": "cohere2_moe",
    "intermediate_size": 38,
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "num_shared_experts": 2,
    "expert_selection_fn": "sigmoid",
}
NORTH = {
    **MOE,
    "num_shared_experts": 0,
    "norm_topk_prob": False,
    "rms_norm_eps": 1e-6,
    "first_k_dense_replace": 1,
    "prefix_dense_intermediate_size": 90,
}
BLOCKY_MOE = {**NORTH, **without(BLOCKY, "architectures", "model_type"), "intermediate_size": 256}
BLOCKY_MOE |= {"prefix_dense_intermediate_size": 512, "num_shared_experts": 1}

# A tile has nine tokens, so a prefill chunk cuts through it.
_TOWER = {"hidden_size": 40, "intermediate_size": 70, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 4, "image_size": 30, "patch_size": 5}
COMMAND_A_VISION = vision_config("cohere2_vision", SMALL, _TOWER, 92)
COMMAND_A_PLUS = vision_config("cohere2_vision", MOE, _TOWER, 92)
AYA_VISION = vision_config("aya_vision", {**SMALL, "tie_word_embeddings": False}, _TOWER, 92)
_COMPASS_TOWER = {"hidden_size": 48, "intermediate_size": 70, "depth": 3, "num_heads": 4}
_COMPASS_TOWER |= {
    "patch_size": 4,
    "num_position_embeddings": 25,
    "deepstack_visual_indexes": [0, 1],
}
COMPASS = compass_config(SMALL, _COMPASS_TOWER)
GPU_SHAPED_COMPASS = compass_config({**GPU_SHAPED, "num_hidden_layers": 3}, _COMPASS_TOWER)


def soften(tensors):
    """Sharp attention would amplify rounding until no fault could show."""
    for name in tensors:
        if name.endswith(("q_proj.weight", "q_norm.weight", "qkv.weight")):
            tensors[name] *= 0.25


def write_model(folder, config, change=None):
    """`change` edits the tensors before they are written, in several shards."""
    tensors = dict(random_tensors(config))
    if change:
        change(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    if "vision_config" in config:
        write_checkpoint(folder, config, as_published(tensors.items(), config), shard_bytes=200_000)
        write_processor(folder, config)
        return folder
    write_checkpoint(folder, config, tensors.items(), shard_bytes=200_000)
    write_byte_tokenizer(folder, config["vocab_size"])
    return folder


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_llama(folder, tied=True):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "vocab_size": 300}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, tie_word_embeddings=tied))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder
