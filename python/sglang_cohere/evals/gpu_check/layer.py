"""One layer with random weights, in our form and in the plain one."""

import dataclasses

import torch
from torch import Tensor
from torch.nn import functional

from sglang_cohere.gpu.heads import prepare_heads
from sglang_cohere.gpu.join import join_swiglu
from sglang_cohere.gpu.norm import add_norm
from sglang_cohere.gpu.self_check import tolerance
from sglang_cohere.spec import NormSpec

_NORM = NormSpec(eps=1e-5, subtract_mean=True)


@dataclasses.dataclass(frozen=True)
class Shape:
    """One rank's share of a layer."""

    hidden: int
    heads: int
    kv_heads: int
    mlp: int
    head_dim: int = 128


class Layer:
    """Both forms on the same weights. Attention, the same in both, is left out: q stands for it."""

    def __init__(self, shape: Shape, tokens: int, dtype: torch.dtype, device: str) -> None:
        def draw(*size: int, scale: float = 1) -> Tensor:
            return torch.randn(size, device=device).mul_(scale).to(dtype)

        self._dim = shape.head_dim
        queries = shape.heads * shape.head_dim
        self._widths = [queries, *[shape.kv_heads * shape.head_dim] * 2, 2 * shape.mlp]
        self._x = draw(tokens, shape.hidden)
        self._update = draw(tokens, shape.hidden)
        self._weight = draw(shape.hidden)
        self._positions = torch.arange(tokens, device=device)
        self._table = draw(tokens, shape.head_dim).float()
        self._first = draw(sum(self._widths), shape.hidden, scale=shape.hidden**-0.5)
        self._second = draw(shape.hidden, queries + shape.mlp, scale=(queries + shape.mlp) ** -0.5)
        self._qkv, self._gate_up = self._first.split([sum(self._widths[:3]), 2 * shape.mlp])
        self._o, self._down = (w.contiguous() for w in self._second.split([queries, shape.mlp], 1))

    def ours(self) -> Tensor:
        _, normed = add_norm(self._x, self._update, self._weight, _NORM)
        q, k, _, gate_up = functional.linear(normed, self._first).split(self._widths, 1)
        self._rotate(q, k)
        return functional.linear(join_swiglu(q, gate_up), self._second)

    def plain(self) -> Tensor:
        """Four products. Rotary and SwiGLU are one kernel each, as they are in SGLang."""
        normed = functional.layer_norm(self._x + self._update, self._weight.shape, self._weight)
        q, k, _ = functional.linear(normed, self._qkv).split(self._widths[:3], 1)
        self._rotate(q, k)
        swiglu = join_swiglu(q[:, :0], functional.linear(normed, self._gate_up))
        return functional.linear(q, self._o) + functional.linear(swiglu, self._down)

    def forms_agree(self) -> bool:
        ours = self.ours().float()
        plain = self.plain().float()
        return bool((ours - plain).abs().max() <= 2 * tolerance(self._x.dtype) * plain.abs().max())

    def _rotate(self, q: Tensor, k: Tensor) -> None:
        prepare_heads(q, k, self._dim, None, _NORM, self._table, self._positions)
