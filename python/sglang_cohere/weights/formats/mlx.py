"""MLX's groups: a weight is `code * scale + bias`, or a small float times a scale."""

import re
from typing import Any

import torch

from sglang_cohere.cpu.matrices.checkpoint_matrix import CodedRows, Coding, Factor, QuantisedMatrix
from sglang_cohere.weights.formats.bits import unpack_bits
from sglang_cohere.weights.formats.reader import FLOATS, Reader, Stored, group_size
from sglang_cohere.weights.formats.small_floats import MX_GROUP, NVFP4_GROUP, read_microscaled

_BITS = (2, 3, 4, 5, 6, 8)
# The bits and the group size of each mode but "affine".
_FLOAT_MODES = {"mxfp4": (4, MX_GROUP), "mxfp8": (8, MX_GROUP), "nvfp4": (4, NVFP4_GROUP)}


class Mlx(Reader):
    name = "MLX"
    flags = ()

    def check(self) -> None:
        self.require("mode", self.settings.get("mode", "affine"), "affine", *_FLOAT_MODES)
        self.require("bits", self.settings.get("bits"), *_BITS)

    def scheme(self, module: str) -> tuple[Any, Any, Any] | None:
        """A mixed checkpoint lists modules by name, with their own settings or with false."""
        own = self.settings.get(re.sub(r"experts\.\d+", "switch_mlp", module), True)
        if own is False:
            return None
        # MLX takes a module's own settings for affine unless they name a mode.
        settings = dict(self.settings) | ({"mode": "affine"} | own if isinstance(own, dict) else {})
        return settings.get("bits"), settings.get("group_size"), settings.get("mode", "affine")

    def read(self, stored: Stored) -> QuantisedMatrix:
        bits, size, mode = self.scheme(stored.module) or (None, None, None)
        self.require("mode", mode, "affine", *_FLOAT_MODES)
        self.require("bits", bits, *_BITS)
        assert isinstance(bits, int)
        group = group_size(size, stored.inputs)
        outputs = stored.outputs
        words = -(-stored.inputs * bits // 32)
        codes = stored.take("weight", (torch.uint32,), (outputs, words)).view(torch.int32)
        if mode in _FLOAT_MODES:
            self.require(f"the bits and group size of {mode}", (bits, size), _FLOAT_MODES[mode])
            scales = stored.take("scales", (torch.uint8,), (outputs, stored.groups(group)))
            scales = scales.view(torch.float8_e4m3fn) if mode == "nvfp4" else scales
            return read_microscaled(stored, bits, codes, scales)
        scales = stored.take("scales", FLOATS, (outputs, stored.groups(group)))
        biases = stored.take("biases", FLOATS, (outputs, stored.groups(group)))

        def unpack(rows: slice) -> CodedRows:
            scale = Factor(scales[rows], group)
            bias = Factor(biases[rows], group)
            return CodedRows(unpack_bits(codes[rows], bits), (scale,), (bias,))

        return stored.matrix(f"MLX {bits}-bit", Coding(bits), unpack)
