"""Matrices whose codes take under four bits: csrc/compact.h."""

import ctypes
import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from sglang_cohere.cpu import abi
from sglang_cohere.cpu.matrices.checkpoint_matrix import Coding
from sglang_cohere.cpu.matrices.coded import CodedMatrix
from sglang_cohere.cpu.matrices.packed import SECTION_PANELS, Part, Snapshot, ceil_div

_BLOCK_INPUTS = 256
_LOW_BITS = 0x11111111
# The index bits, indices and plain bits of each form that the kernels expand.
_FORMS = {(0, 0, 1), (0, 0, 2), (0, 0, 3), (12, 1, 0), (13, 1, 0)}
_FORMS |= {(8, 1, 1), (9, 1, 1), (10, 1, 1), (8, 2, 1), (9, 2, 1)}


def matrix_class(coding: Coding) -> type[CodedMatrix]:
    return CompactMatrix if coding.bits < 4 or coding.grid else CodedMatrix


class CompactMatrix(CodedMatrix):
    def __init__(
        self,
        library: abi.Library,
        inputs: int,
        parts: Mapping[str, Part],
        coding: Coding,
        group: int,
        sources: Tensor | None = None,
    ) -> None:
        self._stored = coding
        self._form = (0, 0, coding.bits)
        if coding.grid:
            index_bits = (len(coding.grid) // 4 - 1).bit_length()
            self._form = (index_bits, 8 // coding.grid_width, int(coding.has_signs))
        if self._form not in _FORMS or (coding.grid and len(coding.grid) != 4 << self._form[0]):
            raise ValueError(f"No kernel has the index bits, indices and plain bits {self._form}.")
        expanded = Coding(4, table=coding.table) if coding.table else Coding.symmetric(4)
        super().__init__(library, inputs, parts, expanded, group, sources)

    def snapshot(self) -> Snapshot:
        return super().snapshot() | {"coding": dataclasses.astuple(self._stored)}

    def describe(self) -> abi.Packed:
        packed = super().describe()
        shift = 0 if self._stored.table else self.coding.zero - self._stored.zero
        grid = ctypes.cast(ctypes.c_char_p(self._stored.grid), ctypes.c_void_p)
        packed.compact = abi.Compact(*self._form, shift, grid)
        return packed

    def _steps_and_cell(self, dtype: torch.dtype) -> tuple[int, int]:
        index_bits, indices, plain_bits = self._form
        return ceil_div(self.width, _BLOCK_INPUTS) * (index_bits * indices + 8 * plain_bits), 4

    def _cells(self, codes: Tensor) -> Tensor:
        index_bits, indices, plain_bits = self._form
        if padding := -codes.shape[1] % _BLOCK_INPUTS:
            codes = torch.nn.functional.pad(codes, (0, padding))
        first, second = codes.view(torch.int32).view(len(codes), -1, 32, 2).unbind(3)
        if indices:
            fields = torch.stack([first & 0xFFFF, first >> 16][:indices], 3).flatten(2)
            words = [_as_streams(fields, index_bits), *[_share_nibbles(second, 1)] * plain_bits]
        else:
            lines = first | second << 4
            words = [_share_nibbles(lines & 3 * _LOW_BITS, 2)] if plain_bits >= 2 else []
            if plain_bits % 2:
                words.append(_share_nibbles(lines >> plain_bits - 1 & _LOW_BITS, 1))
        return torch.cat(words, 2).flatten(1)

    def _in_order(self, cells: Tensor) -> Tensor:
        blocks = cells.unflatten(1, (ceil_div(self.width, _BLOCK_INPUTS), -1))
        return blocks.unflatten(0, (-1, SECTION_PANELS)).transpose(1, 2)


def _share_nibbles(lines: Tensor, bits: int) -> Tensor:
    """Merges consecutive words, of whose nibbles only the lowest `bits` are used."""
    count = 4 // bits
    words = lines[..., ::count].clone()
    for index in range(1, count):
        words |= lines[..., index::count] << index * bits
    return words


def _as_streams(fields: Tensor, bits: int) -> Tensor:
    """[..., field] to [..., word]. Even fields fill the low halves in turn, and odd the high."""
    pairs = fields.unflatten(-1, (-1, 2))
    places = torch.arange(pairs.shape[-2], dtype=torch.int32) * bits
    sums = pairs.new_zeros(*pairs.shape[:-2], len(places) * bits // 16, 2)
    sums.index_add_(-2, places // 16, pairs << places[:, None] % 16)
    return (sums | sums.roll(1, -2) >> 16).to(torch.int16).flatten(-2).view(torch.int32)
