"""Weight matrices in the panel layout of csrc/formats.h."""

import ctypes
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sglang_cohere.cpu import abi
from sglang_cohere.cpu.abi import Epilogue
from sglang_cohere.cpu.calls import Step, bind_call
from sglang_cohere.cpu.memory import huge_zeros
from sglang_cohere.cpu.norm import Norm, describe_norm

# These mirror kPanelWidth and kSectionPanels in csrc/.
PANEL_WIDTH = 16
SECTION_PANELS = 4
# Bounds the copy that a change of dtype needs while loading.
_ROWS_AT_ONCE = 64 * PANEL_WIDTH

# Tensors and plain values, which `torch.load` reads without running any code.
Snapshot = dict[str, Any]


@dataclass(frozen=True)
class Part:
    """A run of a matrix's outputs. With SwiGLU each has two rows of weights: gate and up."""

    outputs: int
    epilogue: Epilogue = Epilogue.STORE
    bias: Tensor | None = None
    """A float32 value to add to each output."""

    def bias_address(self) -> int | None:
        if self.bias is None:
            return None
        return abi.rows_of(self.bias[None], 1, self.outputs, {torch.float32: 0}).data

    @property
    def halves(self) -> int:
        return 2 if self.epilogue == Epilogue.SWIGLU else 1

    @property
    def panels(self) -> int:
        used = self.halves * ceil_div(self.outputs, PANEL_WIDTH)
        return ceil_div(used, SECTION_PANELS) * SECTION_PANELS


class PackedMatrix(nn.Module):
    """Named parts that read the same input, stacked into one matrix."""

    def __init__(
        self, library: abi.Library, inputs: int, parts: Mapping[str, Part], dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.library = library
        self.inputs = inputs
        self.parts = dict(parts)
        self.first_panels = {}
        self.panels = 0
        for name, part in parts.items():
            self.first_panels[name] = self.panels
            self.panels += part.panels
        steps, cell = self._steps_and_cell(dtype)
        weight = huge_zeros((self.panels, steps, PANEL_WIDTH, cell), dtype)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.weight.is_packed = True  # type: ignore[attr-defined]

    def write(self, rows: Tensor, name: str, *, half: int = 0, first_input: int = 0) -> None:
        """Packs [output, input] weights into a part, or into its gate (0) or up (1) half."""
        self._pack(rows, name, half, first_input, abi.Feedback())

    def read(self, outputs: Tensor) -> Tensor:
        """The weight rows of the given outputs, counted from the first part's start."""
        count = outputs.numel()
        outputs = outputs.long().contiguous()
        rows = torch.empty(count, self.inputs, dtype=torch.float32)
        indices = abi.address_of_indices(outputs, count)
        limit = self.panels * PANEL_WIDTH
        self.library.call("sc_unpack", self._described, limit, indices, abi.rows_of(rows))
        return rows

    def read_part(
        self, name: str, count: int, half: int = 0, inputs: range | None = None
    ) -> Tensor:
        """The first rows of what `write` has packed."""
        part = self.parts[name]
        rows = torch.arange(min(count, part.outputs))
        panels = self.first_panels[name] + rows // PANEL_WIDTH * part.halves + half
        found = self.read(panels * PANEL_WIDTH + rows % PANEL_WIDTH)
        return found if inputs is None else found[:, inputs.start : inputs.stop]

    def multiply(self, x: Tensor, into: Mapping[str, Tensor], norm: Norm | None = None) -> None:
        """Computes the named parts of norm(x) times the matrix, as one product."""
        self.bind(x, into, norm)()

    def bind(self, x: Tensor, into: Mapping[str, Tensor], norm: Norm | None = None) -> Step:
        """`multiply` with its arguments checked once, to run any number of times."""
        described = abi.rows_of(x, None, self.inputs)
        sections = (abi.Section * len(into))()
        for index, (name, out) in enumerate(into.items()):
            part = self.parts[name]
            rows = abi.rows_of(out, described.rows, part.outputs)
            sections[index] = abi.Section(
                rows, self.first_panels[name], part.epilogue, part.bias_address()
            )
        normalise = describe_norm(norm, 1, self.inputs)
        matrix = ctypes.pointer(self._described)
        arguments = abi.Multiplication(described, normalise, matrix, sections, len(into))
        return bind_call(self.library, abi.Kernel.MULTIPLY, arguments, keep=(x, into, norm, self))

    def pieces(self) -> list["PackedMatrix"]:
        return [self]

    def snapshot(self) -> Snapshot:
        """All that the writes have made. No tensor is copied."""
        return {"inputs": self.inputs, "weight": self.weight.data}

    def restore(self, snapshot: Snapshot) -> None:
        """Uses the snapshot's tensors where they lie. Calls that were bound before are void."""
        self.weight.data = snapshot["weight"]
        vars(self).pop("_described", None)

    @property
    def alignment(self) -> int:
        """A write begins at a multiple of this many inputs."""
        return 2

    @functools.cached_property
    def _described(self) -> abi.Packed:
        """The matrix as the kernels' C structure, which is needed at every step."""
        return self.describe()

    def _pack(
        self, rows: Tensor, name: str, half: int, first_input: int, feedback: abi.Feedback
    ) -> None:
        self._check_fit(rows, name, half, first_input)
        halves = self.parts[name].halves
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            chunk = self._as_source(rows[first : first + _ROWS_AT_ONCE])
            panel = self.first_panels[name] + first // PANEL_WIDTH * halves + half
            source = abi.rows_of(chunk)
            self.library.call(
                "sc_pack", source, self.describe(), feedback, panel, halves, first_input
            )

    def _steps_and_cell(self, dtype: torch.dtype) -> tuple[int, int]:
        step_inputs = 2 if dtype == torch.bfloat16 else 1
        return ceil_div(self.inputs, step_inputs), step_inputs

    def _check_fit(self, rows: Tensor, name: str, half: int, first_input: int) -> None:
        part = self.parts[name]
        fits = len(rows) <= part.outputs and 0 <= first_input <= self.inputs - rows.shape[1]
        if not fits or first_input % self.alignment or not 0 <= half < part.halves:
            raise ValueError(f"{tuple(rows.shape)} at input {first_input} does not fit {name}.")

    def _as_source(self, rows: Tensor) -> Tensor:
        return rows.to(self.weight.dtype).contiguous()

    def describe(self) -> abi.Packed:
        weight = self.weight
        return abi.Packed(
            weight.data_ptr(), weight.stride(0) * weight.itemsize, abi.DTYPES[weight.dtype]
        )


def ceil_div(value: int, unit: int) -> int:
    return -(-value // unit)
