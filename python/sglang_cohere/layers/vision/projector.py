"""Turns a tile's patches into the text model's embeddings."""

from torch import Tensor, nn
from torch.nn import functional

from sglang_cohere.host.model.stages import gather_columns
from sglang_cohere.layers.vision.operations import Operations
from sglang_cohere.spec import VisionSpec


class Projector(nn.Module):
    """The pixel shuffle, then SwiGLU."""

    def __init__(
        self, spec: VisionSpec, text_hidden: int, operations: Operations, prefix: str
    ) -> None:
        super().__init__()
        self._spec = spec
        self._mine = operations.runtime.shard.share(spec.projector_width)
        shuffled = spec.hidden_size * spec.downsample**2
        width = spec.projector_width
        self.layernorm = (
            operations.norm(shuffled, spec.projector_eps) if spec.projector_eps else None
        )
        self.linear_1 = operations.column_parallel(shuffled, 2 * width, f"{prefix}.linear_1")
        self.linear_2 = operations.row_parallel(width, text_hidden, f"{prefix}.linear_2")

    def forward(self, patches: Tensor) -> Tensor:
        factor = self._spec.downsample
        side = self._spec.grid // self._spec.downsample
        squares = patches.view(-1, side, factor, side, factor, patches.shape[1]).transpose(2, 3)
        x = squares.flatten(3).flatten(0, 2)
        both = self.linear_1(self.layernorm(x) if self.layernorm else x)[0]
        # The checkpoint stacks the two halves, so a rank's outputs are not pairs of them.
        up, gate = (
            gather_columns(both)
            .unflatten(1, (2, -1))[..., self._mine.start : self._mine.stop]
            .unbind(1)
        )
        return self.linear_2(functional.silu(gate) * up)[0]
