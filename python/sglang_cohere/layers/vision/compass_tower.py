"""Cohere Compass's encoder, of Qwen3-VL's kind. Its attributes keep the checkpoint's names."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sglang_cohere.cpu.abi import Epilogue
from sglang_cohere.host.model.stages import gather_columns
from sglang_cohere.layers.vision.operations import Operations
from sglang_cohere.layers.vision.tower import load_table
from sglang_cohere.spec import CompassTowerSpec

_EPS = 1e-6


class EncoderLayer(nn.Module):
    def __init__(self, spec: CompassTowerSpec, operations: Operations, prefix: str) -> None:
        super().__init__()
        self._operations = operations
        hidden = spec.hidden_size
        width = spec.intermediate_size
        self._head_dim = hidden // spec.heads
        self._heads = operations.runtime.shard.share(spec.heads)
        self.norm1, self.norm2 = (operations.norm(hidden, _EPS) for _ in range(2))
        self.attn: Any = nn.Module()
        self.attn.qkv = operations.column_parallel(hidden, 3 * hidden, f"{prefix}.attn.qkv")
        self.attn.proj = operations.row_parallel(hidden, hidden, f"{prefix}.attn.proj")
        self.mlp: Any = nn.Module()
        self.mlp.linear_fc1 = operations.column_parallel(
            hidden, width, f"{prefix}.mlp.linear_fc1", Epilogue.GELU
        )
        self.mlp.linear_fc2 = operations.row_parallel(width, hidden, f"{prefix}.mlp.linear_fc2")

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        operations = self._operations
        # The checkpoint stacks the three parts, so a rank's outputs are not whole heads of each.
        stacked = gather_columns(self.attn.qkv(self.norm1(x))[0])
        parts = stacked.view(len(x), 3, -1, self._head_dim)
        parts = parts.narrow(2, self._heads.start, len(self._heads))
        first, second = parts[:, :2].chunk(2, dim=3)
        turned = (first * cos).addcmul_(second, sin, value=-1)
        second.copy_((second * cos).addcmul_(first, sin))
        first.copy_(turned)
        heads = tuple(part.flatten(1) for part in parts.unbind(1))
        x += self.attn.proj(operations.attend(heads, self._head_dim, len(x)))[0]
        x += self.mlp.linear_fc2(operations.gelu(self.mlp.linear_fc1(self.norm2(x))[0]))[0]
        return x


class Merger(nn.Module):
    """Turns each square of patches into one row of the text model's width."""

    def __init__(
        self, spec: CompassTowerSpec, outputs: int, normed: int, operations: Operations, prefix: str
    ) -> None:
        """The norm takes `normed` values at once: those of a patch, or those of a square."""
        super().__init__()
        self._width = width = spec.projector_width
        self._normed = normed
        self.norm = operations.norm(normed, _EPS)
        self.linear_fc1 = operations.column_parallel(width, width, f"{prefix}.linear_fc1")
        self.linear_fc2 = operations.row_parallel(width, outputs, f"{prefix}.linear_fc2")

    def forward(self, x: Tensor) -> Tensor:
        squares = self.norm(x.view(-1, self._normed)).view(-1, self._width)
        # Unlike the layers' GELU, this one is exact.
        return self.linear_fc2(functional.gelu(self.linear_fc1(squares)[0]))[0]


class CompassTower(nn.Module):
    def __init__(
        self, spec: CompassTowerSpec, outputs: int, operations: Operations, prefix: str
    ) -> None:
        super().__init__()
        self._spec = spec
        dtype = operations.runtime.exact_dtype
        self.patch_embed: Any = nn.Module()
        patch = (spec.frames, spec.patch_size, spec.patch_size)
        self.patch_embed.proj = nn.Conv3d(3, spec.hidden_size, patch, dtype=dtype)
        self.pos_embed = nn.Embedding(spec.grid**2, spec.hidden_size, dtype=dtype)
        self.pos_embed.weight.weight_loader = load_table  # type: ignore[attr-defined]
        self.blocks = nn.ModuleList(
            EncoderLayer(spec, operations, f"{prefix}.blocks.{index}")
            for index in range(spec.layers)
        )
        self.merger = Merger(spec, outputs, spec.hidden_size, operations, f"{prefix}.merger")
        deep = f"{prefix}.deepstack_merger_list"
        self.deepstack_merger_list = nn.ModuleList(
            Merger(spec, outputs, spec.projector_width, operations, f"{deep}.{index}")
            for index in range(len(spec.deep_layers))
        )

    def forward(self, squares: Tensor) -> Tensor:
        """From one image's [row, column, patch, pixel] to [token, embedding | deep features]."""
        spec = self._spec
        projection = self.patch_embed.proj
        patches = squares.to(projection.weight).flatten(0, 2)
        x = functional.linear(patches, projection.weight.flatten(1), projection.bias)
        size = (len(squares) * spec.downsample, squares.shape[1] * spec.downsample)
        learned = self.pos_embed.weight.T.float().view(1, -1, spec.grid, spec.grid)
        stretched = functional.interpolate(learned, size, mode="bilinear", align_corners=True)
        x += self._in_squares(stretched[0])
        angles = self._angles(size, x.device)
        cos, sin = angles.cos(), angles.sin()
        mergers = iter(self.deepstack_merger_list)
        deep = []
        for index, block in enumerate(self.blocks):
            x = block(x, cos, sin)
            if index in spec.deep_layers:
                deep.append(next(mergers)(x))
        return torch.cat([self.merger(x), *deep], dim=1)

    def _angles(self, size: tuple[int, int], device: torch.device) -> Tensor:
        """[patch, 1, 1, pair]: half of a head's pairs turn by the row, and half by the column."""
        spec = self._spec
        places = torch.meshgrid(*(torch.arange(n, device=device) for n in size), indexing="ij")
        count = spec.hidden_size // spec.heads // 4
        frequencies = 1 / spec.rope_theta ** (torch.arange(count, device=device).float() / count)
        angles = self._in_squares(torch.stack(places))[..., None] * frequencies
        return angles.view(len(angles), 1, 1, -1)

    def _in_squares(self, planes: Tensor) -> Tensor:
        """From [value, row, column] to [patch, value], in the order in which the patches come."""
        side = self._spec.downsample
        squares = planes.unflatten(2, (-1, side)).unflatten(1, (-1, side))
        return squares.permute(1, 3, 2, 4, 0).flatten(0, 3).contiguous()
