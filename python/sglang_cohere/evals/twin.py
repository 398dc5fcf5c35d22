"""Rewrites a Llama checkpoint as a Cohere2 checkpoint that computes the same function.

Each Llama layer becomes a sliding layer with only the attention and a global layer with only the
MLP. A twin equals its source while the context fits the window, and its scores are the source's:
they say nothing about any Cohere model.

A centred twin carries the residual as [x, -x]. Its mean is zero, so Cohere's norm equals Llama's,
and transformers can run it. A lean twin sets `rms_norm_eps` instead, and does less than half of
that arithmetic. transformers' Cohere2 ignores that key, so its reference is the source itself.
"""

import contextlib
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from torch import Tensor

from sglang_cohere.evals.checkpoint import interleave_rotary_pairs, read_tensors, write_checkpoint
from sglang_cohere.spec import GLOBAL, SLIDING, parse_spec
from sglang_cohere.weights.cache import cache_folder, new_folder
from sglang_cohere.weights.config_file import read_config
from sglang_cohere.weights.names import EMBEDDING, checkpoint_shapes
from sglang_cohere.weights.text_files import read_object

DEFAULT_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEAN_SOURCE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_SOURCE_KEY = "twin_of"
_INDEX = "model.safetensors.index.json"
_KEPT_FILES = (
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)


def ensure_twin(source: str | None = None, lean: bool = False) -> Path:
    """The twin of a model on Hugging Face, built on first use."""
    source = source or (LEAN_SOURCE if lean else DEFAULT_SOURCE)
    name = source.replace("/", "--") + ("-lean-twin" if lean else "-twin")
    folder = cache_folder() / "twins" / name
    if not folder.exists():
        write_twin(download_source(source), folder, lean, source_name=source)
    return folder


def source_of(model: str | Path) -> str | None:
    """The model whose scores a twin has. None for anything that is not a twin."""
    return read_config(str(model)).get(_SOURCE_KEY) if Path(model).is_dir() else None


def download_source(source: str) -> Path:
    """Asks for each file by name, as transformers does: not every mirror can list a model."""
    folder = Path(hf_hub_download(source, "config.json")).parent

    def download_if_there(names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(EntryNotFoundError):
                hf_hub_download(source, name, revision=folder.name)

    download_if_there([*_KEPT_FILES, _INDEX])
    shards = ["model.safetensors"]
    if (folder / _INDEX).exists():
        shards = sorted(set(read_object(folder / _INDEX)["weight_map"].values()))
    download_if_there(shards)
    # With no network, a file that an interrupted download left out also counts as not found.
    for name in [*shards, "tokenizer.json", "tokenizer_config.json"]:
        if not (folder / name).exists():
            raise OSError(f"The download of {source} lacks {name}. Run this again when online.")
    return folder


def write_twin(
    source: Path, folder: Path, lean: bool = False, source_name: str | None = None
) -> None:
    from transformers import AutoConfig

    llama = AutoConfig.from_pretrained(source)
    plain_rotary = llama.model_type == "llama" and llama.rope_parameters["rope_type"] == "default"
    if not plain_rotary or not llama.tie_word_embeddings or llama.attention_bias or llama.mlp_bias:
        raise ValueError(f"{source} is not a Llama with a tied head, plain rotary and no biases.")
    weights = dict(read_tensors(source))
    config = _twin_config(llama, weights[EMBEDDING].dtype, lean)
    config[_SOURCE_KEY] = source_name or str(source)
    with new_folder(folder) as staging:
        write_checkpoint(staging, config, _twin_tensors(weights, config, lean))
        for name in _KEPT_FILES:
            if (source / name).exists():
                shutil.copyfile(source / name, staging / name)


def _twin_config(llama: Any, dtype: torch.dtype, lean: bool) -> dict[str, Any]:
    copies = 1 if lean else 2
    return {
        "architectures": ["Cohere2ForCausalLM"],
        "model_type": "cohere2",
        "dtype": str(dtype).removeprefix("torch."),
        "vocab_size": llama.vocab_size,
        "hidden_size": copies * llama.hidden_size,
        "intermediate_size": llama.intermediate_size,
        "num_hidden_layers": 2 * llama.num_hidden_layers,
        "num_attention_heads": copies * llama.num_attention_heads,
        "num_key_value_heads": copies * llama.num_key_value_heads,
        "head_dim": llama.head_dim,
        "layer_types": [SLIDING, GLOBAL] * llama.num_hidden_layers,
        "sliding_window": llama.max_position_embeddings,
        "max_position_embeddings": llama.max_position_embeddings,
        "rope_theta": llama.rope_parameters["rope_theta"],
        "rms_norm_eps" if lean else "layer_norm_eps": llama.rms_norm_eps,
        # [x, -x] times [E, -E] is twice the logit.
        "logit_scale": 1 / copies,
        "tie_word_embeddings": True,
        "bos_token_id": llama.bos_token_id,
        "eos_token_id": llama.eos_token_id,
        "pad_token_id": llama.pad_token_id,
    }


def _twin_tensors(
    weights: Mapping[str, Tensor], config: Mapping[str, Any], lean: bool
) -> Iterator[tuple[str, Tensor]]:
    spec = parse_spec(config)
    embedding = weights[EMBEDDING]
    signs = (1,) if lean else (1, -1)
    used = {
        EMBEDDING: torch.cat([sign * embedding for sign in signs], dim=1),
        "model.norm.weight": weights["model.norm.weight"].repeat(len(signs)),
    }
    for name, weight in weights.items():
        if not name.startswith("model.layers.") or not name.endswith(".weight"):
            continue
        index, module = name.removeprefix("model.layers.").removesuffix(".weight").split(".", 1)
        layer = 2 * int(index) + module.startswith(("mlp", "post_attention"))
        if module.endswith("layernorm"):
            module = "input_layernorm"
            weight = weight.repeat(len(signs))
        elif module.endswith(("q_proj", "k_proj")):
            weight = interleave_rotary_pairs(weight, spec.head_dim)
        elif module.endswith(("o_proj", "down_proj")):
            weight = torch.cat([sign * weight for sign in signs])
        used[f"model.layers.{layer}.{module}.weight"] = weight

    for name, shape in checkpoint_shapes(spec).items():
        tensor = embedding.new_zeros(shape)
        if name in used:
            tensor[tuple(slice(size) for size in used[name].shape)] = used[name]
        yield name, tensor
