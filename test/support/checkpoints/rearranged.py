"""MoE and vision checkpoints, made of a dense one that a format's own tool has quantised.

The tools pass over transformers' stacked experts, so each layer's MLP becomes one expert.
"""

import json
import re
import shutil

import torch

from sglang_cohere.evals.checkpoint import read_tensors, write_checkpoint
from sglang_cohere.evals.random_model import random_tensors
from sglang_cohere.evals.random_vision import as_published, write_processor
from sglang_cohere.weights.names import VISION_PARTS
from support.models import COMMAND_A_VISION


def with_experts(source, folder):
    config = json.loads((source / "config.json").read_text())
    tensors = {}
    layers = range(config["num_hidden_layers"])
    config |= {"architectures": ["Cohere2MoeForCausalLM"], "model_type": "cohere2_moe"}
    config |= {"num_experts": len(layers), "num_experts_per_tok": 2}
    for name, tensor in read_tensors(source):
        if mlp := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.(.*)", name):
            tensors |= {
                f"model.layers.{i}.mlp.experts.{mlp[1]}.{mlp[2]}": tensor.clone() for i in layers
            }
        else:
            tensors[name] = tensor
    for index in layers:
        router = torch.randn(len(layers), 256, generator=torch.Generator().manual_seed(index))
        tensors[f"model.layers.{index}.mlp.gate.weight"] = (router / 8).bfloat16()
    if "scales" in " ".join(tensors) and "quant_method" not in config["quantization_config"]:
        tensors = _stacked_as_in_mlx(tensors, len(layers))
    folder.mkdir(exist_ok=True)
    write_checkpoint(folder, config, tensors.items())
    for file in source.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def with_tower(source, folder):
    """The quantisation's settings lie in text_config, and name modules by their full paths."""
    text = (
        (source / "config.json")
        .read_text()
        .replace('"model.layers', '"model.language_model.layers')
    )
    config = {**COMMAND_A_VISION, "text_config": json.loads(text)}
    drawn = random_tensors(config)
    tensors = [*read_tensors(source), *(p for p in drawn if p[0].startswith(VISION_PARTS))]
    folder.mkdir(exist_ok=True)
    write_checkpoint(folder, config, as_published(tensors, config))
    write_processor(folder, config)
    return folder


def _stacked_as_in_mlx(tensors, count):
    kept = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in (name for name in tensors if ".experts.0." in name):
        each = [tensors[name.replace(".experts.0.", f".experts.{n}.")] for n in range(count)]
        kept[name.replace(".experts.0.", ".switch_mlp.")] = torch.stack(each)
    return kept
