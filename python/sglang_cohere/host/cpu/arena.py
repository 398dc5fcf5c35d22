"""SGLang's unified KV memory, on pages that a CPU commits on use and gives back."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch
from sglang.srt.mem_cache.kv.memory.arena import KVArena
from torch import Tensor

from sglang_cohere.cpu.memory import huge_zeros, release_pages

# A copy passes through a buffer of this size, which stays in the cache.
_MOVE_BYTES = 2**22


class PagedArena(KVArena):
    """Touches only the bytes that hold keys and values.

    Why: SGLang zero-fills the arena, and each token again, and compacts through a whole copy.
    Remove when: a platform can supply the arena's memory.
    """

    def __init__(self, *, bands: Sequence[Any], **others: Any) -> None:
        # Our attention reads no slot before it is written.
        bands = [msgspec.structs.replace(band, zero_on_handout=False) for band in bands]
        super().__init__(bands=bands, **others)

    def _initialize(self, raw: Tensor) -> None:
        self.raw = huge_zeros((len(raw),), torch.uint8)

    def move_units(self, name: str, dst: Tensor, src: Tensor) -> None:
        size = self.band(name).unit_bytes
        units = self.raw[: len(self.raw) // size * size].view(-1, size)
        if size % torch.int64.itemsize == 0:
            units = units.view(torch.int64)
        count = max(_MOVE_BYTES // size, 1)
        for targets, sources in zip(dst.split(count), src.split(count), strict=True):
            units.index_copy_(0, targets.long(), units.index_select(0, sources))


def release_gap(_moves: int, allocator: Any) -> None:
    """Gives back the pages between the two kinds of layer, when the scheduler has compacted them.

    Why: SGLang keeps a device's memory for good, but other programs could use a CPU's.
    Remove when: the arena is told which of its bytes are free.
    """
    bands = {band.grow_direction: band for band in allocator.members}
    start = bands["up"]._byte_high_frontier()
    release_pages(allocator.arena.raw[start : bands["down"]._byte_low_frontier()])


def allow_unified_memory(reject: Callable[..., None], platform: Any, *, subsystem: str) -> None:
    """Lets our platform build unified memory, all of whose kernels have a PyTorch form.

    Why: SGLang refuses it to every platform of a plugin.
    Remove when: a platform can say that it supports unified memory.
    """
    if "--enable-unified-memory" not in subsystem:
        reject(platform, subsystem=subsystem)
