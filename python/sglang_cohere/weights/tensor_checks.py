"""What a checkpoint's tensors must be like, and which of them mean nothing."""

from collections.abc import Collection

import torch
from torch import Tensor

from sglang_cohere.cpu.matrices.quantised import Weights
from sglang_cohere.weights.errors import CheckpointError

# These scales are for rounding activations. A layer that has no place for them does not round.
_ACTIVATION_LEAVES = {"input_scale", "input_global_scale", "q_scale", "prob_scale"}
_ZERO_LEAVES = ("bias", "zero_point")
PLAIN_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_NAMES_SHOWN = 8


def is_inert(name: str, tensor: Weights) -> bool:
    """Whether an exporter's leftover cannot change any result."""
    if not isinstance(tensor, Tensor) or "pre_quant_scale" in name:
        return False
    if name.endswith(_ZERO_LEAVES):
        return not tensor.float().any()
    is_calibration = "_quantizer." in name or name.rpartition(".")[2] in _ACTIVATION_LEAVES
    return is_calibration or name.endswith("rotary_emb.inv_freq")


def check_plain(name: str, tensor: Weights, shape: tuple[int, ...]) -> None:
    if isinstance(tensor, Tensor) and tensor.dtype not in PLAIN_DTYPES:
        raise CheckpointError(
            f"{name} is stored as {tensor.dtype}, but config.json names no quantisation for it."
        )
    if tensor.shape != shape:
        raise CheckpointError(
            f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}."
        )


def check_complete(subject: str, missing: Collection[str]) -> None:
    if missing:
        names = sorted(missing)
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        raise CheckpointError(
            f"{subject} lacks {', '.join(names[:_NAMES_SHOWN])}{more}. "
            "Download it again, or check that config.json belongs to it."
        )
