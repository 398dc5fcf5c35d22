"""GGUF's block formats. A tensor arrives as `qweight`, its raw bytes, and `qweight_type`."""

from collections.abc import Callable

import gguf
import torch
from torch import Tensor

from sglang_cohere.cpu.abi import Nibbles
from sglang_cohere.cpu.matrices.checkpoint_matrix import CodedRows, Coding, Factor, QuantisedMatrix
from sglang_cohere.weights.formats import gguf_grids as grids
from sglang_cohere.weights.formats.bits import unpack_bits
from sglang_cohere.weights.formats.gguf_fields import half, planes, small
from sglang_cohere.weights.formats.reader import Reader, Stored
from sglang_cohere.weights.formats.small_floats import FP4, powers_of_two
from sglang_cohere.weights.gguf.header import tensor_types

# Each function takes [row, block, byte].
_Blocks = Callable[[Tensor], CodedRows]


def _q8_0(blocks: Tensor) -> CodedRows:
    return CodedRows((blocks[..., 2:] ^ 0x80).flatten(1), (half(blocks[..., :2], 32),))


def _plain_blocks(bits: int, has_offset: bool) -> _Blocks:
    """A scale, perhaps an offset, perhaps the fifth bits, and 32 nibbles."""

    def unpack(blocks: Tensor) -> CodedRows:
        codes = planes(blocks[..., -16:], 4, 16).flatten(1)
        if bits == 5:
            codes |= unpack_bits(blocks[..., -20:-16].flatten(1), 1) << 4
        offsets = (half(blocks[..., 2:4], 32),) if has_offset else ()
        return CodedRows(codes, (half(blocks[..., :2], 32),), offsets)

    return unpack


def _q4_k(blocks: Tensor) -> CodedRows:
    """Eight scales and eight minima of six bits share twelve bytes."""
    scales, minima, rest = blocks[..., 4:16].split(4, dim=2)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=2)
    minima = torch.cat([minima & 63, rest >> 4 | minima >> 6 << 4], dim=2)
    return CodedRows(
        planes(blocks[..., -128:], 4, 32).flatten(1),
        (small(scales, 32), half(blocks[..., :2], 256)),
        (small(minima, 32), half(blocks[..., 2:4], 256, negated=True)),
    )


def _q5_k(blocks: Tensor) -> CodedRows:
    rows = _q4_k(blocks)
    return rows._replace(codes=rows.codes | planes(blocks[..., 16:48], 1, 32).flatten(1) << 4)


def _q6_k(blocks: Tensor) -> CodedRows:
    low, high, scales, overall = blocks.split([128, 64, 16, 2], dim=2)
    codes = planes(low, 4, 64) | planes(high, 2, 32) << 4
    return CodedRows(codes.flatten(1), (small(scales, 16), half(overall, 256)))


def _q2_k(blocks: Tensor) -> CodedRows:
    both, codes, overall, minimum = blocks.split([16, 64, 2, 2], dim=2)
    return CodedRows(
        planes(codes, 2, 32).flatten(1),
        (small(both & 15, 16, Nibbles.PLAIN), half(overall, 256)),
        (small(both >> 4, 16, Nibbles.PLAIN), half(minimum, 256, negated=True)),
    )


def _q3_k(blocks: Tensor) -> CodedRows:
    high, low, low_scales, high_scales, overall = blocks.split([32, 64, 8, 4, 2], dim=2)
    codes = planes(low, 2, 32) | planes(high, 1, 32) << 2
    scales = (planes(low_scales, 4, 8) | planes(high_scales, 2, 4) << 4) - 32
    return CodedRows(codes.flatten(1), (small(scales, 16), half(overall, 256)))


def _iq4_xs(blocks: Tensor) -> CodedRows:
    overall, high, low, codes = blocks.split([2, 2, 4, 128], dim=2)
    scales = (unpack_bits(low.flatten(1), 4) | unpack_bits(high.flatten(1), 2) << 4) - 32
    return CodedRows(planes(codes, 4, 16).flatten(1), (small(scales, 32), half(overall, 256)))


def _code_stream(bits: int, span: int) -> _Blocks:
    def unpack(blocks: Tensor) -> CodedRows:
        return CodedRows(
            unpack_bits(blocks[..., 2:].flatten(1), bits), (half(blocks[..., :2], span),)
        )

    return unpack


def _tq2_0(blocks: Tensor) -> CodedRows:
    return CodedRows(planes(blocks[..., :64], 2, 32).flatten(1), (half(blocks[..., 64:], 256),))


def _mxfp4(blocks: Tensor) -> CodedRows:
    scales = Factor(powers_of_two(blocks[..., 0]), 32)
    return CodedRows(planes(blocks[..., 1:], 4, 16).flatten(1), (scales,))


def _nvfp4(blocks: Tensor) -> CodedRows:
    # Its scales have no sign, and llama.cpp reads their code for NaN as zero.
    codes = blocks[..., :4].flatten(1) & 0x7F
    scales = Factor(codes.where(codes != 0x7F, 0).view(torch.float8_e4m3fn), 16)
    return CodedRows(planes(blocks[..., 4:], 4, 8).flatten(1), (scales,))


_NON_LINEAR = Coding(4, table=tuple(gguf.quants.IQ4_NL.kvalues))
# A type with no coding here has a grid.
BLOCK_TYPES: dict[str, tuple[Coding | None, _Blocks]] = {
    "Q8_0": (Coding.symmetric(8), _q8_0),
    "Q4_0": (Coding.symmetric(4), _plain_blocks(4, has_offset=False)),
    "Q4_1": (Coding(4), _plain_blocks(4, has_offset=True)),
    "Q5_0": (Coding.symmetric(5), _plain_blocks(5, has_offset=False)),
    "Q5_1": (Coding(5), _plain_blocks(5, has_offset=True)),
    "Q2_K": (Coding(2), _q2_k),
    "Q3_K": (Coding.symmetric(3), _q3_k),
    "Q4_K": (Coding(4), _q4_k),
    "Q5_K": (Coding(5), _q5_k),
    "Q6_K": (Coding.symmetric(6), _q6_k),
    "IQ4_NL": (_NON_LINEAR, _plain_blocks(4, has_offset=False)),
    "IQ4_XS": (_NON_LINEAR, _iq4_xs),
    "IQ1_S": (None, grids.iq1_s),
    "IQ1_M": (None, grids.iq1_m),
    "IQ2_XXS": (None, grids.iq2_xxs),
    "IQ2_XS": (None, grids.iq2_xs),
    "IQ2_S": (None, grids.iq2_s),
    "IQ3_XXS": (None, grids.iq3_xxs),
    "IQ3_S": (None, grids.iq3_s),
    "TQ1_0": (None, grids.tq1_0),
    "TQ2_0": (Coding(2, zero=1), _tq2_0),
    "Q1_0": (Coding(1, table=(-1, 1)), _code_stream(1, 128)),
    "Q2_0": (Coding(2, zero=1), _code_stream(2, 64)),
    "MXFP4": (FP4, _mxfp4),
    "NVFP4": (FP4, _nvfp4),
}


class GgufBlocks(Reader):
    """Its settings give the type of each quantised module."""

    name = "GGUF"
    flags = ("gguf",)

    def check(self) -> None:
        for module, kind in self.settings["types"].items():
            self.require(f"the type of {module}", kind, *BLOCK_TYPES)

    def scheme(self, module: str) -> str | None:
        # SGLang merges matrices of different block types.
        return "gguf" if module in self.settings["types"] else None

    def read(self, stored: Stored) -> QuantisedMatrix:
        name, weights, size = tensor_types()[int(stored.take("qweight_type", (torch.uint8,), ()))]
        self.require(f"the type of {stored.module}", name, *BLOCK_TYPES)
        shape = (stored.outputs, stored.groups(weights) * size)
        blocks = stored.take("qweight", (torch.uint8,), shape).unflatten(1, (-1, size))
        coding, unpack = BLOCK_TYPES[name]
        coding = coding or grids.coding_of(name)
        return stored.matrix(f"GGUF {name}", coding, lambda rows: unpack(blocks[rows]))
