"""SigLIP's encoder. Its attributes keep the checkpoint's names."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sglang_cohere.cpu.abi import Epilogue
from sglang_cohere.cpu.matrices.checkpoint_matrix import QuantisedMatrix, Weights
from sglang_cohere.layers.vision.operations import Operations
from sglang_cohere.spec import VisionSpec


class Embeddings(nn.Module):
    def __init__(self, spec: VisionSpec, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._size = spec.patch_size
        self.patch_embedding = nn.Conv2d(3, spec.hidden_size, spec.patch_size, dtype=dtype)
        self.position_embedding = nn.Embedding(spec.grid**2, spec.hidden_size, dtype=dtype)
        self.position_embedding.weight.weight_loader = load_table  # type: ignore[attr-defined]

    def forward(self, tiles: Tensor) -> Tensor:
        """Patches do not overlap, so the convolution is one product."""
        weight = self.patch_embedding.weight
        size = self._size
        patches = tiles.to(weight).unfold(2, size, size).unfold(3, size, size)
        patches = patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
        embedded = functional.linear(patches, weight.flatten(1), self.patch_embedding.bias)
        return (embedded + self.position_embedding.weight).flatten(0, 1)


class EncoderLayer(nn.Module):
    def __init__(self, spec: VisionSpec, operations: Operations, prefix: str) -> None:
        super().__init__()
        self._spec = spec
        self._operations = operations
        hidden = spec.hidden_size
        width = spec.intermediate_size
        self.layer_norm1, self.layer_norm2 = (operations.norm(hidden, spec.eps) for _ in range(2))
        self.self_attn = nn.ModuleDict(
            {
                name: operations.column_parallel(hidden, hidden, f"{prefix}.self_attn.{name}")
                for name in ("q_proj", "k_proj", "v_proj")
            }
        )
        self.self_attn["out_proj"] = operations.row_parallel(
            hidden, hidden, f"{prefix}.self_attn.out_proj"
        )
        self.mlp = nn.ModuleDict(
            {
                "fc1": operations.column_parallel(
                    hidden, width, f"{prefix}.mlp.fc1", Epilogue.GELU
                ),
                "fc2": operations.row_parallel(width, hidden, f"{prefix}.mlp.fc2"),
            }
        )

    def forward(self, x: Tensor) -> Tensor:
        spec = self._spec
        operations = self._operations
        normed = self.layer_norm1(x)
        heads = tuple(self.self_attn[f"{name}_proj"](normed)[0] for name in "qkv")
        attended = operations.attend(heads, spec.hidden_size // spec.heads, spec.grid**2)
        x += self.self_attn["out_proj"](attended)[0]
        x += self.mlp["fc2"](operations.gelu(self.mlp["fc1"](self.layer_norm2(x))[0]))[0]
        return x


class Tower(nn.Module):
    """From [tile, colour, row, column] to one row for each patch of each tile."""

    def __init__(self, spec: VisionSpec, operations: Operations, prefix: str) -> None:
        super().__init__()
        self._spec = spec
        self.embeddings = Embeddings(spec, operations.runtime.exact_dtype)
        self.encoder: Any = nn.Module()
        self.encoder.layers = nn.ModuleList(
            EncoderLayer(spec, operations, f"{prefix}.encoder.layers.{index}")
            for index in range(spec.layers)
        )
        self.post_layernorm = operations.norm(spec.hidden_size, spec.eps)

    def forward(self, tiles: Tensor) -> Tensor:
        x = self.embeddings(tiles)
        for layer in self.encoder.layers[: self._spec.depth]:
            x = layer(x)
        return self.post_layernorm(x) if self._spec.final_norm else x


def load_table(table: nn.Parameter, rows: Weights) -> None:
    table.data.copy_(rows.dequantise() if isinstance(rows, QuantisedMatrix) else rows)
