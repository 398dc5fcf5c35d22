"""MLX's affine groups: a weight is `code * scale + bias`."""

import re
from typing import Any

import torch

from sglang_cohere.cpu.matrices.quantised import CodedRows, Coding, Factor, QuantisedMatrix
from sglang_cohere.weights.formats.bits import unpack_bits
from sglang_cohere.weights.formats.reader import FLOATS, Reader, Stored, group_size

_BITS = (2, 3, 4, 5, 6, 8)


class Mlx(Reader):
    name = "MLX"
    flags = ()

    def check(self) -> None:
        self.require("mode", self.settings.get("mode", "affine"), "affine")
        self.require("bits", self.settings.get("bits"), *_BITS)

    def scheme(self, module: str) -> tuple[Any, Any, Any] | None:
        """A mixed checkpoint lists modules by name, with their own settings or with false."""
        own = self.settings.get(re.sub(r"experts\.\d+", "switch_mlp", module), True)
        if own is False:
            return None
        settings = {**self.settings, **(own if isinstance(own, dict) else {})}
        return settings.get("bits"), settings.get("group_size"), settings.get("mode", "affine")

    def read(self, stored: Stored) -> QuantisedMatrix:
        bits, size, mode = self.scheme(stored.module) or (None, None, None)
        self.require("mode", mode, "affine")
        self.require("bits", bits, *_BITS)
        assert isinstance(bits, int)
        group = group_size(size, stored.inputs)
        outputs = stored.outputs
        words = -(-stored.inputs * bits // 32)
        codes = stored.take("weight", (torch.uint32,), (outputs, words)).view(torch.int32)
        scales = stored.take("scales", FLOATS, (outputs, stored.groups(group)))
        biases = stored.take("biases", FLOATS, (outputs, stored.groups(group)))

        def unpack(rows: slice) -> CodedRows:
            scale = Factor(scales[rows], group)
            bias = Factor(biases[rows], group)
            return CodedRows(unpack_bits(codes[rows], bits), (scale,), (bias,))

        return stored.matrix(f"MLX {bits}-bit", Coding(bits), unpack)
