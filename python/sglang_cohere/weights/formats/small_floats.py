"""The FP8 and FP4 weights that several formats store under their own names."""

import math

import torch
from torch import Tensor

from sglang_cohere.cpu.matrices.checkpoint_matrix import CodedRows, Coding, Factor, QuantisedMatrix
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.formats.bits import unpack_bits
from sglang_cohere.weights.formats.reader import FLOATS, Stored, cut

_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4 = Coding(4, table=(*_FP4_SIZES, *(-size for size in _FP4_SIZES)))
NVFP4_GROUP = 16
MX_GROUP = 32


def powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0 scales, which are bfloat16's exponent alone."""
    return (exponents.short() << 7).view(torch.bfloat16)


def read_microscaled(stored: Stored, bits: int, codes: Tensor, scales: Tensor) -> QuantisedMatrix:
    """FP4 or FP8 bytes, with a scale of one byte for each group: a power of two, or FP8 itself."""
    is_mx = scales.dtype == torch.uint8

    def unpack(rows: slice) -> CodedRows:
        scale = (
            Factor(powers_of_two(scales[rows]), MX_GROUP)
            if is_mx
            else Factor(scales[rows], NVFP4_GROUP)
        )
        return CodedRows(unpack_bits(codes[rows], bits), (scale,))

    coding = FP4 if bits == 4 else Coding(8, is_fp8=True)
    return stored.matrix(f"{'MX' if is_mx else 'NV'}FP{bits}", coding, unpack)


def take_block_scales(stored: Stored, leaf: str, height: int, width: int) -> Factor:
    """Scales for blocks of outputs by inputs. A tensor or a channel is one such block."""
    if not all(isinstance(size, int) and size > 0 for size in (height, width)):
        raise CheckpointError(f"blocks of {height!r} by {width!r} weights make no sense.")
    rows = math.ceil(stored.outputs / height)
    columns = stored.groups(width)
    shapes: list[tuple[int, ...]] = [(rows, columns), (rows, 1, columns, 1)]
    shapes += [(rows,)] * (columns == 1) + [()] * (rows * columns == 1)
    scales = stored.take(leaf, FLOATS, *shapes).reshape(rows, columns)
    return Factor(scales[torch.arange(stored.outputs) // height], width)


def read_fp8(stored: Stored, scales: Factor) -> QuantisedMatrix:
    weight = stored.take("weight", (torch.float8_e4m3fn,), (stored.outputs, stored.inputs))
    codes = weight.view(torch.uint8)
    coding = Coding(8, is_fp8=True)
    return stored.matrix("FP8", coding, lambda rows: CodedRows(codes[rows], (cut(scales, rows),)))


def read_nvfp4(stored: Stored, leaf: str, overall: Factor) -> QuantisedMatrix:
    codes: Tensor = stored.take(leaf, (torch.uint8,), (stored.outputs, (stored.inputs + 1) // 2))
    shape = (stored.outputs, stored.groups(NVFP4_GROUP))
    scales = Factor(stored.take("weight_scale", (torch.float8_e4m3fn,), shape), NVFP4_GROUP)

    def unpack(rows: slice) -> CodedRows:
        return CodedRows(unpack_bits(codes[rows], 4), (cut(scales, rows), cut(overall, rows)))

    return stored.matrix("NVFP4", FP4, unpack)
