"""What each kernel computes, in slow and plain PyTorch. These define the kernels."""

import torch
from torch import Tensor

from sglang_cohere.cpu.abi import Epilogue
from sglang_cohere.cpu.attention import PagedBatch
from sglang_cohere.cpu.norm import Norm
from sglang_cohere.spec import ExpertsSpec


def normalise(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x.double()
    runs = x.double().unflatten(1, tuple(norm.weight.shape))
    if norm.subtract_mean:
        runs = runs - runs.mean(-1, keepdim=True)
    return (runs / (runs.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.weight).flatten(
        1
    )


def multiply(x: Tensor, weights: list[Tensor], epilogue: Epilogue, before: Tensor) -> Tensor:
    """One part of a product. `weights` is one matrix, or gate and up."""
    products = [x.double() @ weight.double().T for weight in weights]
    if epilogue == Epilogue.SWIGLU:
        return torch.nn.functional.silu(products[0]) * products[1]
    if epilogue == Epilogue.GATE:
        return torch.nn.functional.silu(before.double()) * products[0]
    if epilogue == Epilogue.GELU:
        return torch.nn.functional.gelu(products[0], approximate="tanh")
    return products[0] + before if epilogue == Epilogue.ADD else products[0]


def run_experts(
    x: Tensor, router: Tensor, experts: list[tuple[Tensor, ...] | None], spec: ExpertsSpec
) -> Tensor:
    """Each expert is its gate, up and down, or None where another rank holds it."""
    scores, chosen = (x.double() @ router.double().T).topk(spec.active)
    weights = scores.sigmoid() if spec.sigmoid else scores.softmax(1)
    if spec.normalise:
        weights = weights / weights.sum(1, keepdim=True)
    total = torch.zeros_like(x, dtype=torch.float64)
    for index, expert in enumerate(experts):
        if expert:
            hidden = multiply(x, list(expert[:2]), Epilogue.SWIGLU, total)
            total += (
                (weights * (chosen == index)).sum(1, keepdim=True) * hidden @ expert[2].double().T
            )
    return spec.scale * total


def rotate(x: Tensor, table: Tensor, positions: Tensor) -> Tensor:
    cos, sin = table[positions, None].double().chunk(2, dim=-1)
    even, odd = x.double().unflatten(1, (-1, cos.shape[-1], 2)).unbind(-1)
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), dim=-1).flatten(1)


def rotate_by_axes(x: Tensor, table: Tensor, positions: Tensor, axes: list[int]) -> Tensor:
    """`positions` is [token, axis], and a pair lies half a head apart."""
    cos, sin = table.gather(0, positions[:, axes * 2])[:, None].double().chunk(2, dim=-1)
    first, second = x.double().unflatten(1, (-1, 2, len(axes))).unbind(2)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).flatten(1)


def attend(
    batch: PagedBatch, queries: Tensor, cache: tuple[Tensor, Tensor], head_dim: int, scale: float
) -> Tensor:
    """Attention over a cache that already holds the new keys and values."""
    results = []
    for slots, rows in zip(
        batch.slots.split(batch.keys), queries.split(batch.queries), strict=True
    ):
        q = rows.double().unflatten(1, (-1, head_dim))
        k, v = (half[slots].double().unflatten(1, (-1, head_dim)) for half in cache)
        k, v = (half.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for half in (k, v))
        distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        seen = (distance >= 0) & (distance <= (len(k) if batch.window is None else batch.window))
        seen |= batch.both_ways
        scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(~seen, -torch.inf) * scale
        results.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1))
    return torch.cat(results)


def read_int8_cache(cache: Tensor, head_dim: int) -> Tensor:
    """The lowest bits of a head's first 16 codes are its bfloat16 scale."""
    codes = cache.unflatten(-1, (-1, head_dim))
    bits = ((codes[..., :16].int() & 1) << torch.arange(16)).sum(-1, keepdim=True)
    return (codes * bits.short().view(torch.bfloat16).float()).flatten(-2)


def rotate_groups(x: Tensor, group: int) -> Tensor:
    """The Hadamard transform of each group of inputs, after padding to whole groups."""
    hadamard = torch.ones(1, 1)
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    while len(hadamard) < group:
        hadamard = torch.kron(pair, hadamard)
    return (_in_groups(x, group) @ hadamard.double()).flatten(1)


def round_inputs(x: Tensor, run: int) -> Tensor:
    """What an integer product makes of its inputs."""
    runs = _in_groups(x, run)
    steps = runs.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((runs / steps).round() * steps).flatten(1)


def sampling_distribution(probabilities: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    ordered, ids = probabilities.double().sort(descending=True, stable=True)
    kept = (torch.arange(len(ids)) < top_k) & (ordered.cumsum(0) - ordered <= top_p)
    ordered = ordered * (kept & (ordered >= ordered[0] * min_p))
    return torch.zeros_like(ordered).scatter(0, ids, ordered / ordered.sum())


def _in_groups(x: Tensor, group: int) -> Tensor:
    padded = torch.nn.functional.pad(x.double(), (0, -x.shape[1] % group))
    return padded.unflatten(1, (-1, group))
