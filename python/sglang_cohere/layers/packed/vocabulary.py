"""One packed table that serves as both the embedding and the head."""

import dataclasses
import functools
from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
from torch import Tensor

from sglang_cohere.cpu.matrices.packed import Part
from sglang_cohere.cpu.matrices.storage import Matrix, Storage


class PackedVocabulary(QuantizeMethodBase):
    """Stands in for a quantisation config, which is how SGLang's embedding takes a method."""

    def __init__(self, storage: Storage, is_head: bool, shared: Matrix | None = None) -> None:
        """`shared` is another layer's table, which that layer loads."""
        self._storage = dataclasses.replace(storage, is_head=is_head)
        self._shared = shared

    def get_quant_method(self, layer: Any, prefix: str) -> "PackedVocabulary":
        return self

    def create_weights(self, layer: Any, width: int, rows: list[int], *_: int, **__: Any) -> None:
        if self._shared:
            layer.weight = self._shared.weight
            layer.matrix = self._shared
            return
        storage = self._storage
        matrix = storage.matrix(width, {"logits": Part(sum(rows))}, lookup=not storage.is_head)
        shard = layer.shard_indices
        mine = slice(shard.org_vocab_start_index, shard.org_vocab_end_index)
        # The layer's own name for the parameter comes first, and is the checkpoint's.
        layer.weight = matrix.weight
        layer.matrix = matrix
        layer.weight.weight_loader = lambda _, table: matrix.write(table[mine], "logits")
        layer.weight.weight_reader = functools.partial(matrix.read_part, "logits")

    def embedding(self, layer: Any, token_ids: Tensor) -> Tensor:
        return layer.matrix.read(token_ids)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = torch.empty(len(x), layer.matrix.parts["logits"].outputs, dtype=torch.float32)
        layer.matrix.multiply(x, {"logits": logits})
        return logits if bias is None else logits + bias
