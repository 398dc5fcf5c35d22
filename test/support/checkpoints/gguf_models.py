"""GGUF files, written and read back by llama.cpp's `gguf` package."""

import ctypes
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from harness.peers import gguf_files
from sglang_cohere.evals.checkpoint import read_tensors, write_checkpoint
from sglang_cohere.spec import parse_spec
from sglang_cohere.weights.formats.gguf_blocks import BLOCK_TYPES
from sglang_cohere.weights.gguf.files import parts_of
from sglang_cohere.weights.gguf.header import tensor_types, type_number
from sglang_cohere.weights.names import HEAD

Type = gguf.GGMLQuantizationType
# The package cannot round to these, so their blocks are random. Each lists the float16 fields of
# a block, by offset, with a size that gives weights of about 0.1.
RANDOM_BLOCKS = {
    "Q2_K": {80: 8e-3, 82: 12e-3},
    "Q3_K": {108: 2e-3},
    "Q4_K": {0: 2.4e-4, 2: 18e-4},
    "Q5_K": {0: 1.2e-4, 2: 18e-4},
    "Q6_K": {208: 6e-5},
    "IQ4_NL": {0: 1e-3},
    "IQ4_XS": {0: 6e-5},
    "IQ1_S": {0: 1e-2},
    "IQ1_M": {},
    "IQ2_XXS": {0: 2e-3},
    "IQ2_XS": {0: 2e-3},
    "IQ2_S": {0: 2e-3},
    "IQ3_XXS": {0: 6e-4},
    "IQ3_S": {0: 6e-4},
    "NVFP4": {},
}
# The package cannot read these back, so only llama.cpp's own library tests them.
NEWEST_TYPES = ("Q1_0", "Q2_0")
PACKAGE_TYPES = [kind for kind in BLOCK_TYPES if kind not in NEWEST_TYPES]


def blocks_of(weights, kind):
    if kind not in RANDOM_BLOCKS:
        return gguf.quantize(weights, Type[kind])
    count, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    generator = np.random.default_rng(int(abs(weights).sum() * 1000))
    blocks = generator.integers(256, size=(weights.size // count, size), dtype=np.uint8)
    for offset, scale in RANDOM_BLOCKS[kind].items():
        scales = scale * generator.uniform(0.9, 1.1, (len(blocks), 1))
        blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    if kind == "IQ1_M":  # Its scale's highest nibbles end the block's last two words.
        blocks[:, 53] = blocks[:, 53] & 15 | 0x10
        blocks[:, 55] = blocks[:, 55] & 15 | 0x20
    if kind == "NVFP4":
        blocks[:, :4] = 0x0C + blocks[:, :4] % 8
    return blocks.reshape(len(weights), -1)


def write_gguf(source, file, kinds=("F16",), change=None, **split):
    """The matrices take `kinds` in turn. `change` may edit the writer before it writes."""
    config = json.loads((source / "config.json").read_text())
    spec = parse_spec(config)
    architecture = gguf.MODEL_ARCH.COHERE2 if spec.window else gguf.MODEL_ARCH.COMMAND_R
    writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[architecture], **split)
    _add_sizes(writer, spec, listed_layers="layer_types" in config)
    _add_tokenizer(writer, source)
    names = _names(architecture, spec)
    matrices = 0
    for name, tensor in sorted(read_tensors(source)):
        kind = "F32" if "norm" in name else kinds[matrices % len(kinds)]
        matrices += "norm" not in name
        data = blocks_of(tensor.float().numpy(), kind)
        writer.add_tensor(names(name), data, raw_dtype=Type[kind])
    if change:
        change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(file)[0]


def quantise_with_llama_cpp(file, target, kind):
    pytest.importorskip("llama_cpp", reason="llama.cpp is not built")
    gguf_files.quantise(file, target, kind)
    return target


def rounded_by_llama_cpp(weights, kind):
    """Its own blocks of these rows, and what it reads back from them."""
    llama = pytest.importorskip("llama_cpp", reason="llama.cpp is not built")
    library = ctypes.CDLL(str(Path(llama.__file__).with_name("lib") / "libggml-base.so"))
    number = type_number(kind)
    _, count, size = tensor_types()[number]
    blocks = torch.empty(len(weights), weights.shape[1] // count * size, dtype=torch.uint8)
    values, importance = torch.empty_like(weights), torch.ones(weights.shape[1])
    source, stored, read, weighing = (
        ctypes.c_void_p(x.data_ptr()) for x in (weights, blocks, values, importance)
    )
    library.ggml_quantize_chunk(
        number, source, stored, *map(ctypes.c_int64, (0, *weights.shape)), weighing
    )
    read_back = getattr(library, f"dequantize_row_{kind.lower().replace('_k', '_K')}")
    read_back(stored, read, ctypes.c_int64(weights.numel()))
    return blocks, values


def write_values(file, source, folder):
    """The file's weights as a float32 checkpoint with the source's config."""
    config = {**json.loads((source / "config.json").read_text()), "dtype": "float32"}
    spec = parse_spec(config)
    names = _names(gguf.MODEL_ARCH.COHERE2 if spec.window else gguf.MODEL_ARCH.COMMAND_R, spec)
    stored = {t.name: t for part in parts_of(file) for t in gguf.GGUFReader(part).tensors}
    tensors = {}
    for name, original in read_tensors(source):
        tensor = stored[names(name)]
        values = gguf.dequantize(np.array(tensor.data), tensor.tensor_type)
        tensors[name] = torch.from_numpy(values).view(original.shape)
    folder.mkdir()
    write_checkpoint(folder, config, tensors.items())
    return folder


def _names(architecture, spec):
    known = gguf.get_tensor_name_map(architecture, len(spec.layers))
    # Its list for these models has no untied head.
    return lambda name: "output.weight" if name == HEAD else known.get_name(name, [".weight"])


def _add_sizes(writer, spec, listed_layers):
    writer.add_context_length(spec.context_length)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(spec.intermediate_size)
    writer.add_block_count(len(spec.layers))
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_rope_freq_base(spec.rope_theta)
    writer.add_rope_scaling_type(gguf.RopeScalingType.NONE)
    writer.add_layer_norm_eps(spec.norm.eps)
    writer.add_logit_scale(spec.logit_scale)
    if spec.window:
        writer.add_sliding_window(spec.window)
    if listed_layers:
        writer.add_sliding_window_pattern([bool(layer.window) for layer in spec.layers])


def _add_tokenizer(writer, source):
    saved = json.loads((source / "tokenizer.json").read_text())
    added = {token["content"]: token for token in saved["added_tokens"]}
    ids = saved["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    roles = {text: 3 if token["special"] else 4 for text, token in added.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("command-r")
    writer.add_token_list(tokens)
    writer.add_token_types([roles.get(token, 1) for token in tokens])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer, quiet=True)


def write_moe_gguf(source, file, kind):
    """llama.cpp's layout, with each layer's experts stacked. It has no tokenizer."""

    def rounded():
        for name, data, stored in gguf_files._converted(source, "F16"):
            if stored == Type.F16:
                data = gguf.quantize(data.view(np.float16), Type[kind])
                stored = Type[kind]
            yield name, data, stored

    gguf_files.write_gguf(file, json.loads((source / "config.json").read_text()), rounded())
    return file
