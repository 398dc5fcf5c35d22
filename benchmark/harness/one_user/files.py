"""Q4_K_M files of a real model's depth, with random codes written straight into their blocks."""

import functools
import itertools
import math
import string
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

from harness.peers.gguf_files import StoredTensor, write_gguf
from sglang_cohere.spec import ModelSpec, parse_spec
from sglang_cohere.weights.cache import cache_folder, new_folder

_SPECIAL_TOKENS = ["<PAD>", "<BOS_TOKEN>", "<EOS_TOKEN>"]
FIRST_WORD = len(_SPECIAL_TOKENS) + 256


def ensure_q4_k_m(name: str, config: Mapping[str, Any], architecture: str | None = None) -> Path:
    folder = cache_folder() / "gguf" / f"random-{name}-{architecture or 'plain'}-Q4_K_M"
    if not folder.exists():
        with new_folder(folder) as staging:
            words = functools.partial(_add_tokenizer, config["vocab_size"])
            tensors = _tensors(parse_spec(config))
            write_gguf(staging / "model.gguf", dict(config), tensors, architecture, words)
    return folder / "model.gguf"


def bytes_a_step(spec: ModelSpec, context: int) -> float:
    """What one stream reads for each token: weights, and keys and values of 16 bits."""
    keys = sum(min(context, layer.window or context) for layer in spec.layers)
    share = spec.experts.active / spec.experts.count if spec.experts else 1
    return keys * 2 * 2 * spec.kv_heads * spec.head_dim + sum(
        math.prod(gguf.quant_shape_to_byte_shape(shape, kind)) * (share if "_exps" in name else 1)
        for name, shape, kind in _layout(spec)
    )


def _layout(spec: ModelSpec) -> Iterator[tuple[str, tuple[int, ...], Type]]:
    """The types that llama.cpp's quantiser chooses for Q4_K_M."""
    hidden = spec.hidden_size
    queries = spec.heads * spec.head_dim
    keys = spec.kv_heads * spec.head_dim
    count = len(spec.layers)
    yield "token_embd", (spec.vocab_size, hidden), Type.Q6_K
    yield "output_norm", (hidden,), Type.F32
    for index in range(count):
        eighth = count // 8
        is_wide = not eighth <= index < 7 * count // 8 or (index - eighth) % 3 == 2
        wide = Type.Q6_K if is_wide else Type.Q4_K
        shapes: dict[str, tuple[tuple[int, ...], Type]] = {
            "attn_norm": ((hidden,), Type.F32),
            "attn_q": ((queries, hidden), Type.Q4_K),
            "attn_k": ((keys, hidden), Type.Q4_K),
            "attn_v": ((keys, hidden), wide),
            "attn_output": ((hidden, queries), Type.Q4_K),
        }
        experts = spec.experts_in(index)
        width = spec.intermediate_size if experts else spec.mlp_width(index)
        stack = (experts.count,) if experts else ()
        suffix = "_exps" if experts else ""
        shapes[f"ffn_gate{suffix}"] = shapes[f"ffn_up{suffix}"] = (*stack, width, hidden), Type.Q4_K
        shapes[f"ffn_down{suffix}"] = (*stack, hidden, width), wide
        if experts:
            shapes["ffn_gate_inp"] = (experts.count, hidden), Type.F32
        yield from ((f"blk.{index}.{name}", *form) for name, form in shapes.items())


def _tensors(spec: ModelSpec) -> Iterator[StoredTensor]:
    generator = np.random.default_rng(0)

    # Layers repeat their matrices, which changes no speed. Only the routers must differ.
    @functools.cache
    def blocks(shape: tuple[int, ...], kind: Type) -> np.ndarray:
        size = gguf.quant_shape_to_byte_shape(shape, kind)
        data = generator.integers(256, size=size, dtype=np.uint8)
        _set_scales(data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]), kind, shape[-1] ** -0.5)
        return data

    for name, shape, kind in _layout(spec):
        if kind != Type.F32:
            data = blocks(shape, kind)
        elif len(shape) == 1:
            data = np.ones(shape, np.float32)
        else:
            data = generator.standard_normal(shape, np.float32) * shape[-1] ** -0.5
        yield f"{name}.weight", data, kind


def _set_scales(blocks: np.ndarray, kind: Type, deviation: float) -> None:
    """Gives the weights a mean near zero and this standard deviation."""
    if kind == Type.Q4_K:
        scale = deviation / (63 * np.arange(16).std())
        blocks[:, :4] = np.array([scale, 7.5 * scale], np.float16).view(np.uint8)
        blocks[:, 4:16] = 0xFF
    else:
        blocks[:, 192:208] = 8
        blocks[:, 208:] = np.array([deviation / (8 * np.arange(64).std())], np.float16).view(
            np.uint8
        )


def _add_tokenizer(size: int, writer: Any) -> None:
    """Every token after the bytes is a word, so that each shows in a stream at once."""
    spellings = (itertools.product(string.ascii_lowercase, repeat=n) for n in itertools.count(2))
    letters = itertools.islice(itertools.chain.from_iterable(spellings), size - FIRST_WORD)
    words = list(map("".join, letters))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("command-r")
    writer.add_token_list([*_SPECIAL_TOKENS, *sorted(ByteLevel.alphabet()), *words])
    controls = [gguf.TokenType.CONTROL] * len(_SPECIAL_TOKENS)
    writer.add_token_types(controls + [gguf.TokenType.NORMAL] * (size - len(controls)))
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_pad_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
