"""A layer's routed experts, which run in one call of csrc/experts.h."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sglang_cohere.cpu import abi
from sglang_cohere.cpu.abi import Epilogue
from sglang_cohere.cpu.calls import Step, bind_call
from sglang_cohere.cpu.matrices.checkpoint_matrix import Weights
from sglang_cohere.cpu.matrices.packed import Part
from sglang_cohere.cpu.matrices.storage import Storage
from sglang_cohere.cpu.norm import Norm, describe_norm
from sglang_cohere.spec import ExpertsSpec

# Calibration sends this many tokens through every expert. More would make loading slow.
_SAMPLE_TOKENS = 64


class PackedExpert(nn.Module):
    def __init__(self, storage: Storage, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_up_proj: Any = storage.matrix(hidden, {"mlp": Part(width, Epilogue.SWIGLU)})
        self.down_proj: Any = storage.matrix(width, {"x": Part(hidden)})

    def balance(self, sample: Tensor) -> None:
        self.gate_up_proj.balance(sample)
        hidden = torch.empty(
            len(sample), self.gate_up_proj.parts["mlp"].outputs, dtype=torch.float32
        )
        self.gate_up_proj.multiply(sample, {"mlp": hidden})
        self.down_proj.balance(hidden)

    def describe(self) -> abi.Expert:
        gate, *up = (piece.describe() for piece in self.gate_up_proj.pieces())
        (down,) = self.down_proj.pieces()
        return abi.Expert(gate, up[0] if up else abi.Packed(), down.describe())


class PackedExperts(nn.Module):
    """Holds the experts numbered in `held`, and of each the `columns` of its width."""

    def __init__(
        self,
        spec: ExpertsSpec,
        storage: Storage,
        hidden: int,
        held: range,
        columns: range,
        void_calls: Callable[[], None] = lambda: None,
    ) -> None:
        """`void_calls` is called when the tensors move, which voids the calls bound before."""
        super().__init__()
        self._spec = spec
        self._hidden = hidden
        self._columns = slice(columns.start, columns.stop)
        self._width = len(columns)
        self._void_calls = void_calls
        # Rounding the router would change which experts a token gets.
        exact = dataclasses.replace(storage, quantization=None)
        self.gate = exact.matrix(hidden, {"scores": Part(spec.count)})
        router: Any = self.gate
        router.weight.weight_loader = self._loader(lambda rows: router.write(rows, "scores"))
        router.weight.weight_reader = functools.partial(router.read_part, "scores")
        self.experts: Any = nn.ModuleDict({str(index): self._expert(storage) for index in held})

    def bind(
        self, x: Tensor, norm: Norm, keep_residual: bool = True, shared: Tensor | None = None
    ) -> Step:
        """A call that adds the experts' results for norm(x) to x, or else replaces x by them.

        It also gives the activations of the `shared` experts the layer's scale.
        """
        spec = self._spec
        (router,) = self.gate.pieces()
        arguments = abi.Experts(
            abi.rows_of(x, None, self._hidden, {torch.float32: abi.DTYPES[torch.float32]}),
            describe_norm(norm, 1, self._hidden),
            router.describe(),
            self._described,
            *(spec.count, spec.active, self._width),
            *(spec.sigmoid, spec.normalise, spec.scale, keep_residual),
            abi.Rows() if shared is None else abi.rows_of(shared, len(x)),
        )
        return bind_call(
            router.library, abi.Kernel.RUN_EXPERTS, arguments, keep=(x, norm, shared, self)
        )

    def balance(self, sample: Tensor) -> None:
        for expert in self.experts.values():
            expert.balance(sample[-_SAMPLE_TOKENS:])

    def forget_addresses(self) -> None:
        """Call this when the experts' tensors have moved."""
        vars(self).pop("_described", None)
        self._void_calls()

    def _expert(self, storage: Storage) -> PackedExpert:
        expert = PackedExpert(storage, self._hidden, self._width)
        mine = self._columns
        first = expert.gate_up_proj
        second = expert.down_proj
        first.weight.weight_loader = self._loader(
            lambda rows, half: first.write(rows[mine], "mlp", half=half)
        )
        second.weight.weight_loader = self._loader(lambda rows: second.write(rows[:, mine], "x"))
        first.weight.weight_reader = functools.partial(first.read_part, "mlp")
        second.weight.weight_reader = functools.partial(second.read_part, "x")
        return expert

    def _loader(self, write: Callable[..., None]) -> Callable[..., None]:
        def load(_: nn.Parameter, rows: Weights, *half: int) -> None:
            self.forget_addresses()
            write(rows, *half)

        return load

    @functools.cached_property
    def _described(self) -> "ctypes.Array[abi.Expert]":
        experts = (abi.Expert * self._spec.count)()
        for index, expert in self.experts.items():
            experts[int(index)] = expert.describe()
        return experts
