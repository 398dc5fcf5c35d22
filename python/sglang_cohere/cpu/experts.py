"""A layer's routed experts, which run in one call of csrc/experts.h."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sglang_cohere.cpu import abi
from sglang_cohere.cpu.abi import Epilogue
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
        self, spec: ExpertsSpec, storage: Storage, hidden: int, held: range, columns: range
    ) -> None:
        super().__init__()
        self._spec = spec
        self._hidden = hidden
        self._columns = slice(columns.start, columns.stop)
        self._width = len(columns)
        self._described: abi.Experts | None = None
        # Rounding the router would change which experts a token gets.
        exact = dataclasses.replace(storage, quantization=None)
        self.gate = exact.matrix(hidden, {"scores": Part(spec.count)})
        router: Any = self.gate
        router.weight.weight_loader = self._loader(lambda rows: router.write(rows, "scores"))
        router.weight.weight_reader = functools.partial(router.read_part, "scores")
        self.experts: Any = nn.ModuleDict({str(index): self._expert(storage) for index in held})

    def bind(self, x: Tensor, norm: Norm, keep_residual: bool = True) -> Callable[[], None]:
        """A call that adds the experts' results for norm(x) to x, or else replaces x by them."""
        rows = abi.rows_of(x, None, self._hidden, {torch.float32: abi.DTYPES[torch.float32]})
        normalise = describe_norm(norm, 1, self._hidden)
        library = self.gate.pieces()[0].library

        def run(_: object = (x, norm)) -> None:
            if self._described is None:
                self._described = self._describe()
            self._described.keep_residual = keep_residual
            library.call("sc_run_experts", rows, normalise, self._described)

        return run

    def balance(self, sample: Tensor) -> None:
        for expert in self.experts.values():
            expert.balance(sample[-_SAMPLE_TOKENS:])

    def forget_addresses(self) -> None:
        """Call this when the experts' tensors have moved."""
        self._described = None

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

    def _describe(self) -> abi.Experts:
        spec = self._spec
        experts = (abi.Expert * self._spec.count)()
        for index, expert in self.experts.items():
            experts[int(index)] = expert.describe()
        (router,) = self.gate.pieces()
        sizes = spec.count, spec.active, self._width
        return abi.Experts(
            router.describe(), experts, *sizes, spec.sigmoid, spec.normalise, spec.scale
        )
