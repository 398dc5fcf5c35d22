"""Copies the keys and values of some tokens between the KV pool and a file's content."""

from typing import Any

import numpy as np
import torch
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor

from sglang_cohere.host.cpu.kv_access import layer_cache, slot_translator
from sglang_cohere.host.cpu.prompt_cache.names import BLOCK_TOKENS


class Part:
    """The layers that share a kind of slot. A block has a file for each part."""

    def __init__(self, runner: Any, layer_ids: list[int], sliding: bool) -> None:
        self.suffix = ".sliding" if sliding else ".global"
        self._translate = slot_translator(runner, sliding)
        caches = (cache for layer_id in layer_ids for cache in layer_cache(runner, layer_id))
        self._tables = [cache.view(torch.uint8).numpy() for cache in caches]
        self._block = np.empty(
            (len(self._tables), BLOCK_TOKENS, self._tables[0].shape[1]), np.uint8
        )
        self.content = self._block.data.cast("B")

    def rows_of(self, slots: Tensor) -> np.ndarray:
        """A token whose keys have been given up has a row below 1."""
        return (self._translate(slots.long()) if self._translate else slots).numpy()

    def gather(self, rows: np.ndarray) -> None:
        for table, block in zip(self._tables, self._block, strict=True):
            block[:] = table[rows]

    def scatter(self, rows: np.ndarray) -> None:
        """The rows are those of the block's last tokens."""
        for table, block in zip(self._tables, self._block, strict=True):
            table[rows] = block[-len(rows) :]


def parts_of(runner: Any, has_sliding_pool: bool) -> list[Part]:
    """The part that keeps every token, and then any that keeps only a window."""
    layer_ids: dict[bool, list[int]] = {False: [], True: []}
    for layer in runner.model.modules():
        if isinstance(layer, RadixAttention):
            layer_ids[has_sliding_pool and layer.sliding_window_size > 0].append(layer.layer_id)
    return [Part(runner, ids, sliding) for sliding, ids in layer_ids.items() if ids]
