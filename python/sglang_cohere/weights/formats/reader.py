"""What the readers share: their interface, and a checked view of one module's tensors."""

import abc
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from sglang_cohere.cpu.matrices.checkpoint_matrix import CodedRows, Coding, Factor, QuantisedMatrix
from sglang_cohere.weights.errors import CheckpointError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class Stored:
    """A module's tensors. A reader takes those it knows, and the rest stay in the checkpoint."""

    def __init__(self, tensors: dict[str, Tensor], module: str, shape: tuple[int, ...]) -> None:
        self._tensors = tensors
        self.module = module
        self._taken_bytes = 0
        self.outputs, self.inputs = shape

    def has(self, leaf: str) -> bool:
        return f"{self.module}.{leaf}" in self._tensors

    @property
    def is_plain(self) -> bool:
        weight = self._tensors.get(f"{self.module}.weight")
        return weight is not None and weight.dtype in FLOATS

    def take(self, leaf: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        """The tensor has one of the dtypes, and one of the shapes if any is given."""
        name = f"{self.module}.{leaf}"
        if name not in self._tensors:
            raise CheckpointError(f"it lacks {name}. Download it again.")
        tensor = self._tensors.pop(name)
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise CheckpointError(f"{name} is {tensor.dtype}, but its config implies {wanted}.")
        if shapes and tensor.shape not in shapes:
            raise CheckpointError(
                f"{name} has shape {tuple(tensor.shape)}, but its config implies {shapes[0]}."
            )
        self._taken_bytes += tensor.nbytes
        return tensor.cpu()

    def take_scalar(self, leaf: str) -> Factor:
        value = self.take(leaf, FLOATS, (), (1,), (1, 1))
        return Factor(value.reshape(1, 1).expand(self.outputs, 1), self.inputs)

    def take_group_positions(self, leaf: str, group: int) -> Tensor | None:
        """Activation order, which gives each input's group."""
        if not self.has(leaf):
            return None
        groups = self.take(leaf, (torch.int32, torch.int64), (self.inputs,)).long()
        if groups.min() < 0 or groups.max() >= self.groups(group):
            raise CheckpointError(f"{self.module}.{leaf} names groups that have no scale.")
        return groups * group

    def drop(self, *leaves: str) -> None:
        for leaf in leaves:
            self._tensors.pop(f"{self.module}.{leaf}", None)

    def groups(self, group: int) -> int:
        return math.ceil(self.inputs / group)

    def matrix(
        self,
        label: str,
        coding: Coding,
        unpack: Callable[[slice], CodedRows],
        positions: Tensor | None = None,
    ) -> QuantisedMatrix:
        bits = 8 * self._taken_bytes / (self.outputs * self.inputs)
        rows = range(self.outputs)
        columns = range(self.inputs)
        return QuantisedMatrix(label, coding, bits, unpack, rows, columns, positions)

    def matrix_with_zero_points(
        self,
        label: str,
        bits: int,
        codes: Callable[[slice], Tensor],
        scales: Factor,
        zeros: Tensor | None,
        positions: Tensor | None = None,
    ) -> QuantisedMatrix:
        """For weights that are `(code - zero) * scale`. With no zeros, each lies mid-range."""
        coding = Coding.symmetric(bits)
        steps = None
        if zeros is not None and (zeros != coding.zero).any():
            # Counted from one below the middle, every 8-bit zero point fits a signed byte.
            coding = Coding(bits, zero=coding.zero - 1)
            steps = (coding.zero - zeros.short()).to(torch.int8)

        def unpack(rows: slice) -> CodedRows:
            scale = cut(scales, rows)
            offsets = () if steps is None else (Factor(steps[rows], scale.span), scale)
            return CodedRows(codes(rows), (scale,), offsets)

        return self.matrix(label, coding, unpack, positions)


def cut(factor: Factor, rows: slice) -> Factor:
    return factor._replace(values=factor.values[rows])


class Reader(abc.ABC):
    """Reads one format. It is built for any variant, since a GPU may run more than a CPU does."""

    name: ClassVar[str]
    flags: ClassVar[tuple[str, ...]]
    """The values of --quantization that name this format."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings

    @abc.abstractmethod
    def check(self) -> None:
        """Raises CheckpointError for a variant that `read` does not know."""

    @abc.abstractmethod
    def scheme(self, module: str) -> Hashable | None:
        """Equal for modules that are quantised alike, and None for one that is left out."""

    @abc.abstractmethod
    def read(self, stored: Stored) -> QuantisedMatrix: ...

    def is_plain(self, stored: Stored) -> bool:
        return stored.is_plain

    def require(self, key: str, value: Any, *allowed: Any) -> None:
        if value not in allowed or isinstance(value, float):
            raise CheckpointError(
                f"{key} is {value!r}, but a CPU runs only {' or '.join(map(repr, allowed))}."
            )


def group_size(value: Any, inputs: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or (value < 1 and value != -1):
        raise CheckpointError(f"group_size is {value!r}; expected a positive number or -1.")
    return inputs if value == -1 else value


def is_projection(module: str) -> bool:
    """False for an embedding, the head or a router, which most formats leave unquantised."""
    return module.endswith(("_proj", "fc1", "fc2", ".linear_1", ".linear_2", ".qkv", "attn.proj"))


def is_listed(module: str, names: Collection[str] | None) -> bool:
    """transformers' lists name a module, a parent of it, or the end of its path."""
    return any(f".{name.strip('.')}." in f".{module}." for name in names or ())
