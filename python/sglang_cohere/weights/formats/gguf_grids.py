"""GGUF's block formats whose weights are entries of a grid: IQ1, IQ2, IQ3 and TQ1_0.

Each function takes [row, block, byte]. The grids are the `gguf` package's.
"""

import functools
from collections.abc import Sequence

import gguf
import torch
from torch import Tensor

from sglang_cohere.cpu.abi import Nibbles
from sglang_cohere.cpu.matrices.checkpoint_matrix import (
    CodedRows,
    Coding,
    Factor,
    grid_codes,
    grid_of,
)
from sglang_cohere.weights.formats.bits import unpack_bits
from sglang_cohere.weights.formats.gguf_fields import half

# Seven signs are stored, and the eighth makes the number of minuses even.
_WITH_PARITY = torch.tensor([n | n.bit_count() % 2 << 7 for n in range(128)], device="cpu")
_POWERS_OF_THREE = 3 ** torch.arange(8, device="cpu")
# What a level of 1 is worth, in each type that stores signs.
_UNITS = {"IQ2_XXS": 1 / 8, "IQ2_XS": 1 / 8, "IQ2_S": 1 / 8, "IQ3_XXS": 1 / 4, "IQ3_S": 1}


def _published_codes(kind: str) -> tuple[Sequence[int], Tensor]:
    """The grid's levels, and [entry, input] the place of each weight among them."""
    published = getattr(gguf.quants, kind)
    published.init_grid()
    entries = torch.from_numpy(published.grid).view(published.grid_shape)
    levels = published.grid_map
    return levels, torch.searchsorted(entries.new_tensor(levels), entries)


@functools.cache
def coding_of(kind: str) -> Coding:
    """A grid is built when a file first needs it."""
    if kind == "TQ1_0":
        digits = torch.arange(2**13, device="cpu")[:, None] // _POWERS_OF_THREE % 3
        return Coding(4, table=(-1, 0, 1), grid=grid_of(digits))
    return _signed_coding(kind) if kind in _UNITS else _iq1_coding()


def _signed_coding(kind: str) -> Coding:
    levels, codes = _published_codes(kind)
    # A sign adds 8 to a code, so the negative levels begin there.
    sizes = [_UNITS[kind] * level for level in levels] + [0] * (8 - len(levels))
    table = (*sizes, *(-size for size in sizes))
    return Coding(4, table=table, grid=grid_of(codes), grid_width=codes.shape[1], has_signs=True)


def _iq1_coding() -> Coding:
    """An index's highest bit says which way its eight weights are moved."""
    levels, codes = _published_codes("IQ1_S")
    move = float(gguf.quants.IQ1_S.delta)
    table = (*(level + move for level in levels), *(level - move for level in levels))
    return Coding(4, table=table, grid=grid_of(torch.cat([codes, codes + len(levels)])))


def iq1_s(blocks: Tensor) -> CodedRows:
    overall, low, rest = blocks.split([2, 32, 16], dim=2)
    words = _numbers(rest, torch.int16)
    high = _fields(words, 3, 4) | (words >> 15 & 1).repeat_interleave(4, 1) << 3
    return _rows(low.flatten(1) | high << 8, None, words >> 12 & 7, 32, overall)


def iq1_m(blocks: Tensor) -> CodedRows:
    low, high, rest = blocks.split([32, 16, 8], dim=2)
    words = _numbers(rest, torch.int16)
    # The block's scale lies in the top nibbles of its four words.
    nibbles = (words >> 12 & 15).to(torch.uint8)
    overall = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).unflatten(1, (-1, 2))
    indices = low.flatten(1) | _unpacked(high, 4) << 8
    return _rows(indices, None, _fields(words, 3, 4), 16, overall)


def iq2_xxs(blocks: Tensor) -> CodedRows:
    indices, rest = blocks[..., 2:].unflatten(2, (-1, 8)).split(4, dim=3)
    return _with_packed_signs(indices, rest, blocks[..., :2])


def iq2_xs(blocks: Tensor) -> CodedRows:
    overall, both, scales = blocks.split([2, 64, 8], dim=2)
    words = _numbers(both, torch.int16)
    return _rows(words & 511, _WITH_PARITY[words >> 9 & 127], _unpacked(scales, 4), 16, overall)


def iq2_s(blocks: Tensor) -> CodedRows:
    overall, low, signs, high, scales = blocks.split([2, 32, 32, 8, 8], dim=2)
    indices = low.flatten(1) | _unpacked(high, 2) << 8
    return _rows(indices, signs.flatten(1), _unpacked(scales, 4), 16, overall)


def iq3_xxs(blocks: Tensor) -> CodedRows:
    overall, indices, rest = blocks.split([2, 64, 32], dim=2)
    return _with_packed_signs(indices, rest, overall)


def iq3_s(blocks: Tensor) -> CodedRows:
    overall, low, high, signs, scales = blocks.split([2, 64, 8, 32, 4], dim=2)
    indices = low.flatten(1) | _unpacked(high, 1) << 8
    return _rows(indices, signs.flatten(1), _unpacked(scales, 4), 32, overall)


def tq1_0(blocks: Tensor) -> CodedRows:
    """A byte is a fraction whose first five ternary digits, or four, lie a run of bytes apart."""
    *runs, overall = blocks.split([32, 16, 4, 2], dim=2)
    fractions = [
        run * 3**place for run, count in zip(runs, (5, 5, 4), strict=True) for place in range(count)
    ]
    digits = torch.cat(fractions, dim=2).short() * 3 >> 8
    indices = (digits.view(len(blocks), -1, 8) * _POWERS_OF_THREE.short()).sum(2)
    return CodedRows(grid_codes(indices), (half(overall, 256),))


def _with_packed_signs(indices: Tensor, rest: Tensor, overall: Tensor) -> CodedRows:
    """A word holds four times seven signs, and a scale."""
    words = _numbers(rest, torch.int32)
    return _rows(
        indices.flatten(1), _WITH_PARITY[_fields(words, 7, 4)], words >> 28 & 15, 32, overall
    )


def _rows(
    indices: Tensor, signs: Tensor | None, steps: Tensor, span: int, overall: Tensor
) -> CodedRows:
    scales = Factor((2 * steps + 1).to(torch.int8), span, Nibbles.ODD)
    return CodedRows(grid_codes(indices, signs), (scales, half(overall, 256)))


def _numbers(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.flatten(1).clone(memory_format=torch.contiguous_format).view(dtype).int()


def _fields(words: Tensor, bits: int, count: int) -> Tensor:
    shifts = torch.arange(0, count * bits, bits, dtype=torch.int32, device="cpu")
    return (words[..., None] >> shifts & 2**bits - 1).flatten(1)


def _unpacked(data: Tensor, bits: int) -> Tensor:
    return unpack_bits(data.flatten(1), bits).int()
