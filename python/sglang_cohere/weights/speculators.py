"""Rewrites a DFlash draft that the speculators library saved into the layout that SGLang reads."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from sglang_cohere.spec import SLIDING
from sglang_cohere.weights.cache import folder_made_from, new_folder
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.names import HEAD
from sglang_cohere.weights.text_files import read_object

_NEEDED = ("transformer_layer_config", "aux_hidden_state_layer_ids", "block_size", "mask_token_id")
_LAYERS = ("fc.", "hidden_norm.", "layers.", "norm.")


def is_speculators_dflash(config: Mapping[str, Any]) -> bool:
    return config.get("speculators_model_type") == "dflash"


def ensure_dflash_folder(source: Path, target_layers: int) -> Path:
    files = sorted(source.resolve().glob("*.safetensors"))
    if not files:
        raise CheckpointError(f"The draft {source} has no safetensors file.")
    config = _flat_config(read_object(source / "config.json"), target_layers)
    folder = folder_made_from("drafts", files, config)
    if not folder.exists():
        saved = {name: tensor for file in files for name, tensor in load_file(file).items()}
        tensors = {name: tensor for name, tensor in saved.items() if name.startswith(_LAYERS)}
        if config["has_own_lm_head"]:
            tensors[HEAD] = _whole_head(saved, config["vocab_size"])
        with new_folder(folder) as staging:
            save_file(tensors, staging / "model.safetensors")
            (staging / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def _flat_config(config: Mapping[str, Any], target_layers: int) -> dict[str, Any]:
    if absent := [key for key in _NEEDED if config.get(key) is None]:
        raise CheckpointError(f"The draft's config.json lacks {absent[0]}.")
    if config.get("sample_from_anchor"):
        raise CheckpointError("SGLang cannot run a DFlash draft with sample_from_anchor.")
    layer = dict(config["transformer_layer_config"])
    if config.get("sliding_window_non_causal"):
        layer["is_causal"] = False
    # Its layers are Qwen3's whichever type it names, and it counts the embedding as a state.
    taken = [index - 1 for index in config["aux_hidden_state_layer_ids"]]
    if not all(0 <= index < target_layers for index in taken):
        raise CheckpointError(
            f"The draft reads the states {config['aux_hidden_state_layer_ids']}, but the model has "
            f"{target_layers} layers. Take a draft that was made for this model."
        )
    return layer | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "block_size": config["block_size"],
        "dflash_config": {"mask_token_id": config["mask_token_id"], "target_layer_ids": taken},
        "has_own_lm_head": config.get("draft_vocab_size") not in (None, layer["vocab_size"]),
        "num_target_layers": target_layers,
        "use_sliding_window": SLIDING in (layer.get("layer_types") or ()),
    }


def _whole_head(saved: Mapping[str, Tensor], vocab_size: int) -> Tensor:
    """SGLang has no smaller vocabulary for a draft. Other tokens get 0, which the best exceeds."""
    if absent := [name for name in (HEAD, "d2t") if name not in saved]:
        raise CheckpointError(f"The draft has a vocabulary of its own, but lacks {absent[0]}.")
    rows = saved[HEAD]
    head = rows.new_zeros(vocab_size, rows.shape[1])
    head[torch.arange(len(rows)) + saved["d2t"]] = rows
    return head
