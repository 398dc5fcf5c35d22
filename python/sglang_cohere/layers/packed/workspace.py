"""Activations that all joined blocks share, because fresh pages would cost a few percent."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_cohere.cpu.abi import size_class
from sglang_cohere.cpu.matrices.storage import Storage
from sglang_cohere.cpu.memory import huge_zeros
from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.shards import Shard


class Activations(NamedTuple):
    x: Tensor
    """The residual."""
    positions: Tensor
    """[token, axis]"""
    qkv: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    joined: Tensor
    attended: Tensor
    """Attention's result, in the left columns of `joined`."""
    mlp: Tensor
    """SwiGLU's result, in the right columns of `joined`."""
    gate_up: Tensor
    """Used only with LoRA. Otherwise the product applies SwiGLU itself."""
    gate: Tensor
    up: Tensor
    size_class: int

    def for_mlp(self, width: int) -> "Activations":
        """These views narrowed to one layer's MLP. An MoE model's layers differ in that width."""
        spare = self.mlp.shape[1] - width
        gate_up = self.gate_up[:, : 2 * width]
        return self._replace(
            joined=self.joined[:, : self.joined.shape[1] - spare] if width else self.attended,
            mlp=self.mlp[:, :width],
            gate_up=gate_up,
            gate=gate_up[:, :width],
            up=gate_up[:, width:],
        )


class Workspace:
    def __init__(self, spec: ModelSpec, shard: Shard, storage: Storage) -> None:
        queries = len(shard.heads) * spec.head_dim
        keys = len(shard.kv_heads) * spec.head_dim
        self.storage = storage
        self.mlp_start = storage.aligned(queries)
        self._max_mlp_width = len(shard.share(max(map(spec.mlp_width, range(len(spec.layers))))))
        self._widths = [spec.hidden_size, queries, keys, keys]
        self._axes = 3 if spec.rotary_sections else 1
        # float16 would overflow on large activations.
        self._joined_dtype = torch.bfloat16 if storage.dtype == torch.bfloat16 else torch.float32
        self.release()

    def release(self) -> None:
        """Gives the memory back once no view of it is left."""
        self._reserve(1)
        self._current = self.views(1)

    def holding(self, x: Tensor, positions: Tensor) -> Activations:
        """Views that hold these values. They stay the same for the same number of tokens."""
        work = self._current
        if x is not work.x:
            if len(x) != len(work.x):
                if len(x) > len(self._x):
                    self._reserve(2 * len(x))  # Pages that stay untouched take no memory.
                work = self._kept.get(size_class(len(x)), work)
                if len(x) != len(work.x):
                    work = self._kept[size_class(len(x))] = self.views(len(x))
                self._current = work
            work.x.copy_(x)
            work.positions.T.copy_(positions)
        return work

    def views(self, tokens: int) -> Activations:
        qkv = self._qkv[:tokens]
        joined = self._joined[:tokens]
        gate_up = self._gate_up[:tokens]
        q, k, v = qkv.split(self._widths[1:], dim=1)
        attended = joined[:, : q.shape[1]]
        mlp = joined[:, self.mlp_start :]
        x = self._x[:tokens]
        positions = self._positions[:tokens]
        (gate, up) = gate_up.tensor_split(2, 1)
        size = size_class(tokens)
        return Activations(
            x, positions, qkv, q, k, v, joined, attended, mlp, gate_up, gate, up, size
        )

    def _reserve(self, tokens: int) -> None:
        self._kept: dict[int, Activations] = {}
        self._x = huge_zeros((tokens, self._widths[0]), torch.float32)
        self._positions = huge_zeros((tokens, self._axes), torch.int64)
        self._qkv = huge_zeros((tokens, sum(self._widths[1:])), torch.float32)
        self._joined = huge_zeros(
            (tokens, self.mlp_start + self._max_mlp_width), self._joined_dtype
        )
        self._gate_up = huge_zeros((tokens, 2 * self._max_mlp_width), torch.float32)


_workspaces: "weakref.WeakKeyDictionary[Runtime, Workspace]" = weakref.WeakKeyDictionary()


def shared_workspace(runtime: Runtime) -> Workspace:
    """The one workspace of a model's blocks."""
    if runtime not in _workspaces:
        assert runtime.packed
        _workspaces[runtime] = Workspace(runtime.stage.spec, runtime.shard, runtime.packed)
    return _workspaces[runtime]
