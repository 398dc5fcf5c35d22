"""Weight matrices as codes with scales: csrc/integer_formats.h and csrc/fp8_arithmetic.h."""

import ctypes
import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_cohere.cpu import abi
from sglang_cohere.cpu.matrices.checkpoint_matrix import Coding
from sglang_cohere.cpu.matrices.packed import (
    PANEL_WIDTH,
    SECTION_PANELS,
    PackedMatrix,
    Part,
    Snapshot,
    ceil_div,
)
from sglang_cohere.cpu.memory import huge_zeros

_SECTION_WIDTH = SECTION_PANELS * PANEL_WIDTH
# The dtype and kZero of each table format in csrc/integer_formats.h.
_TABLE_ZEROS = {abi.TABLE_DTYPE: 16, abi.BYTE_TABLE_DTYPE: 64, abi.FINE_TABLE_DTYPE: 8192}
_MAX_ENTRY = max(_TABLE_ZEROS.values()) - 1


def groups_for(coding: Coding) -> tuple[int, ...]:
    """The sizes that a kernel's group can have. A step of 5-bit codes is 32 inputs long."""
    return (128, 64, 32) if coding.bits == 5 else (128, 64, 32, 16)


class FactorTable(NamedTuple):
    values: Tensor
    """The table, in the layout that csrc/factors.h draws."""
    span: int
    nibbles: int = abi.Nibbles.NONE

    def write(self, first_output: int, values: Tensor) -> None:
        """Takes [output, span] from the start of a section on."""
        if self.nibbles:
            values = values >> 1 if self.nibbles == abi.Nibbles.ODD else values
            values = torch.nn.functional.pad(values, (0, values.shape[1] % 2))
            values = values[:, ::2] | values[:, 1::2] << 4
        table = self.values[first_output // _SECTION_WIDTH :]
        whole, rest = divmod(len(values), _SECTION_WIDTH)
        table[:whole] = values[: len(values) - rest].unflatten(0, (whole, _SECTION_WIDTH)).mT
        if rest:
            table[whole, :, :rest] = values[-rest:].T

    def describe(self) -> abi.Factor:
        rows = abi.rows_of(self.values.flatten(1), dtypes=abi.FACTOR_DTYPES)
        rows.dtype = self.nibbles or rows.dtype
        return abi.Factor(rows, self.span.bit_length() - 1)


class CodedMatrix(PackedMatrix):
    """Holds given codes exactly. With `sources`, packed input i is column `sources[i]` of x."""

    def __init__(
        self,
        library: abi.Library,
        inputs: int,
        parts: Mapping[str, Part],
        coding: Coding,
        group: int,
        sources: Tensor | None = None,
    ) -> None:
        if coding.bits not in abi.INTEGER_DTYPES or group not in groups_for(coding):
            raise ValueError(f"No kernel has {coding.bits}-bit weights in groups of {group}.")
        self.coding = coding
        self.group = group
        self.width = ceil_div(inputs if sources is None else len(sources), group) * group
        if sources is not None and (
            len(sources) != self.width
            or not torch.equal(sources[sources != inputs].sort().values, torch.arange(inputs))
        ):
            raise ValueError(f"The sources must fill whole groups with each of {inputs} inputs.")
        super().__init__(library, inputs, parts, torch.uint8)
        self.sources = None if sources is None else sources.to(torch.int32).contiguous()
        self.scales: list[FactorTable] = []
        self.offsets: list[FactorTable] = []

    def new_table(
        self, dtype: torch.dtype, span: int, nibbles: int = abi.Nibbles.NONE
    ) -> FactorTable:
        """A table of zeros to put in `scales` or `offsets`, or in both."""
        if span < self.group or span.bit_count() != 1:
            raise ValueError(f"A span of {span} is not a power of two of whole groups.")
        columns = ceil_div(self.width, 2 * span if nibbles else span)
        shape = (self.panels // SECTION_PANELS, columns, _SECTION_WIDTH)
        return FactorTable(huge_zeros(shape, dtype), span, nibbles)

    def write_codes(self, first_output: int, codes: Tensor) -> None:
        """Takes [output, packed input] bytes from the start of a section on."""
        padding = (0, self.width - codes.shape[1], 0, -len(codes) % _SECTION_WIDTH)
        if any(padding):
            codes = torch.nn.functional.pad(codes, padding)
        first = first_output // PANEL_WIDTH
        panels = self.weight.data[first : first + len(codes) // PANEL_WIDTH]
        cells = self._in_order(self._cells(codes.contiguous()).unflatten(0, (-1, PANEL_WIDTH)).mT)
        panels.flatten(1).view(cells.dtype).view(cells.shape).copy_(cells)

    def snapshot(self) -> Snapshot:
        return super().snapshot() | {
            "coding": dataclasses.astuple(self.coding),
            "group": self.group,
            "sources": self.sources,
            "scales": list(map(tuple, self.scales)),
            "offsets": list(map(tuple, self.offsets)),
        }

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        self.scales = [FactorTable(*table) for table in snapshot["scales"]]
        self.offsets = [FactorTable(*table) for table in snapshot["offsets"]]

    @property
    def nbytes(self) -> int:
        tables = {id(table.values): table.values.nbytes for table in self.scales + self.offsets}
        return self.weight.nbytes + sum(tables.values())

    @property
    def alignment(self) -> int:
        return self.group

    def _steps_and_cell(self, dtype: torch.dtype) -> tuple[int, int]:
        return self.width * self.coding.bits // 32, 4

    def _cells(self, codes: Tensor) -> Tensor:
        """[output, line]"""
        if self.coding.is_fp8:
            return codes.view(torch.int16)
        return _pack_words(codes.view(torch.int32), self.coding.bits)

    def _in_order(self, cells: Tensor) -> Tensor:
        """A view of [panel, line, output] with the axes of the matrix's memory."""
        return cells

    def _as_source(self, rows: Tensor) -> Tensor:
        raise TypeError("This matrix takes codes, not weights.")

    def describe(self) -> abi.Packed:
        coding = self.coding
        weight = self.weight
        dtype = abi.FP8_DTYPES[torch.float8_e4m3fn] if coding.is_fp8 else None
        packed = abi.Packed(
            weight.data_ptr(),
            weight.stride(0),
            dtype or abi.INTEGER_DTYPES[coding.bits],
            self.group,
            self.width,
            tuple(table.describe() for table in self.scales),
            tuple(table.describe() for table in self.offsets),
            sources=None if self.sources is None else self.sources.data_ptr(),
        )
        if coding.table:
            _describe_table(coding.table, packed)
        elif not coding.is_fp8:
            packed.lift = 2 ** (coding.bits - 1) - coding.zero
        whole_numbers = not coding.table and not coding.is_fp8
        if not self.scales or (self.offsets and not whole_numbers):
            raise ValueError("Codes need scales, and only whole numbers can have offsets.")
        if packed.lift and not self.offsets:
            raise ValueError("Without offsets, a code's zero must lie in the middle of its range.")
        return packed


def _pack_words(quads: Tensor, bits: int) -> Tensor:
    """From words of four codes to the words of a panel's lines."""
    if bits == 8:
        return quads
    count = bits // math.gcd(bits, 8)
    top_bits = 8 - bits
    parts = quads.unflatten(1, (-1, count * 8 // bits)).unbind(2)
    lines = list(parts[:count])
    for line, part in itertools.product(range(count), range(len(parts) - count)):
        begin = max(part * bits, line * top_bits)
        end = min((part + 1) * bits, (line + 1) * top_bits)
        if begin < end:
            field = (
                parts[count + part] >> begin - part * bits & (2 ** (end - begin) - 1) * 0x01010101
            )
            lines[line] = lines[line] | field << bits + begin - line * top_bits
    return torch.stack(lines, 2).flatten(1) if count > 1 else lines[0]


def _describe_table(table: tuple[float, ...], packed: abi.Packed) -> None:
    """Stores the table as whole multiples of some unit, or else as 14-bit numbers."""
    smallest = min(abs(level) for level in table if level)
    largest = max(map(abs, table))
    # IQ2's levels are 8, 25 and 43, so the unit may be a fraction of the smallest.
    exact = (
        unit
        for unit in (smallest / parts for parts in (1, 2, 8))
        if largest / unit < _MAX_ENTRY + 1
        and all(abs(level / unit - round(level / unit)) < 1e-4 for level in table)
    )
    packed.unit = next(exact, largest / _MAX_ENTRY)
    # The kernels look codes up in each 16 bytes of a vector, however few levels there are.
    entries = [round(level / packed.unit) for level in table] + [0] * (16 - len(table))
    packed.dtype = next(
        kind for kind, zero in _TABLE_ZEROS.items() if max(map(abs, entries)) < zero
    )
    stored = [entry + _TABLE_ZEROS[packed.dtype] for entry in entries]
    digits = bytes([entry % 128 for entry in stored] * 4 + [entry // 128 for entry in stored] * 4)
    ctypes.memmove(packed.digits, digits, len(digits))
