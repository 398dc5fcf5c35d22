"""One plain description of a quantised matrix, whatever format it came in."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_cohere.cpu.abi import Nibbles

# Bounds what is unpacked at once. A multiple of the kernels' sections of 64 outputs.
_ROWS_AT_ONCE = 256
# A grid's entries stay whole, and so do its groups, between cuts at multiples of this.
_GRID_CUT = 32
# Where a word keeps the 4-bit codes of eight inputs.
_PLACES = torch.tensor([0, 8, 16, 24, 4, 12, 20, 28], dtype=torch.int32, device="cpu")
_SPREAD_SIGNS = (
    (torch.arange(256, device="cpu")[:, None] >> torch.arange(8, device="cpu") & 1) << _PLACES
).sum(1, dtype=torch.int32)


def grid_of(codes: Tensor) -> bytes:
    """Takes [entry, input] 4-bit codes, for four or eight inputs."""
    return (codes << _PLACES[: codes.shape[1]]).sum(1, dtype=torch.int32).numpy().tobytes()


def grid_codes(indices: Tensor, signs: Tensor | None = None) -> Tensor:
    """Eight bytes for eight inputs: one or two 16-bit indices, and a word with their signs."""
    count = indices.shape[1] if signs is None else signs.shape[1]
    first, *second = indices.int().unflatten(1, (count, -1)).unbind(2)
    spread = torch.zeros_like(first) if signs is None else _SPREAD_SIGNS[signs.int()]
    both = first | second[0] << 16 if second else first
    return torch.stack([both, spread], dim=2).flatten(1).view(torch.uint8)


@dataclass(frozen=True)
class Coding:
    """What level a code stands for: `code - zero`, its entry in `table`, or itself as FP8."""

    bits: int
    zero: int = 0
    table: tuple[float, ...] | None = None
    is_fp8: bool = False
    grid: bytes | None = None
    """From `grid_of`. The codes are then `grid_codes`, which pick entries of it."""
    grid_width: int = 8
    has_signs: bool = False
    """Whether a sign adds 8 to a code from the grid."""

    @classmethod
    def symmetric(cls, bits: int) -> "Coding":
        return cls(bits, zero=2 ** (bits - 1))

    def plain_codes(self, codes: Tensor) -> Tensor:
        """Each input's own code."""
        if not self.grid:
            return codes
        entries = torch.frombuffer(bytearray(self.grid), dtype=torch.int32)
        both, signs = codes.contiguous().view(torch.int32).unflatten(1, (-1, 2)).unbind(2)
        words = entries[both & 0xFFFF] | signs << 3
        if self.grid_width == 4:
            words |= entries[both >> 16] << 4
        return (words[..., None] >> _PLACES & 15).to(torch.uint8).flatten(1)

    def levels(self, codes: Tensor) -> Tensor:
        codes = self.plain_codes(codes)
        if self.is_fp8:
            return codes.view(torch.float8_e4m3fn).float()
        if self.table:
            return torch.tensor(self.table, dtype=torch.float32)[codes.long()]
        return codes.float() - self.zero


class Factor(NamedTuple):
    values: Tensor
    """[row, span]: a float, or for the first of two factors also int8 or FP8."""
    span: int
    """The positions that share a value."""
    nibbles: int = Nibbles.NONE
    """Set where the int8 values fit four bits."""


class CodedRows(NamedTuple):
    """A weight is `level * product(scales) + product(offsets)`. Each has up to two factors."""

    codes: Tensor
    """[row, input], a byte each."""
    scales: tuple[Factor, ...]
    offsets: tuple[Factor, ...] = ()


@dataclass(frozen=True)
class QuantisedMatrix:
    """A stored matrix that is sliced like a tensor, and unpacks only the rows asked for."""

    label: str
    coding: Coding
    bits_per_weight: float
    """The bits that the checkpoint spends on a weight, scales included."""
    unpack: Callable[[slice], CodedRows]
    rows: range
    columns: range
    positions: Tensor | None = None
    """With activation order, where each input lies among the factors' spans."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | tuple[slice, slice]) -> "QuantisedMatrix":
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        kept = self.columns[columns]
        whole = self.without_grid() if kept.start % _GRID_CUT or kept.stop % _GRID_CUT else self
        return dataclasses.replace(whole, rows=self.rows[rows], columns=kept)

    def without_grid(self) -> "QuantisedMatrix":
        if not self.coding.grid:
            return self

        def unpack(rows: slice) -> CodedRows:
            chunk = self.unpack(rows)
            return chunk._replace(codes=self.coding.plain_codes(chunk.codes))

        return dataclasses.replace(self, coding=Coding(4, table=self.coding.table), unpack=unpack)

    def column_positions(self) -> Tensor:
        columns = torch.arange(self.columns.start, self.columns.stop, device="cpu")
        return columns if self.positions is None else self.positions[columns]

    def chunks(self) -> Iterator[CodedRows]:
        """The codes are cut to this slice's columns. The factors keep their whole rows."""
        for first in range(self.rows.start, self.rows.stop, _ROWS_AT_ONCE):
            chunk = self.unpack(slice(first, min(first + _ROWS_AT_ONCE, self.rows.stop)))
            yield chunk._replace(codes=chunk.codes[:, self.columns.start : self.columns.stop])

    def dequantise(self, dtype: torch.dtype = torch.float32) -> Tensor:
        positions = self.column_positions()

        def product(factors: tuple[Factor, ...]) -> Tensor:
            return torch.stack([f.values.float()[:, positions // f.span] for f in factors]).prod(0)

        def weights(chunk: CodedRows) -> Tensor:
            scaled = self.coding.levels(chunk.codes) * product(chunk.scales)
            return scaled + product(chunk.offsets) if chunk.offsets else scaled

        return torch.cat([weights(chunk).to(dtype) for chunk in self.chunks()])


Weights = Tensor | QuantisedMatrix
