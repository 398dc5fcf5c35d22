"""The same checkpoints as GGUF files, quantised by llama.cpp itself."""

import ctypes
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from harness.peers.llama import quiet_llama
from sglang_cohere.evals.checkpoint import interleave_rotary_pairs, read_tensors
from sglang_cohere.spec import ModelSpec, parse_spec
from sglang_cohere.weights.cache import cache_folder, new_folder
from sglang_cohere.weights.text_files import read_object

_FILE = "model.gguf"
_TILE_ROWS = 250
_FLOAT_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16}
StoredTensor = tuple[str, np.ndarray, gguf.GGMLQuantizationType]


def ensure_gguf(checkpoint: Path, kind: str, architecture: str | None = None) -> Path:
    """A Cohere2 or Llama checkpoint in one of llama.cpp's file types, with no tokenizer.

    `architecture` replaces llama.cpp's name for it, which ik_llama.cpp does not share for MoE.
    """
    folder = _folder(checkpoint, f"{architecture}-{kind}" if architecture else kind)
    if not folder.exists():
        with new_folder(folder) as staging:
            if kind in _FLOAT_DTYPES:
                tensors = _converted(checkpoint, kind)
                write_gguf(staging / _FILE, _config(checkpoint), tensors, architecture)
            else:
                quantise(ensure_gguf(checkpoint, "F16", architecture), staging / _FILE, kind)
    return folder / _FILE


def ensure_repeated_gguf(checkpoint: Path, part: Path, kind: str) -> Path:
    """The file for a checkpoint that repeats the layers and vocabulary of `part`."""
    folder = _folder(checkpoint, kind)
    config = _config(checkpoint)
    small = _config(part)

    def tensors() -> Iterator[StoredTensor]:
        for tensor in gguf.GGUFReader(ensure_gguf(part, kind)).tensors:
            data = tensor.data
            if data.ndim == 2 and not tensor.name.startswith("blk."):
                data = np.tile(data, (config["vocab_size"] // small["vocab_size"], 1))
            for name in _repeated_names(tensor.name, small, config["num_hidden_layers"]):
                yield name, data, tensor.tensor_type

    if not folder.exists():
        with new_folder(folder) as staging:
            write_gguf(staging / _FILE, config, tensors())
    return folder / _FILE


def ensure_tiled_gguf(checkpoint: Path, kind: str, layers: int) -> Path:
    """Repeats each matrix's first rows, because rounding all to an IQ type is very slow."""
    folder = _folder(checkpoint, f"tiled-{layers}-{kind}")
    if folder.exists():
        return folder / _FILE
    small = _config(checkpoint)
    config = {**small, "num_hidden_layers": layers}
    rows = {}

    def cut() -> Iterator[StoredTensor]:
        for first_name, data, stored in _converted(checkpoint, "F16"):
            for name in _repeated_names(first_name, small, layers):
                rows[name] = len(data)
                yield name, data[:_TILE_ROWS].copy() if data.ndim == 2 else data, stored

    def tiled(file: Path) -> Iterator[StoredTensor]:
        for tensor in gguf.GGUFReader(file).tensors:
            data = tensor.data
            if data.ndim == 2:
                data = np.resize(data, (rows[tensor.name], data.shape[1]))
            yield tensor.name, data, tensor.tensor_type

    with new_folder(folder) as staging, tempfile.TemporaryDirectory() as scratch:
        write_gguf(source := Path(scratch, "source.gguf"), config, cut())
        quantise(source, rounded := Path(scratch, "rounded.gguf"), kind)
        write_gguf(staging / _FILE, config, tiled(rounded))
    return folder / _FILE


def _repeated_names(name: str, config: dict[str, Any], layers: int) -> list[str]:
    """Where a tensor goes when the config's layers are repeated to this many."""
    if not name.startswith("blk."):
        return [name]
    _, first, rest = name.split(".", 2)
    return [f"blk.{n}.{rest}" for n in range(int(first), layers, config["num_hidden_layers"])]


def _folder(checkpoint: Path, kind: str) -> Path:
    return cache_folder() / "gguf" / f"{checkpoint.name}-{kind}"


def _config(checkpoint: Path) -> dict[str, Any]:
    return read_object(checkpoint / "config.json")


def _converted(checkpoint: Path, kind: str) -> Iterator[StoredTensor]:
    config = _config(checkpoint)
    is_llama = config["model_type"] == "llama"
    architecture = gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.COHERE2
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    if "num_experts" in config:
        # The package does not know this architecture yet, but has its names under another.
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DEEPSEEK2, config["num_hidden_layers"])
        names.mapping |= gguf.get_tensor_name_map(architecture, config["num_hidden_layers"]).mapping
    for name, tensor in _with_stacked_experts(dict(read_tensors(checkpoint)), config):
        if is_llama and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = interleave_rotary_pairs(tensor, _head_dim(config))
        renamed = str(names.get_name(name, try_suffixes=[".weight"]))
        if tensor.dim() == 1 or name.endswith("mlp.gate.weight"):
            yield renamed, tensor.float().numpy(), gguf.GGMLQuantizationType.F32
        else:
            data = tensor.to(_FLOAT_DTYPES[kind]).view(torch.uint8).numpy()
            yield renamed, data, gguf.GGMLQuantizationType[kind]


def _with_stacked_experts(
    tensors: dict[str, torch.Tensor], config: dict[str, Any]
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors.items():
        if ".experts.0." in name:
            each = (
                name.replace(".experts.0.", f".experts.{n}.") for n in range(config["num_experts"])
            )
            yield name.replace(".experts.0.", ".experts."), torch.stack([tensors[n] for n in each])
        elif ".experts." not in name:
            yield name, tensor


def _head_dim(config: dict[str, Any]) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def write_gguf(
    file: Path,
    config: dict[str, Any],
    tensors: Iterable[StoredTensor],
    architecture: str | None = None,
    add_tokenizer: Callable[[Any], None] = lambda writer: writer.add_tokenizer_model("none"),
) -> None:
    writer = gguf.GGUFWriter(file, architecture or config["model_type"].replace("_", ""))
    add_tokenizer(writer)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(
        config.get("prefix_dense_intermediate_size", config["intermediate_size"])
    )
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(_head_dim(config))
    writer.add_rope_freq_base(config["rope_theta"])
    if "rms_norm_eps" in config:
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    else:
        writer.add_layer_norm_eps(1e-5)
    if "num_experts" in config:
        _add_experts(writer, parse_spec(config))
    if config["model_type"] != "llama":
        writer.add_logit_scale(config["logit_scale"])
        writer.add_sliding_window(config["sliding_window"] + 1)  # It counts the token's own key.
    for name, data, kind in tensors:
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_experts(writer: Any, spec: ModelSpec) -> None:
    assert spec.experts
    gating = gguf.ExpertGatingFuncType
    writer.add_key_length(spec.head_dim)
    writer.add_value_length(spec.head_dim)
    writer.add_sliding_window_pattern([bool(layer.window) for layer in spec.layers])
    writer.add_leading_dense_block_count(len(spec.experts.dense_layers))
    writer.add_expert_feed_forward_length(spec.intermediate_size)
    writer.add_expert_count(spec.experts.count)
    writer.add_expert_used_count(spec.experts.active)
    writer.add_expert_shared_count(spec.experts.shared)
    writer.add_expert_weights_norm(spec.experts.normalise)
    writer.add_expert_gating_func(gating.SIGMOID if spec.experts.sigmoid else gating.SOFTMAX)


def quantise(source: Path, file: Path, kind: str) -> None:
    llama = quiet_llama()
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if kind.startswith(("IQ1", "IQ2", "IQ3")):
        # These need each input's importance, and all get the same.
        widths = {tensor.name: int(tensor.shape[0]) for tensor in gguf.GGUFReader(source).tensors}
        ones = (ctypes.c_float * max(widths.values()))(*[1] * max(widths.values()))
        entries = [(name.encode(), ones, width) for name, width in widths.items()]
        settings.imatrix = (llama.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    if llama.llama_model_quantize(bytes(source), bytes(file), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {kind}.")
