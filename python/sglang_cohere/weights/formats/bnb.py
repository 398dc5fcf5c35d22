"""bitsandbytes: 4-bit codes into a table (NF4 or FP4), and int8."""

import json
import math

import torch
from torch import Tensor

from sglang_cohere.cpu.matrices.checkpoint_matrix import CodedRows, Coding, Factor, QuantisedMatrix
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.formats.bits import unpack_bits
from sglang_cohere.weights.formats.reader import FLOATS, Reader, Stored, group_size, is_listed

# bnb_4bit_quant_storage may disguise the bytes as another type.
_STORAGE = (torch.uint8, torch.int8, *FLOATS)


class BitsAndBytes(Reader):
    name = "bitsandbytes"
    flags = ("bitsandbytes",)

    def check(self) -> None:
        self.require("bnb_4bit_quant_type", self._table_name, "nf4", "fp4")

    def scheme(self, module: str) -> str | None:
        left_out = is_listed(module, self.settings.get("llm_int8_skip_modules"))
        return None if left_out or module.endswith("embed_tokens") else "bitsandbytes"

    def is_plain(self, stored: Stored) -> bool:
        return stored.is_plain and not stored.has("weight.absmax")

    def read(self, stored: Stored) -> QuantisedMatrix:
        if self.settings.get("load_in_8bit", self.settings.get("_load_in_8bit")):
            return self._read_int8(stored)
        outputs = stored.outputs
        inputs = stored.inputs
        leaf = f"weight.quant_state.bitsandbytes__{self._table_name}"
        state = json.loads(stored.take(leaf, (torch.uint8,)).numpy().tobytes())
        data = stored.take("weight", _STORAGE).view(torch.uint8)
        if (
            state["shape"] != [outputs, inputs]
            or 2 * data.numel() != outputs * inputs
            or inputs % 2
        ):
            raise CheckpointError(
                f"{stored.module} holds {2 * data.numel()} weights in shape {state['shape']}, but "
                f"its config implies {[outputs, inputs]}."
            )
        data = data.view(outputs, -1)
        block = group_size(state["blocksize"], inputs)
        table = stored.take("weight.quant_map", FLOATS, (16,))
        scales = _take_scales(stored, state, math.ceil(outputs * inputs / block))
        # Blocks run on from one row into the next.
        span = math.gcd(block, inputs)

        def unpack(rows: slice) -> CodedRows:
            blocks = torch.arange(rows.start * inputs, rows.stop * inputs, span) // block
            codes = unpack_bits(data[rows] >> 4 | data[rows] << 4, 4)  # The high nibble is first.
            return CodedRows(codes, (Factor(scales[blocks].view(len(codes), -1), span),))

        coding = Coding(4, table=tuple(table.tolist()))
        return stored.matrix(f"bitsandbytes {self._table_name.upper()}", coding, unpack)

    def _read_int8(self, stored: Stored) -> QuantisedMatrix:
        if stored.has("weight_format"):
            layout = stored.take("weight_format", (torch.uint8,), ())
            self.require("weight_format (0 is by row)", int(layout), 0)
        codes = stored.take("weight", (torch.int8,), (stored.outputs, stored.inputs))
        peaks = stored.take("SCB", FLOATS, (stored.outputs,))
        return stored.matrix_with_zero_points(
            "bitsandbytes int8",
            8,
            lambda rows: codes[rows].view(torch.uint8) ^ 0x80,
            Factor(peaks[:, None].float() / 127, stored.inputs),
            zeros=None,
        )

    @property
    def _table_name(self) -> str:
        return self.settings.get("bnb_4bit_quant_type", "fp4")


def _take_scales(stored: Stored, state: dict[str, float], blocks: int) -> Tensor:
    if "nested_blocksize" not in state:
        return stored.take("weight.absmax", FLOATS, (blocks,))
    # Double quantisation codes the scales in the same way, around their mean.
    outer = group_size(state["nested_blocksize"], blocks)
    codes = stored.take("weight.absmax", (torch.uint8,), (blocks,))
    table = stored.take("weight.nested_quant_map", FLOATS, (256,))
    scales = stored.take("weight.nested_absmax", FLOATS, (math.ceil(blocks / outer),))
    spread = scales.repeat_interleave(outer)[:blocks]
    return table[codes.long()] * spread + state["nested_offset"]
