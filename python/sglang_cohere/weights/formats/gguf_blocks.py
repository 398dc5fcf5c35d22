"""GGUF's block formats. A tensor arrives as `qweight`, its raw bytes, and `qweight_type`."""

from collections.abc import Callable

import gguf
import torch
from torch import Tensor

from sglang_cohere.cpu.matrices.quantised import CodedRows, Coding, Factor, QuantisedMatrix
from sglang_cohere.weights.formats.bits import bit_planes, unpack_bits
from sglang_cohere.weights.formats.reader import Reader, Stored

# Each function takes [row, block, byte].
_Blocks = Callable[[Tensor], CodedRows]


def _half(pairs: Tensor, span: int, negated: bool = False) -> Factor:
    values = pairs.contiguous().flatten(1).view(torch.float16)
    return Factor(-values if negated else values, span)


def _small(values: Tensor, span: int) -> Factor:
    return Factor(values.flatten(1).view(torch.int8), span)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """[row, block, code], where each run of bytes is read one field after another."""
    return bit_planes(data.unflatten(2, (-1, run)), bits).flatten(2)


def _q8_0(blocks: Tensor) -> CodedRows:
    return CodedRows((blocks[..., 2:] ^ 0x80).flatten(1), (_half(blocks[..., :2], 32),))


def _plain_blocks(bits: int, has_offset: bool) -> _Blocks:
    """A scale, perhaps an offset, perhaps the fifth bits, and 32 nibbles."""

    def unpack(blocks: Tensor) -> CodedRows:
        codes = _fields(blocks[..., -16:], 4, 16).flatten(1)
        if bits == 5:
            codes |= unpack_bits(blocks[..., -20:-16].flatten(1), 1) << 4
        offsets = (_half(blocks[..., 2:4], 32),) if has_offset else ()
        return CodedRows(codes, (_half(blocks[..., :2], 32),), offsets)

    return unpack


def _q4_k(blocks: Tensor) -> CodedRows:
    """Eight scales and eight minima of six bits share twelve bytes."""
    scales, minima, rest = blocks[..., 4:16].split(4, dim=2)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=2)
    minima = torch.cat([minima & 63, rest >> 4 | minima >> 6 << 4], dim=2)
    return CodedRows(
        _fields(blocks[..., -128:], 4, 32).flatten(1),
        (_small(scales, 32), _half(blocks[..., :2], 256)),
        (_small(minima, 32), _half(blocks[..., 2:4], 256, negated=True)),
    )


def _q5_k(blocks: Tensor) -> CodedRows:
    rows = _q4_k(blocks)
    return rows._replace(codes=rows.codes | _fields(blocks[..., 16:48], 1, 32).flatten(1) << 4)


def _q6_k(blocks: Tensor) -> CodedRows:
    low, high, scales, overall = blocks.split([128, 64, 16, 2], dim=2)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return CodedRows(codes.flatten(1), (_small(scales, 16), _half(overall, 256)))


def _q2_k(blocks: Tensor) -> CodedRows:
    both, codes, overall, minimum = blocks.split([16, 64, 2, 2], dim=2)
    return CodedRows(
        _fields(codes, 2, 32).flatten(1),
        (_small(both & 15, 16), _half(overall, 256)),
        (_small(both >> 4, 16), _half(minimum, 256, negated=True)),
    )


def _q3_k(blocks: Tensor) -> CodedRows:
    high, low, low_scales, high_scales, overall = blocks.split([32, 64, 8, 4, 2], dim=2)
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    scales = (_fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4) - 32
    return CodedRows(codes.flatten(1), (_small(scales, 16), _half(overall, 256)))


def _iq4_xs(blocks: Tensor) -> CodedRows:
    overall, high, low, codes = blocks.split([2, 2, 4, 128], dim=2)
    scales = (unpack_bits(low.flatten(1), 4) | unpack_bits(high.flatten(1), 2) << 4) - 32
    return CodedRows(_fields(codes, 4, 16).flatten(1), (_small(scales, 32), _half(overall, 256)))


_NON_LINEAR = Coding(4, table=tuple(gguf.quants.IQ4_NL.kvalues))
BLOCK_TYPES: dict[str, tuple[Coding, _Blocks]] = {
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
        kind = gguf.GGMLQuantizationType(int(stored.take("qweight_type", (torch.uint8,), ())))
        self.require(f"the type of {stored.module}", kind.name, *BLOCK_TYPES)
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        shape = (stored.outputs, stored.groups(weights) * size)
        blocks = stored.take("qweight", (torch.uint8,), shape).unflatten(1, (-1, size))
        coding, unpack = BLOCK_TYPES[kind.name]
        return stored.matrix(f"GGUF {kind.name}", coding, lambda rows: unpack(blocks[rows]))
