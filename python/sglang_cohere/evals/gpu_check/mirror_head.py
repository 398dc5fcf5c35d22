"""An EAGLE head that guesses right, so that a fault in drafting shows as rejected drafts."""

import json
from pathlib import Path

import torch

from sglang_cohere.evals.checkpoint import read_tensors, write_checkpoint
from sglang_cohere.weights.names import EMBEDDING

_NEGATED = ("input_layernorm.weight", "o_proj.weight", "down_proj.weight", "model.norm.weight")


def write_mirror_head(folder: Path, model: Path) -> Path:
    """The model's own layers, on a residual of the opposite sign. Only `fc` gives it that sign."""
    config = json.loads((model / "config.json").read_text())
    tensors = {name: -t if name.endswith(_NEGATED) else t for name, t in read_tensors(model)}
    embedding = tensors.pop(EMBEDDING)
    width = embedding.shape[1]
    tensors["model.fc.weight"] = -torch.eye(width, 2 * width, dtype=embedding.dtype)
    tensors["model.fc.bias"] = embedding.new_zeros(width)
    folder.mkdir()
    head = {**config, "architectures": ["EagleCohereForCausalLM"]}
    write_checkpoint(folder, head, tensors.items())
    return folder
