"""Attention over a paged cache."""

import array
import ctypes
import dataclasses
import functools
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sglang_cohere.cpu import abi
from sglang_cohere.cpu.abi import Rounding
from sglang_cohere.cpu.calls import Step, bind_call

# These mirror kMaxHeadDim and kScaleBits in csrc/.
MAX_HEAD_DIM = 256
MIN_INT8_HEAD_DIM = 16


@dataclass(frozen=True)
class PagedBatch:
    """Where a batch's keys lie in the cache. The lists have one entry per request."""

    slots: Tensor
    """Each request's keys in order of position, one request after another."""
    new_slots: Tensor
    keys: list[int]
    queries: list[int]
    """A request's queries belong to its last keys."""
    starts: list[int]
    """The position of a request's first key."""
    window: int | None
    both_ways: bool = False
    rounding: Rounding = Rounding.AS_FASTEST

    @classmethod
    def ending_in_new(
        cls,
        slots: Tensor,
        keys: list[int],
        queries: list[int],
        starts: list[int],
        window: int | None,
        rounding: Rounding = Rounding.AS_FASTEST,
    ) -> "PagedBatch":
        """A batch in which the queries' own keys are the new ones."""
        spans = zip(itertools.accumulate(keys), queries, strict=True)
        every = slots.numpy()  # NumPy's slices cost a fraction of PyTorch's.
        new_slots = torch.from_numpy(np.concatenate([every[end - n : end] for end, n in spans]))
        return cls(slots, new_slots, keys, queries, starts, window, rounding=rounding)

    def with_queries(self, queries: list[int]) -> "PagedBatch":
        return dataclasses.replace(self, queries=queries)

    @functools.cached_property
    def requests(self) -> "array.array[int]":
        """The `Request` structures of csrc/abi.h."""
        fields = array.array("q")
        first_query = 0
        first_slot = 0
        for keys, queries, start in zip(self.keys, self.queries, self.starts, strict=True):
            if not 0 <= queries <= keys or start < 0:
                raise ValueError(f"A request has {queries} queries for {keys} keys from {start}.")
            fields.extend((first_query, queries, first_slot, keys, start))
            first_query = first_query + queries
            first_slot = first_slot + keys
        return fields

    def describe(self) -> abi.Batch:
        slots = np.concatenate([self.slots.numpy(), self.new_slots.numpy()])
        return abi.Batch(
            abi.address_of_indices(self.new_slots, self.new_slots.numel()),
            abi.address_of_indices(self.slots, sum(self.keys)),
            self.requests.buffer_info()[0],
            *(len(self.keys), sum(self.queries), self.new_slots.numel()),
            *(slots.min(initial=0), slots.max(initial=0)),
            -1 if self.window is None else self.window,
            self.both_ways,
            self.rounding,
        )


class CurrentBatch:
    """The batch that bound attention calls read. It changes from step to step."""

    def __init__(self, batch: PagedBatch | None = None) -> None:
        self.pointer = ctypes.pointer(abi.Batch())
        if batch:
            self.set(batch)

    def set(self, batch: PagedBatch) -> None:
        self.pointer[0] = batch.describe()
        self.batch = batch


def bind_attention(
    library: abi.Library,
    batch: CurrentBatch,
    queries: Tensor,
    new: tuple[Tensor, Tensor],
    cache: tuple[Tensor, Tensor],
    head_dim: int,
    scale: float,
    out: Tensor,
    cache_scales: tuple[float, float] = (1, 1),
) -> Step:
    """A call that stores the new keys and values, divided by `cache_scales`, and then attends.

    Each tensor is [row, heads x head_dim].
    """
    capacity, kv_width = cache[0].shape
    width = queries.shape[1]
    least = MIN_INT8_HEAD_DIM if cache[0].dtype == torch.int8 else 2
    is_head_right = head_dim % 2 == 0 and least <= head_dim <= MAX_HEAD_DIM
    if not is_head_right or kv_width % head_dim or width % kv_width:
        raise ValueError(
            f"Cannot attend with {width} query and {kv_width} key values in heads of {head_dim}."
        )
    if cache[0].dtype != cache[1].dtype:
        raise ValueError(f"The cache mixes {cache[0].dtype} keys and {cache[1].dtype} values.")
    arguments = abi.Attention(
        abi.rows_of(queries),
        abi.rows_of(out, len(queries), width),
        abi.rows_of(new[0], None, kv_width),
        abi.rows_of(new[1], len(new[0]), kv_width),
        abi.rows_of(cache[0], dtypes=abi.CACHE_DTYPES),
        abi.rows_of(cache[1], capacity, kv_width, abi.CACHE_DTYPES),
        batch.pointer,
        *(head_dim, scale, *cache_scales),
    )
    return bind_call(library, abi.Kernel.ATTEND, arguments, keep=(batch, queries, new, cache, out))


def attend(
    library: abi.Library,
    batch: PagedBatch,
    queries: Tensor,
    new: tuple[Tensor, Tensor],
    cache: tuple[Tensor, Tensor],
    head_dim: int,
    scale: float,
    out: Tensor,
    cache_scales: tuple[float, float] = (1, 1),
) -> None:
    current = CurrentBatch(batch)
    bind_attention(library, current, queries, new, cache, head_dim, scale, out, cache_scales)()


def attend_without_cache(
    library: abi.Library,
    queries: Tensor,
    new: tuple[Tensor, Tensor],
    head_dim: int,
    window: int | None,
    out: Tensor,
) -> None:
    """Attention within one whole prompt."""
    tokens = len(queries)
    slots = torch.arange(tokens)
    batch = PagedBatch(slots, slots, [tokens], [tokens], [0], window)
    keys, values = torch.empty((2, *new[0].shape), dtype=torch.float32)
    attend(library, batch, queries, new, (keys, values), head_dim, head_dim**-0.5, out)


def attend_within_tiles(
    library: abi.Library, heads: tuple[Tensor, ...], head_dim: int, patches: int
) -> Tensor:
    """Each run of `patches` rows of the queries, keys and values sees all of itself."""
    q, k, v = heads
    slots = torch.arange(len(q))
    out = torch.empty_like(q)
    sizes = [patches] * (len(q) // patches)
    batch = PagedBatch(slots, slots[:0], sizes, sizes, [0] * len(sizes), None, both_ways=True)
    attend(library, batch, q, (k[:0], v[:0]), (k, v), head_dim, head_dim**-0.5, out)
    return out
