"""A joined matrix kept as its pieces, because a quantised checkpoint gives each its own layout."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sglang_cohere.cpu.abi import Epilogue
from sglang_cohere.cpu.calls import Step, beside_previous, in_sequence
from sglang_cohere.cpu.matrices.checkpoint_matrix import Weights
from sglang_cohere.cpu.matrices.packed import PackedMatrix, Part, Snapshot
from sglang_cohere.cpu.matrices.quantiser import QuantisingMatrix
from sglang_cohere.cpu.norm import Norm


class _Place(NamedTuple):
    """Where a piece lies in its matrix. Places sort in the order in which the pieces must run."""

    name: str
    half: int
    first_input: int


class SeparateMatrices(nn.Module):
    """Offers what `PackedMatrix` does.

    Each write makes a piece through `pack`. `blank` makes the piece that a snapshot is put in.
    """

    def __init__(
        self,
        parts: Mapping[str, Part],
        pack: Callable[[Weights, str, Part], PackedMatrix],
        blank: Callable[[Snapshot, str, Part], PackedMatrix],
    ) -> None:
        super().__init__()
        self.parts = dict(parts)
        self._pack = pack
        self._blank = blank
        self._pieces: dict[_Place, PackedMatrix] = {}
        # This empty parameter only gives the loader something to address.
        self.weight = nn.Parameter(torch.empty(0), requires_grad=False)
        self.weight.is_packed = True  # type: ignore[attr-defined]

    def write(self, rows: Weights, name: str, *, half: int = 0, first_input: int = 0) -> None:
        place = _Place(name, half, first_input)
        earlier = self._pieces.get(place)
        if isinstance(earlier, QuantisingMatrix) and isinstance(rows, Tensor):
            earlier.write(rows, name)  # It keeps its calibration.
            return
        piece = self._pack(rows, name, self._part_at(place))
        if earlier and isinstance(piece, QuantisingMatrix):
            raise RuntimeError("a running server cannot round what its checkpoint had quantised")
        self._pieces[place] = piece

    def balance(self, sample: Tensor) -> None:
        for place, piece in self._pieces.items():
            if isinstance(piece, QuantisingMatrix):
                piece.balance(sample.narrow(1, place.first_input, piece.inputs))

    def pieces(self) -> list[PackedMatrix]:
        return [piece for _, piece in sorted(self._loaded_pieces().items())]

    def snapshot(self) -> Snapshot:
        return {"pieces": {tuple(place): piece.snapshot() for place, piece in self._pieces.items()}}

    def restore(self, snapshot: Snapshot) -> None:
        for fields, saved in snapshot["pieces"].items():
            place = _Place(*fields)
            self._pieces[place] = self._blank(saved, place.name, self._part_at(place))
            self._pieces[place].restore(saved)

    def read(self, outputs: Tensor) -> Tensor:
        (piece,) = self._loaded_pieces().values()
        return piece.read(outputs)

    def read_part(
        self, name: str, count: int, half: int = 0, inputs: range | None = None
    ) -> Tensor:
        return self._pieces[_Place(name, half, inputs.start if inputs else 0)].read_part(
            name, count
        )

    def multiply(self, x: Tensor, into: Mapping[str, Tensor], norm: Norm | None = None) -> None:
        self.bind(x, into, norm)()

    def bind(self, x: Tensor, into: Mapping[str, Tensor], norm: Norm | None = None) -> Step:
        """The first pieces of all parts run together. A part's later ones build on its first."""
        firsts: dict[str, Step] = {}
        later = []
        for (name, _, first_input), piece in sorted(self._loaded_pieces().items()):
            if name in into:
                step = piece.bind(x.narrow(1, first_input, piece.inputs), {name: into[name]}, norm)
                if name in firsts:
                    later.append(step)
                else:
                    firsts[name] = beside_previous(step) if firsts else step
        return in_sequence([*firsts.values(), *later])

    def _part_at(self, place: _Place) -> Part:
        part = self.parts[place.name]
        epilogue = Epilogue.ADD if place.first_input else part.epilogue
        if part.epilogue == Epilogue.SWIGLU:
            epilogue = Epilogue.GATE if place.half else Epilogue.STORE
        return Part(part.outputs, epilogue, part.bias)

    def _loaded_pieces(self) -> dict[_Place, PackedMatrix]:
        if not self._pieces:
            raise RuntimeError("A quantised checkpoint's weights were never loaded.")
        return self._pieces
