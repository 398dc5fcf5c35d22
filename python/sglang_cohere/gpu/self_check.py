"""Runs each kernel once at a model's own shapes, beside its reference."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_cohere.gpu import reference
from sglang_cohere.gpu.heads import prepare_heads
from sglang_cohere.gpu.norm import add_norm
from sglang_cohere.gpu.product import multiply, product_pays
from sglang_cohere.gpu.routing import route_by_sigmoid
from sglang_cohere.spec import ModelSpec

_TOKENS = 3


class RankSizes(NamedTuple):
    heads: int
    kv_heads: int


def find_mismatch(spec: ModelSpec, sizes: RankSizes, dtype: torch.dtype, device: str) -> str | None:
    """Says which kernel is wrong or does not run on this device, if any."""
    try:
        for name, found, expected in _results(spec, sizes, dtype, device):
            error = (found.float() - expected.float()).abs().max()
            if not error <= tolerance(dtype) * expected.abs().max():
                return f"{name} is off by {error:.3g}"
    except Exception as error:  # Triton's compilers and drivers raise errors of many types.
        return f"{type(error).__name__}: {error}"
    return None


def tolerance(dtype: torch.dtype) -> float:
    """The error allowed, as a share of the largest value: two roundings, or a long sum's."""
    return max(2 * torch.finfo(dtype).eps, 1e-5)


def _results(
    spec: ModelSpec, sizes: RankSizes, dtype: torch.dtype, device: str
) -> Iterator[tuple[str, Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        # The mean is not zero, so that a norm that leaves it in shows.
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (values + 0.5).to(device, dtype)

    hidden = spec.hidden_size
    dim = spec.head_dim
    for update in (None, draw(_TOKENS, hidden)):
        inputs = draw(_TOKENS, hidden), update, draw(hidden), spec.norm
        both = torch.cat(add_norm(*inputs)), torch.cat(reference.add_norm(*inputs))
        yield "the norm", *both

    heads = sizes.heads, sizes.kv_heads
    widths = [heads[0] * dim, heads[1] * dim, heads[1] * dim]
    projected = draw(_TOKENS, sum(widths))
    table = draw(_TOKENS, dim).float()
    weights = (draw(heads[0], dim), draw(heads[1], dim)) if spec.qk_norm else None
    positions = torch.arange(_TOKENS, device=device).flip(0)

    def prepared(prepare: Callable[..., Any]) -> Tensor:
        parts = (copy := projected.clone()).split(widths, dim=1)
        return torch.cat([prepare(*parts, dim, weights, spec.norm, table, positions), copy], dim=1)

    yield "the rotary embedding", prepared(prepare_heads), prepared(reference.prepare_heads)
    if product_pays(dtype, device):
        for tokens in (1, _TOKENS):
            factors = draw(tokens, hidden), draw(dim, hidden) - 0.5
            yield "the product", multiply(*factors), reference.multiply(*factors)

    if spec.experts:
        routing = draw(_TOKENS, spec.experts.count), spec.experts.active
        shares, chosen = zip(
            route_by_sigmoid(*routing), reference.route_by_sigmoid(*routing), strict=True
        )
        yield "the experts' weights", shares[0], shares[1]
        yield "the choice of experts", (chosen[0] == chosen[1]).float(), torch.ones_like(shares[0])
