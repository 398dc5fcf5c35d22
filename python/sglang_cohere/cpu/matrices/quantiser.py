"""Rounds weights to 4, 5, 6 or 8 bits while they load."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_cohere.cpu import abi
from sglang_cohere.cpu.matrices.checkpoint_matrix import Coding
from sglang_cohere.cpu.matrices.coded import CodedMatrix
from sglang_cohere.cpu.matrices.feedback import Feedback, InputShape
from sglang_cohere.cpu.matrices.packed import Part, Snapshot

# A first token's activations can be a thousand times the others', so a token's weight is capped.
_MAX_TOKEN_WEIGHT = 16
# An input that the sample hardly used still counts for this share of its group's mean.
_MIN_INPUT_WEIGHT = 0.02


@dataclass(frozen=True)
class IntegerLayout:
    bits: int
    group: int

    @property
    def bits_per_weight(self) -> float:
        return self.bits + 16 / self.group


class _Write(NamedTuple):
    rows: Tensor
    name: str
    half: int
    first_input: int

    @property
    def span(self) -> tuple[int, int]:
        return self.first_input, self.rows.shape[1]


class QuantisingMatrix(CodedMatrix):
    """Rounds the weights that it is given, in the basis of csrc/rotation.h.

    With `calibrated`, writes wait until `balance` has seen some inputs.
    """

    def __init__(
        self,
        library: abi.Library,
        inputs: int,
        parts: Mapping[str, Part],
        layout: IntegerLayout,
        calibrated: bool = False,
    ) -> None:
        super().__init__(library, inputs, parts, Coding.symmetric(layout.bits), layout.group)
        self.scales = [self.new_table(torch.bfloat16, layout.group)]
        self.input_scales = torch.ones(self.width, dtype=torch.float32)
        self._waiting: list[_Write] | None = [] if calibrated else None
        # By the first input and the width of a write. Later updates are rounded with these too.
        self._shapes: dict[tuple[int, int], InputShape | None] = {}

    def write(self, rows: Tensor, name: str, *, half: int = 0, first_input: int = 0) -> None:
        write = _Write(rows, name, half, first_input)
        if self._waiting is None:
            self._round([write])
        else:
            self._waiting.append(write)

    @property
    def is_waiting(self) -> bool:
        return self._waiting is not None

    def balance(self, sample: Tensor) -> None:
        """Gives finer steps to the weights of large inputs, then writes what has waited.

        A group's error is the sum of (x c)^2 times the sum of (w / c)^2. For weights of one
        size, that is least where c is the inverse square root of x's size.
        """
        if self._waiting is None:
            raise RuntimeError("The weights were rounded already.")
        sample = sample.float().nan_to_num(0, 0, 0)
        sizes = sample.norm(dim=1, keepdim=True).clamp(min=1e-20)
        sample = sample / sizes.clamp(min=_MAX_TOKEN_WEIGHT * sizes.median())
        energy = torch.zeros_like(self.input_scales)
        energy[: self.inputs] = sample.square().sum(0)
        energy = energy.view(-1, self.group) + 1e-30
        share = energy / energy.mean(1, keepdim=True) + _MIN_INPUT_WEIGHT
        self.input_scales.copy_(share.flatten() ** -0.25)
        sample *= self.input_scales[: self.inputs]
        for first, width in {write.span for write in self._waiting}:
            rotated = _rotated(sample.narrow(1, first, width), self.group)
            self._shapes[first, width] = InputShape.of(rotated, self.group)
        waiting = self._waiting
        self._waiting = None
        self._round(waiting)

    def snapshot(self) -> Snapshot:
        shapes = {span: tuple(shape) for span, shape in self._shapes.items() if shape}
        return super().snapshot() | {"input_scales": self.input_scales, "shapes": shapes}

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        self.input_scales = snapshot["input_scales"]
        self._shapes = {span: InputShape(*shape) for span, shape in snapshot["shapes"].items()}
        self._waiting = None

    def _round(self, writes: list[_Write]) -> None:
        spans = {write.span for write in writes}
        plans = {span: Feedback(shape) for span in spans if (shape := self._shapes.get(span))}
        for write in writes:
            plan = plans.get(write.span)
            self._pack(*write, plan.described if plan else abi.Feedback())

    def _as_source(self, rows: Tensor) -> Tensor:
        readable = rows.dtype in abi.DTYPES and rows.stride(1) == 1
        return rows if readable else rows.float().contiguous()

    def describe(self) -> abi.Packed:
        described = super().describe()
        described.input_scales = self.input_scales.data_ptr()
        return described


def _rotated(sample: Tensor, group: int) -> Tensor:
    pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.float32)
    hadamard = functools.reduce(torch.kron, [pair] * (group.bit_length() - 1))
    padded = torch.nn.functional.pad(sample, (0, -sample.shape[1] % group))
    return (padded.unflatten(1, (-1, group)) @ hadamard).flatten(1)
