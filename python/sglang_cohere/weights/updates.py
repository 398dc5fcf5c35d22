"""Checks new weights for a running model, before any of them is loaded."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sglang_cohere.cpu.matrices.checkpoint_matrix import Weights
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.names import EMBEDDING, HEAD, Shapes, checkpoint_shapes
from sglang_cohere.weights.tensor_checks import check_complete, check_plain, check_tied, is_inert

_KV_SCALES = ("k_scale", "v_scale", "kv_scale")


def check_update(
    tensors: Mapping[str, Weights],
    spec: ModelSpec,
    dtype: torch.dtype,
    quantised: Shapes | None = None,
    *,
    whole: bool = False,
) -> None:
    """`quantised` has the shapes of the served checkpoint, if that is quantised.

    Every rank checks all tensors, and not only its share, so that all take the update or none.
    """
    shapes = quantised or checkpoint_shapes(spec)
    if whole:
        check_complete(
            "The update",
            {name for name in shapes if name != HEAD or not spec.tied_head} - tensors.keys(),
        )
    for name, tensor in tensors.items():
        shape = shapes.get(EMBEDDING if name == HEAD and spec.tied_head else name)
        if shape is None:
            if not is_inert(name, tensor) and not name.endswith(_KV_SCALES):
                raise CheckpointError(
                    f"The update holds {name}, for which this model has no place."
                )
        elif not quantised:
            check_plain(name, tensor, shape)
        elif whole and tensor.shape != shape:
            raise CheckpointError(f"{name} has shape {tuple(tensor.shape)}, but {shape} is served.")
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel():
            # Scales keep their own dtype.
            _check_finite(name, tensor, dtype if shape and not quantised else tensor.dtype)
    if spec.tied_head:
        check_tied(tensors)


def _check_finite(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.itemsize == 1:  # PyTorch finds no extremes of FP8.
        is_finite = not tensor.isnan().any()
    else:  # The extremes show a NaN too, and need no second tensor.
        is_finite = all(end.to(dtype).isfinite() for end in tensor.aminmax())
    if not is_finite:
        raise CheckpointError(f"The update's {name} holds a number that is not finite in {dtype}.")
