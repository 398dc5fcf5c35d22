"""The per-head norm and the rotary embedding, in place."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from sglang_cohere.cpu import abi
from sglang_cohere.cpu.calls import Step, bind_call
from sglang_cohere.cpu.norm import Norm, describe_norm


def bind_heads(
    library: abi.Library,
    parts: Sequence[tuple[Tensor, Norm | None]],
    head_dim: int,
    table: Tensor | None,
    positions: Tensor,
    axes: Sequence[int] = (),
) -> Step:
    """A call that normalises, then rotates, each [token, heads x head_dim].

    `table` has [cos | sin] rows. With `axes`, a token has three positions, of which each pair takes
    one, and a pair lies half a head apart.
    """
    tokens = len(positions)
    if axes and (len(axes) != head_dim // 2 or not set(axes) <= {0, 1, 2}):
        raise ValueError(f"Each of a head's {head_dim // 2} pairs needs one of three axes.")
    described = (abi.Heads * len(parts))()
    for index, (values, norm) in enumerate(parts):
        heads = values.shape[1] // head_dim
        described[index] = abi.Heads(
            _float32_rows(values, tokens, heads * head_dim), describe_norm(norm, heads, head_dim)
        )
    arguments = abi.Preparation(
        described,
        len(parts),
        head_dim,
        abi.Rows() if table is None else _float32_rows(table, None, head_dim),
        abi.address_of_indices(positions, 3 * tokens if axes else tokens),
        bytes(axes) or None,
    )
    return bind_call(library, abi.Kernel.PREPARE_HEADS, arguments, keep=(parts, table, positions))


def normalise_rows(library: abi.Library, x: Tensor, norm: Norm) -> Tensor:
    """A normalised copy of float32 rows. PyTorch's RMS norm takes seven operations."""
    out = x.clone()
    width = out.shape[1]
    whole = abi.Heads(_float32_rows(out, None, width), describe_norm(norm, 1, width))
    arguments = abi.Preparation(ctypes.pointer(whole), 1, width)
    bind_call(library, abi.Kernel.PREPARE_HEADS, arguments, keep=None)()
    return out


def _float32_rows(tensor: Tensor, rows: int | None, columns: int) -> abi.Rows:
    if tensor.dtype != torch.float32:
        raise ValueError(f"Heads are prepared in float32, not {tensor.dtype}.")
    return abi.rows_of(tensor, rows, columns)
