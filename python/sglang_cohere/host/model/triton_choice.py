"""Decides whether this process runs our Triton kernels."""

import functools
import logging
import os

import torch

from sglang_cohere import settings
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.shards import Shard

logger = logging.getLogger(__name__)


@functools.cache
def uses_triton(spec: ModelSpec, shard: Shard, dtype: torch.dtype, device: str) -> bool:
    """True on a GPU or in Triton's interpreter, if the kernels pass their check there."""
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not settings.TRITON.is_on() or not (device == "cuda" or is_interpreted):
        return False
    from sglang_cohere.gpu.self_check import RankSizes, find_mismatch

    sizes = RankSizes(len(shard.heads), len(shard.kv_heads))
    if problem := find_mismatch(spec, sizes, dtype, device):
        logger.warning(
            "sglang-cohere: a Triton kernel failed its check on this device (%s). SGLang's own, "
            "slower operations serve instead. Please report this.",
            problem,
        )
    return problem is None
