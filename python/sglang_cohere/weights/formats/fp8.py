"""FP8 as transformers and AutoFP8 write it, with scales per tensor, channel or block."""

import torch

from sglang_cohere.cpu.matrices.checkpoint_matrix import Factor, QuantisedMatrix
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.formats.reader import FLOATS, Reader, Stored, is_listed
from sglang_cohere.weights.formats.small_floats import read_fp8, take_block_scales


class Fp8(Reader):
    name = "FP8"
    flags = ("fp8", "w8a8_fp8")

    def check(self) -> None:
        self.require("fmt", self.settings.get("fmt") or "e4m3", "e4m3")
        block = self.settings.get("weight_block_size")
        if block is not None and (not isinstance(block, list | tuple) or len(block) != 2):
            raise CheckpointError(f"weight_block_size is {block!r}; expected two numbers.")

    def scheme(self, module: str) -> str | None:
        lists = (self.settings.get(key) for key in ("ignored_layers", "modules_to_not_convert"))
        left_out = module.endswith("embed_tokens") or any(is_listed(module, n) for n in lists)
        return None if left_out else "fp8"

    def read(self, stored: Stored) -> QuantisedMatrix:
        stored.drop("input_scale", "activation_scale")
        # Despite its name, the inverse scale multiplies too.
        leaf = "weight_scale_inv" if stored.has("weight_scale_inv") else "weight_scale"
        if block := self.settings.get("weight_block_size"):
            return read_fp8(stored, take_block_scales(stored, leaf, *block))
        outputs = stored.outputs
        scales = stored.take(leaf, FLOATS, (), (1,), (1, 1), (outputs,), (outputs, 1))
        per_output = torch.broadcast_to(scales.reshape(-1, 1), (outputs, 1))
        return read_fp8(stored, Factor(per_output, stored.inputs))
