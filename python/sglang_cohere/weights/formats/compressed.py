"""compressed-tensors, as llm-compressor writes it."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from sglang_cohere.cpu.matrices.checkpoint_matrix import Factor, QuantisedMatrix
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.formats.bits import unpack_bits
from sglang_cohere.weights.formats.reader import Reader, Stored, group_size
from sglang_cohere.weights.formats.small_floats import (
    MX_GROUP,
    NVFP4_GROUP,
    read_fp8,
    read_microscaled,
    read_nvfp4,
    take_block_scales,
)

_FORMATS = (
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
)
# Our kernels round activations in their own way.
_ACTIVATION_LEAVES = ("input_scale", "input_zero_point", "input_global_scale")


class CompressedTensors(Reader):
    name = "compressed-tensors"
    flags = ("compressed-tensors", "w8a8_int8", "w8a8_fp8")

    def check(self) -> None:
        if self.settings.get("transform_config"):
            raise CheckpointError("it rotates activations (transform_config), which a CPU cannot.")
        sparsity = self.settings.get("sparsity_config") or {}
        self.require("sparsity_config.format", sparsity.get("format", "dense"), "dense")
        if self._schemes:
            self.require("format", self.settings.get("format"), *_FORMATS)
        for scheme in self._schemes.values():
            if scheme.weights.type == "float":
                self.require("num_bits of floats", scheme.weights.num_bits, 4, 8)
                self.require("symmetric for floats", scheme.weights.symmetric, True)
                if scheme.weights.num_bits == 4:
                    self.require(
                        "group_size of FP4", scheme.weights.group_size, NVFP4_GROUP, MX_GROUP
                    )

    def scheme(self, module: str) -> str | None:
        """The config group's name. A module's name beats a pattern, which beats its class."""
        from compressed_tensors.utils.match import match_name

        kind = "Embedding" if module.endswith("embed_tokens") else "Linear"
        if any(match_name(module, t) or t == kind for t in self.settings.get("ignore") or ()):
            return None
        matches = [
            (target == kind, target != module, name)
            for name, scheme in self._schemes.items()
            for target in scheme.targets
            if target == kind or match_name(module, target)
        ]
        return min(matches)[2] if matches else None

    def read(self, stored: Stored) -> QuantisedMatrix:
        weights = self._schemes[str(self.scheme(stored.module))].weights
        stored.drop(*_ACTIVATION_LEAVES)
        if weights.type == "float" and _is_microscaled(weights):
            return _read_mx(stored, weights.num_bits)
        if weights.type == "float" and weights.num_bits == 4:
            inverse = stored.take_scalar("weight_global_scale")
            overall = Factor(1 / inverse.values.float(), inverse.span)
            return read_nvfp4(stored, "weight_packed", overall)
        height, width = _block(weights, stored)
        scales = take_block_scales(stored, "weight_scale", height, width)
        if weights.type == "float":
            return read_fp8(stored, scales)

        bits = weights.num_bits
        is_packed = stored.has("weight_packed")
        zeros = None if weights.symmetric else _take_zeros(stored, bits, scales)
        positions = stored.take_group_positions("weight_g_idx", width)
        if is_packed:
            shape = (stored.outputs, math.ceil(stored.inputs * bits / 32))
            codes = stored.take("weight_packed", (torch.int32,), shape)
            stored.drop("weight_shape")
        else:
            codes = stored.take("weight", (torch.int8,), (stored.outputs, stored.inputs))

        def unpack(rows: slice) -> Tensor:
            return unpack_bits(codes[rows], bits) if is_packed else _unsigned(codes[rows], bits)

        label = f"compressed-tensors {bits}-bit"
        return stored.matrix_with_zero_points(label, bits, unpack, scales, zeros, positions)

    @functools.cached_property
    def _schemes(self) -> dict[str, Any]:
        from compressed_tensors.quantization import QuantizationConfig

        try:
            groups = self.settings.get("config_groups") or {}
            schemes = QuantizationConfig(config_groups=groups).config_groups
        except (KeyError, ValueError) as error:
            raise CheckpointError(f"its config_groups cannot be read: {error}") from error
        return {name: scheme for name, scheme in schemes.items() if scheme.weights}


def _is_microscaled(weights: Any) -> bool:
    has_exponents = weights.num_bits == 4 or weights.scale_dtype == torch.uint8
    return weights.group_size == MX_GROUP and has_exponents


def _read_mx(stored: Stored, bits: int) -> QuantisedMatrix:
    leaf, dtype = ("weight_packed", torch.uint8) if bits == 4 else ("weight", torch.float8_e4m3fn)
    codes = stored.take(leaf, (dtype,), (stored.outputs, math.ceil(stored.inputs * bits / 8)))
    scales = stored.take("weight_scale", (torch.uint8,), (stored.outputs, stored.groups(MX_GROUP)))
    return read_microscaled(stored, bits, codes, scales)


def _block(weights: Any, stored: Stored) -> tuple[int, int]:
    if weights.strategy == "block":
        height, width = weights.block_structure
        return height, width
    if weights.strategy == "group":
        return 1, group_size(weights.group_size, stored.inputs)
    if weights.strategy not in ("tensor", "channel"):
        raise CheckpointError(f"a CPU does not run weights with strategy {weights.strategy!r}.")
    return stored.outputs if weights.strategy == "tensor" else 1, stored.inputs


def _take_zeros(stored: Stored, bits: int, scales: Factor) -> Tensor:
    """Newer releases pack them along the outputs."""
    shape = (stored.outputs, scales.values.shape[1])
    packed_shape = (math.ceil(shape[0] * bits / 32), shape[1])
    zeros = stored.take("weight_zero_point", (torch.int32, torch.int8), packed_shape, shape, (1,))
    is_packed = zeros.dtype == torch.int32
    if is_packed != (zeros.shape == packed_shape) and packed_shape != shape:
        raise CheckpointError(f"{stored.module}.weight_zero_point is only half packed.")
    if is_packed:
        return unpack_bits(zeros.T, bits)[:, : shape[0]].T
    return _unsigned(zeros, bits).expand(shape)


def _unsigned(levels: Tensor, bits: int) -> Tensor:
    return levels.view(torch.uint8) + 2 ** (bits - 1) & 2**bits - 1
