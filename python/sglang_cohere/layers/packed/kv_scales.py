"""The scales of an FP8 KV cache, where none of SGLang's methods provides for them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def accept_kv_scales(attention: Any, void_calls: Callable[[], None]) -> None:
    """Gives a RadixAttention the parameters that the loader fills, and the numbers it reads."""
    for name in ("k_scale", "v_scale"):
        scale = nn.Parameter(torch.ones((), dtype=torch.float32), requires_grad=False)
        loader = functools.partial(_load, attention, name, void_calls)
        scale.weight_loader = loader  # type: ignore[attr-defined]
        setattr(attention, name, scale)


def _load(
    attention: Any, name: str, void_calls: Callable[[], None], scale: nn.Parameter, stored: Tensor
) -> None:
    # Of one scale per head, the largest covers every head's range.
    value = float(stored.max())
    if not 0 < value < math.inf:
        raise FloatingPointError(f"a KV-cache scale must be positive and finite, not {value}")
    scale.data.fill_(value)
    setattr(attention, f"{name}_float", value)
    void_calls()
