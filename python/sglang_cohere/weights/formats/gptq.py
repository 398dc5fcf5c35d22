"""GPTQ, as AutoGPTQ and GPTQModel write it."""

import math
import re
from typing import Any

import torch

from sglang_cohere.cpu.matrices.checkpoint_matrix import Factor, QuantisedMatrix
from sglang_cohere.weights.formats.bits import unpack_bits
from sglang_cohere.weights.formats.reader import FLOATS, Reader, Stored, group_size, is_projection

# A one in each field of a word.
_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


class Gptq(Reader):
    name = "GPTQ"
    flags = ("gptq", "gptq_marlin")

    def check(self) -> None:
        self.require("bits", self.settings.get("bits"), *_ONES)
        self.require("checkpoint_format", self._format, "gptq", "gptq_v2")
        self.require("pack_dtype", self.settings.get("pack_dtype", "int32"), "int32")

    def scheme(self, module: str) -> tuple[Any, Any] | None:
        if not is_projection(module) and not (module == "lm_head" and self.settings.get("lm_head")):
            return None
        chosen = self.settings.get("modules_in_block_to_quantize")
        if chosen and is_projection(module):
            names = [name for row in chosen for name in ([row] if isinstance(row, str) else row)]
            if not module.endswith(tuple(names)):
                return None
        settings = dict(self.settings)
        # GPTQModel's rules for single modules. The first that matches counts.
        for pattern, changes in (settings.get("dynamic") or {}).items():
            if re.match(re.sub(r"^[+-]:", "", pattern), module):
                if pattern.startswith("-:"):
                    return None
                settings |= changes
                break
        return settings.get("bits"), settings.get("group_size", -1)

    def read(self, stored: Stored) -> QuantisedMatrix:
        bits, size = self.scheme(stored.module) or (None, None)
        self.require("bits", bits, *_ONES)
        assert isinstance(bits, int)
        group = group_size(size, stored.inputs)
        outputs = stored.outputs
        per_word = 32 // bits
        groups = stored.groups(group)
        word = (torch.int32,)
        codes = stored.take("qweight", word, (math.ceil(stored.inputs / per_word), outputs))
        zeros = stored.take("qzeros", word, (groups, math.ceil(outputs / per_word)))
        scales = stored.take("scales", FLOATS, (groups, outputs))
        if self._format == "gptq":
            # GPTQ's first format stores each zero point less one. Adding to whole words undoes a
            # borrow.
            zeros = zeros + _ONES[bits]
        return stored.matrix_with_zero_points(
            f"GPTQ {bits}-bit",
            bits,
            lambda rows: unpack_bits(codes[:, rows].T, bits),
            Factor(scales.T, group),
            unpack_bits(zeros, bits)[:, :outputs].T,
            stored.take_group_positions("g_idx", group),
        )

    @property
    def _format(self) -> Any:
        usual = "marlin" if self.settings.get("is_marlin_format") else "gptq"
        return self.settings.get("checkpoint_format") or self.settings.get("format") or usual
