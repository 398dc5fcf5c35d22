"""Moves a checkpoint's codes and scales into the kernels' layouts, and changes no value."""

import dataclasses
import functools
import logging
import math

import torch
from torch import Tensor

from sglang_cohere.cpu import abi
from sglang_cohere.cpu.matrices.checkpoint_matrix import CodedRows, Factor, QuantisedMatrix
from sglang_cohere.cpu.matrices.coded import CodedMatrix, FactorTable, groups_for
from sglang_cohere.cpu.matrices.compact import matrix_class
from sglang_cohere.cpu.matrices.packed import Part

logger = logging.getLogger(__name__)

# A matrix that repacking makes larger by more than this factor is logged.
_NOTABLY_WIDER = 1.1
# What a group costs in scales and in time, as bits of weights.
_GROUP_COST_BITS = 48


def repack(library: abi.Library, source: QuantisedMatrix, name: str, part: Part) -> CodedMatrix:
    """Raises FloatingPointError for a weight or a scale that is not finite."""
    sample = next(source[:1].chunks())
    inputs = source.shape[1]
    coding = source.coding
    kind = matrix_class(coding)
    bits = min(bits for bits in abi.INTEGER_DTYPES if bits >= coding.bits)
    shift = 0
    if bits > coding.bits and kind is CodedMatrix:
        shift = 0 if sample.offsets else 2 ** (bits - 1) - coding.zero
        coding = dataclasses.replace(coding, bits=bits, zero=coding.zero + shift)

    positions = source.column_positions()
    span = math.gcd(*(factor.span for factor in _factors(sample)))
    group, sources = _arrange(positions // span, bits, groups_for(coding))
    in_order = torch.equal(sources[:inputs], torch.arange(inputs))
    matrix = kind(library, inputs, {name: part}, coding, group, None if in_order else sources)
    picks = _add_tables(matrix, sample, positions[sources[::group]])

    first = 0
    gather = sources.clamp(max=inputs - 1).numpy()  # NumPy gathers bytes faster.
    for chunk in source.chunks():
        _check_finite(chunk, coding.is_fp8)
        codes = chunk.codes if in_order else torch.from_numpy(chunk.codes.numpy().take(gather, 1))
        matrix.write_codes(first, codes + shift if shift else codes)
        for factor, (table, columns) in zip(_factors(chunk), picks, strict=True):
            table.write(first, factor.values.index_select(1, columns))
        first += len(codes)

    held = 8 * matrix.nbytes / (matrix.panels * 16 * inputs)
    if held > _NOTABLY_WIDER * source.bits_per_weight:
        _log_widening(source.label, round(source.bits_per_weight, 1), round(held, 1))
    return matrix


def _factors(rows: CodedRows) -> list[Factor]:
    """The distinct factors. With zero points, the scale is also a factor of the offset."""
    return list({id(factor): factor for factor in rows.scales + rows.offsets}.values())


def _arrange(groups: Tensor, bits: int, sizes: tuple[int, ...]) -> tuple[int, Tensor]:
    """Sorts the inputs by their group, and pads each group to whole groups of the kernel's.

    That covers activation order, any group size, and a rank whose share cuts through a group.
    Returns the kernel's group size and the input in each place, which is one past the last in
    the padding.
    """
    ordered, order = groups.sort(stable=True)
    counts = ordered.unique_consecutive(return_counts=True)[1]
    padding = {size: -counts % size for size in sizes}
    widths = {size: len(groups) + int(padding[size].sum()) for size in sizes}
    size = min(sizes, key=lambda size: widths[size] * (bits + _GROUP_COST_BITS / size))
    gaps = (padding[size].cumsum(0) - padding[size]).repeat_interleave(counts)
    sources = torch.full((widths[size],), len(groups))
    sources[torch.arange(len(groups)) + gaps] = order
    return size, sources


def _add_tables(
    matrix: CodedMatrix, sample: CodedRows, group_positions: Tensor
) -> list[tuple[FactorTable, Tensor]]:
    """Each factor's table, as coarse as it can be, and the columns of the factor that fill it."""
    picks = {}
    for factor in _factors(sample):
        columns = group_positions // factor.span
        span = matrix.group
        while len(columns) > 1 and torch.equal(columns[:-1:2], columns[1::2]):
            columns = columns[::2]
            span = 2 * span
        picks[id(factor)] = matrix.new_table(factor.values.dtype, span, factor.nibbles), columns
    matrix.scales = [picks[id(factor)][0] for factor in sample.scales]
    matrix.offsets = [picks[id(factor)][0] for factor in sample.offsets]
    return list(picks.values())


def _check_finite(rows: CodedRows, is_fp8: bool) -> None:
    if is_fp8 and (rows.codes | 0x80).max() == 0xFF:
        raise FloatingPointError("a weight is not a number")
    if not all(factor.values.float().isfinite().all() for factor in _factors(rows)):
        raise FloatingPointError("a scale is not finite")


@functools.cache
def _log_widening(label: str, stored: float, held: float) -> None:
    logger.warning(
        "sglang-cohere: no CPU layout fits some %s matrices, so they are widened without loss "
        "from %s to %s bits a weight.",
        label,
        stored,
        held,
    )
