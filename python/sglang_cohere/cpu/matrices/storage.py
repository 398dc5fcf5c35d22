"""The forms in which a model's matrices can be kept."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from sglang_cohere.cpu.library import active_library, has_amx
from sglang_cohere.cpu.matrices.checkpoint_matrix import Coding, QuantisedMatrix, Weights
from sglang_cohere.cpu.matrices.compact import matrix_class
from sglang_cohere.cpu.matrices.onednn import OneDnnMatrix
from sglang_cohere.cpu.matrices.packed import PackedMatrix, Part, Snapshot
from sglang_cohere.cpu.matrices.quantiser import IntegerLayout, QuantisingMatrix
from sglang_cohere.cpu.matrices.repack import repack
from sglang_cohere.cpu.matrices.separate import SeparateMatrices

Matrix = PackedMatrix | SeparateMatrices

# The names are those of --quantization. AVX2 sums a group at once, or half of int5's.
LAYOUTS = {
    "int8": IntegerLayout(bits=8, group=128),
    "int5": IntegerLayout(bits=5, group=64),
    "int4": IntegerLayout(bits=4, group=64),
}
# The head's error reaches the logits undamped. On SmolLM2-1.7B, one more bit for it does more than
# one more bit for any layer.
HEAD_LAYOUTS = LAYOUTS | {"int4": LAYOUTS["int5"]}


@dataclass(frozen=True)
class Storage:
    dtype: torch.dtype
    quantization: str | None
    """How to round the matrices that the checkpoint has not."""
    checkpoint_format: str | None = None
    invariant: bool = False
    """Whether a token must get the same bits in any batch, which oneDNN does not promise."""
    is_head: bool = False

    @property
    def calibrated(self) -> bool:
        """Whether rounding waits for sample inputs. Eight bits do well enough without."""
        return self.quantization in ("int4", "int5")

    @property
    def uses_amx(self) -> bool:
        is_plain = not self.quantization and self.dtype == torch.bfloat16
        return is_plain and not self.invariant and has_amx()

    def aligned(self, inputs: int) -> int:
        """Where a second block of inputs can begin, after this many."""
        return inputs + (-inputs % LAYOUTS[self.quantization].group if self.quantization else 0)

    def matrix(self, inputs: int, parts: Mapping[str, Part], lookup: bool = False) -> Matrix:
        """A `lookup` matrix is only read by row, so no inputs can calibrate it."""
        if self.checkpoint_format:
            pack = functools.partial(self._pack_piece, lookup=lookup)
            return SeparateMatrices(
                parts, pack, functools.partial(self._blank_piece, lookup=lookup)
            )
        return self._plain_matrix(inputs, parts, lookup)

    def _pack_piece(self, weights: Weights, name: str, part: Part, lookup: bool) -> PackedMatrix:
        if isinstance(weights, QuantisedMatrix):
            return repack(active_library(), weights, name, part)
        # Neither 16-bit type holds the other's values.
        storage = dataclasses.replace(self, dtype=weights.dtype) if weights.itemsize == 2 else self
        matrix = storage._plain_matrix(weights.shape[1], {name: part}, lookup)
        matrix.write(weights, name)
        return matrix

    def _blank_piece(self, saved: Snapshot, name: str, part: Part, lookup: bool) -> PackedMatrix:
        """The kind of matrix that `_pack_piece` gave when the snapshot was made."""
        if "coding" in saved and "input_scales" not in saved:
            coding = Coding(*saved["coding"])
            layout = (coding, saved["group"], saved["sources"])
            return matrix_class(coding)(active_library(), saved["inputs"], {name: part}, *layout)
        storage = dataclasses.replace(self, dtype=saved["weight"].dtype)
        return storage._plain_matrix(saved["inputs"], {name: part}, lookup)

    def _plain_matrix(self, inputs: int, parts: Mapping[str, Part], lookup: bool) -> PackedMatrix:
        library = active_library()
        if self.quantization:
            layout = (HEAD_LAYOUTS if self.is_head else LAYOUTS)[self.quantization]
            calibrated = self.calibrated and not lookup
            return QuantisingMatrix(library, inputs, parts, layout, calibrated)
        return (OneDnnMatrix if self.uses_amx else PackedMatrix)(library, inputs, parts, self.dtype)
