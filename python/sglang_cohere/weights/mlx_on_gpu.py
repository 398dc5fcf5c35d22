"""Presents an MLX checkpoint to SGLang's GPU methods: 4 bits as AWQ, and 8 bits as GPTQ.

MLX picks each bias so that one code stands for zero, and that code is AWQ's zero point. SGLang has
no zero points at 8 bits, so those groups are rounded again around zero.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from sglang_cohere.cpu.matrices.checkpoint_matrix import CodedRows, QuantisedMatrix, Weights
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.formats.awq import FIELD_SHIFTS
from sglang_cohere.weights.formats.reader import is_projection

logger = logging.getLogger(__name__)


def gpu_settings(mlx: Mapping[str, Any]) -> dict[str, Any]:
    bits = mlx.get("bits")
    group = mlx.get("group_size")
    own = [rule for name, rule in mlx.items() if is_projection(name) and isinstance(rule, dict)]
    mixed = any((rule.get("bits"), rule.get("group_size")) != (bits, group) for rule in own)
    if bits not in (4, 8) or mixed or mlx.get("mode", "affine") != "affine":
        raise CheckpointError(
            "On a GPU, an MLX checkpoint must be affine, with 4 or 8 bits and one group size in "
            "all layers."
        )
    if bits == 8:
        return {
            "quant_method": "gptq",
            "bits": 8,
            "group_size": group,
            "sym": True,
            "desc_act": False,
        }
    return {"quant_method": "awq", "bits": bits, "group_size": group, "zero_point": True}


def for_gpu(
    weights: Iterable[tuple[str, Weights]], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yields AWQ's or GPTQ's tensors. Neither has an embedding, so that is expanded to `dtype`."""
    worst = 0.0
    for name, matrix in weights:
        module = name.removesuffix(".weight")
        if not isinstance(matrix, QuantisedMatrix):
            yield name, matrix
        elif not is_projection(module):
            yield name, matrix.dequantise(dtype)
        else:
            bits = matrix.coding.bits
            chunks = [_with_zero_points(chunk, bits) for chunk in matrix.chunks()]
            codes, zeros, scales, moves = map(torch.cat, zip(*chunks, strict=True))
            worst = max(worst, float(moves.max()))
            yield f"{module}.scales", scales.T.contiguous()
            if bits == 4:
                yield f"{module}.qweight", _pack_awq(codes)
                yield f"{module}.qzeros", _pack_awq(zeros)
            else:
                yield f"{module}.qweight", codes.view(torch.int32).T.contiguous()
                yield f"{module}.qzeros", (zeros - 1).T.contiguous().view(torch.int32)
    logger.warning(
        "sglang-cohere runs this MLX checkpoint through SGLang's AWQ or GPTQ kernels. That moved a "
        "weight by at most %.2f of a step, and the embedding and the head take 16 bits.",
        worst,
    )


def _with_zero_points(rows: CodedRows, bits: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Codes, zero points and scales, and how many steps each row's weights moved at most."""
    (scale,) = rows.scales
    (bias,) = rows.offsets
    top = 2**bits - 1
    scales = scale.values.float()
    weights = rows.codes.unflatten(1, (-1, scale.span)) * scales[..., None] + bias.values[..., None]
    low = weights.amin(2).clamp(max=0)
    high = weights.amax(2).clamp(min=0)
    if bits == 8:
        scales = (torch.maximum(-low, high) / 127).to(scale.values.dtype)
        zeros = torch.full_like(low, 128)
    else:
        zeros = (-bias.values / scales).nan_to_num(0).round()
        # A group of one sign has no code for zero, so it is rounded again over a range that has.
        inside = (zeros >= 0) & (zeros <= top)
        scales = scales.where(inside, (high - low) / top).to(scale.values.dtype)
        zeros = zeros.where(inside, (-low / scales).nan_to_num(0).round()).clamp(0, top)
    exact = (weights / scales[..., None]).nan_to_num(0, 0, 0) + zeros[..., None]
    codes = exact.round().clamp(0, top)
    moves = (exact - codes).abs().amax((1, 2))
    return codes.to(torch.uint8).flatten(1), zeros.to(torch.uint8), scales, moves


def _pack_awq(codes: Tensor) -> Tensor:
    fields = codes.unflatten(0, (-1, 8)).int() << FIELD_SHIFTS[:, None]
    return fields.sum(1, dtype=torch.int32).T.contiguous()
