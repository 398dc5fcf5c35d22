"""One plain description of a quantised matrix, whatever format it came in."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Bounds what is unpacked at once. A multiple of the kernels' sections of 64 outputs.
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Coding:
    """What level a code stands for: `code - zero`, its entry in `table`, or itself as FP8."""

    bits: int
    zero: int = 0
    table: tuple[float, ...] | None = None
    is_fp8: bool = False

    @classmethod
    def symmetric(cls, bits: int) -> "Coding":
        return cls(bits, zero=2 ** (bits - 1))

    def levels(self, codes: Tensor) -> Tensor:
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
        return dataclasses.replace(self, rows=self.rows[rows], columns=self.columns[columns])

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
