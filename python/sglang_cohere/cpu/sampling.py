"""Draws tokens without sorting the vocabulary."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from sglang_cohere.cpu import abi

# A `Draw` holds its seed in a double.
_SEED_BITS = 53


def draw_tokens(
    library: abi.Library,
    probabilities: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    seeds: Tensor | None = None,
) -> Tensor:
    """One token per row. With no `seeds`, the randomness comes from PyTorch's generator."""
    rows = len(probabilities)
    probabilities = probabilities.float()
    if seeds is None:
        seeds = torch.randint(2**_SEED_BITS, (rows,))
    # The `Draw` structures of csrc/abi.h.
    draws = torch.stack([field.double().view(rows) for field in (top_k, top_p, min_p, seeds)], 1)
    tokens = torch.empty(rows, dtype=torch.int64)
    library.call("sc_sample", abi.rows_of(probabilities), draws.data_ptr(), tokens.data_ptr())
    return tokens


def draw_seeds(request_seeds: Sequence[int | None], positions: Tensor) -> Tensor:
    """A seeded request's draw depends on its seed and position alone. The others are random."""
    seeds = torch.randint(2**_SEED_BITS, (len(request_seeds),))
    for row, seed in enumerate(request_seeds):
        if seed is not None:
            digest = hashlib.sha256(f"{seed} {int(positions[row])}".encode()).digest()
            seeds[row] = int.from_bytes(digest) % 2**_SEED_BITS
    return seeds
