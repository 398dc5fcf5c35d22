"""The FP8 and NVFP4 checkpoints of NVIDIA's Model Optimizer."""

import fnmatch
from typing import Any

from sglang_cohere.cpu.matrices.checkpoint_matrix import QuantisedMatrix
from sglang_cohere.weights.formats.reader import Reader, Stored, is_listed
from sglang_cohere.weights.formats.small_floats import (
    NVFP4_GROUP,
    read_fp8,
    read_nvfp4,
    take_block_scales,
)

_FP8_BLOCK = 128
_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")


class ModelOpt(Reader):
    name = "ModelOpt"
    flags = ("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed")

    def check(self) -> None:
        self.require("quant_algo", self.settings.get("quant_algo"), *_ALGORITHMS, "MIXED_PRECISION")

    def scheme(self, module: str) -> Any:
        patterns = self.settings.get("exclude_modules") or self.settings.get("ignore") or ()
        if is_listed(module, patterns) or any(fnmatch.fnmatchcase(module, p) for p in patterns):
            return None
        if self.settings.get("quant_algo") != "MIXED_PRECISION":
            return self.settings.get("quant_algo")
        return self.settings.get("quantized_layers", {}).get(module, {}).get("quant_algo")

    def read(self, stored: Stored) -> QuantisedMatrix:
        algorithm = self.scheme(stored.module)
        self.require("quant_algo", algorithm, *_ALGORITHMS)
        stored.drop("input_scale")
        if algorithm.endswith("NVFP4"):
            self.require("group_size", self.settings.get("group_size") or NVFP4_GROUP, NVFP4_GROUP)
            return read_nvfp4(stored, "weight", stored.take_scalar("weight_scale_2"))
        block = {
            "FP8": (stored.outputs, stored.inputs),
            "FP8_PER_CHANNEL_PER_TOKEN": (1, stored.inputs),
            "FP8_PB_WO": (_FP8_BLOCK, _FP8_BLOCK),
        }[algorithm]
        return read_fp8(stored, take_block_scales(stored, "weight_scale", *block))
