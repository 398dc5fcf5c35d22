"""Random matrices as each quantised format stores them, for timing."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from sglang_cohere.cpu.matrices.checkpoint_matrix import QuantisedMatrix
from sglang_cohere.weights.formats.choice import reader_for
from sglang_cohere.weights.formats.reader import Stored

_MODULE = "model.layers.0.mlp.up_proj"
_Leaves = dict[str, Tensor]


class Format(NamedTuple):
    settings: Mapping[str, Any]
    leaves: Callable[[int, int], _Leaves]

    def matrix(self, outputs: int, inputs: int) -> QuantisedMatrix:
        tensors = {f"{_MODULE}.{leaf}": t for leaf, t in self.leaves(outputs, inputs).items()}
        reader = reader_for(self.settings)
        assert reader
        return reader.read(Stored(tensors, _MODULE, (outputs, inputs)))


def _codes(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    # With no top bit and a fixed second one, the bytes are ordinary numbers in any float type too.
    words = torch.empty(rows * columns * dtype.itemsize // 8, dtype=torch.int64).random_()
    return (words & 0x1717171717171717 | 0x2020202020202020).view(dtype).view(rows, columns)


def _scales(*shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
    return torch.full(shape, 2**-6, dtype=dtype)


def _gptq(outputs: int, inputs: int, bits: int, act_order: bool) -> _Leaves:
    order = torch.randperm(inputs) if act_order else torch.arange(inputs)
    return {
        "qweight": _codes(inputs * bits // 32, outputs, torch.int32),
        "qzeros": _codes(inputs // 128, outputs * bits // 32, torch.int32),
        "scales": _scales(inputs // 128, outputs),
        "g_idx": (order // 128).int(),
    }


def _awq(outputs: int, inputs: int) -> _Leaves:
    return {
        "qweight": _codes(inputs, outputs // 8, torch.int32),
        "qzeros": _codes(inputs // 128, outputs // 8, torch.int32),
        "scales": _scales(inputs // 128, outputs),
    }


def _w4a16(outputs: int, inputs: int) -> _Leaves:
    codes = _codes(outputs, inputs // 8, torch.int32)
    return {"weight_packed": codes, "weight_scale": _scales(outputs, inputs // 128)}


def _per_channel(outputs: int, inputs: int, dtype: torch.dtype) -> _Leaves:
    return {"weight": _codes(outputs, inputs, dtype), "weight_scale": _scales(outputs, 1)}


def _nvfp4(outputs: int, inputs: int) -> _Leaves:
    return {
        "weight": _codes(outputs, inputs // 2, torch.uint8),
        "weight_scale": _codes(outputs, inputs // 16, torch.float8_e4m3fn),
        "weight_scale_2": _scales(dtype=torch.float32),
    }


def _mlx(outputs: int, inputs: int, bits: int) -> _Leaves:
    factors = _scales(outputs, inputs // 64, dtype=torch.bfloat16)
    codes = _codes(outputs, inputs * bits // 32, torch.uint32)
    return {"weight": codes, "scales": factors, "biases": factors}


def _nf4(outputs: int, inputs: int) -> _Leaves:
    state = json.dumps({"shape": [outputs, inputs], "blocksize": 64}).encode()
    return {
        "weight": _codes(outputs * inputs // 2, 1, torch.uint8),
        "weight.absmax": _scales(outputs * inputs // 64, dtype=torch.float32),
        "weight.quant_map": torch.linspace(-1, 1.1, 16).tan(),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
    }


def _gguf(outputs: int, inputs: int, kind: str) -> _Leaves:
    number = gguf.GGMLQuantizationType[kind]
    weights, size = gguf.GGML_QUANT_SIZES[number]
    blocks = _codes(outputs, inputs // weights * size, torch.uint8)
    return {"qweight": blocks, "qweight_type": torch.tensor(number, dtype=torch.uint8)}


def _compressed(preset: str) -> dict[str, Any]:
    return {"quant_method": "compressed-tensors", "config_groups": {preset: ["Linear"]}}


_with = functools.partial
_GPTQ = {"quant_method": "gptq", "group_size": 128}
_NARROW_TYPES = ("IQ1_S", "IQ2_XXS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K")
_WIDE_TYPES = ("MXFP4", "Q4_0", "Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0")
FORMATS = {
    "GPTQ 4-bit, act-order": Format({**_GPTQ, "bits": 4}, _with(_gptq, bits=4, act_order=True)),
    "GPTQ 8-bit": Format({**_GPTQ, "bits": 8}, _with(_gptq, bits=8, act_order=False)),
    "AWQ": Format({"quant_method": "awq"}, _awq),
    "W4A16": Format(_compressed("W4A16"), _w4a16),
    "W8A8": Format(_compressed("W8A8"), _with(_per_channel, dtype=torch.int8)),
    "FP8": Format({"quant_method": "fp8"}, _with(_per_channel, dtype=torch.float8_e4m3fn)),
    "NVFP4": Format({"quant_algo": "NVFP4"}, _nvfp4),
    "NF4": Format({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}, _nf4),
    **{f"MLX {n}-bit": Format({"bits": n, "group_size": 64}, _with(_mlx, bits=n)) for n in (4, 8)},
    **{
        kind: Format({"quant_method": "gguf"}, _with(_gguf, kind=kind))
        for kind in (*_NARROW_TYPES, *_WIDE_TYPES)
    },
}
