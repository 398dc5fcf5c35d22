"""AWQ in its GEMM layout, which packs neighbouring outputs into a word."""

import torch
from torch import Tensor

from sglang_cohere.cpu.matrices.checkpoint_matrix import Factor, QuantisedMatrix
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.formats.reader import FLOATS, Reader, Stored, group_size, is_projection

# Where each of a word's eight outputs lies. The even ones fill its lower half.
FIELD_SHIFTS = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32, device="cpu")


class Awq(Reader):
    name = "AWQ"
    flags = ("awq", "awq_marlin")

    def check(self) -> None:
        settings = self.settings
        self.require("bits", settings.get("bits", settings.get("w_bit")), 4)
        layout = settings.get("version") or settings.get("format") or "gemm"
        self.require("version", str(layout).lower(), "gemm")
        self.require("zero_point", settings.get("zero_point", True), True)

    def scheme(self, module: str) -> str | None:
        left_out = any(name in module for name in self.settings.get("modules_to_not_convert") or ())
        return "awq" if is_projection(module) and not left_out else None

    def read(self, stored: Stored) -> QuantisedMatrix:
        size = self.settings.get("group_size", self.settings.get("q_group_size", 128))
        group = group_size(size, stored.inputs)
        outputs = stored.outputs
        if outputs % 8:
            raise CheckpointError(f"{stored.module} has {outputs} outputs, not a multiple of 8.")
        codes = stored.take("qweight", (torch.int32,), (stored.inputs, outputs // 8))
        zeros = stored.take("qzeros", (torch.int32,), (stored.groups(group), outputs // 8))
        scales = stored.take("scales", FLOATS, (stored.groups(group), outputs))
        return stored.matrix_with_zero_points(
            "AWQ",
            4,
            lambda rows: _outputs(codes, rows),
            Factor(scales.T, group),
            _outputs(zeros, slice(0, outputs)),
        )


def _outputs(packed: Tensor, rows: slice) -> Tensor:
    words = packed[:, rows.start // 8 : (rows.stop + 7) // 8].T.contiguous()
    codes = (words[:, None] >> FIELD_SHIFTS[:, None]).to(torch.uint8).flatten(0, 1) & 15
    return codes.narrow(0, rows.start % 8, rows.stop - rows.start)
