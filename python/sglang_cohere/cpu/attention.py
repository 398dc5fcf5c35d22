"""Attention over a paged cache."""

import array
import dataclasses
import functools
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sglang_cohere.cpu import abi

# This mirrors kMaxHeadDim in csrc/paged.h.
MAX_HEAD_DIM = 256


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
    invariant: bool = False
    """Whether each result must have the same bits in any batch, which slows short runs."""

    @classmethod
    def ending_in_new(
        cls,
        slots: Tensor,
        keys: list[int],
        queries: list[int],
        starts: list[int],
        window: int | None,
        invariant: bool = False,
    ) -> "PagedBatch":
        """A batch in which the queries' own keys are the new ones."""
        spans = zip(itertools.accumulate(keys), queries, strict=True)
        every = slots.numpy()  # NumPy's slices cost a fraction of PyTorch's.
        new_slots = torch.from_numpy(np.concatenate([every[end - n : end] for end, n in spans]))
        return cls(slots, new_slots, keys, queries, starts, window, invariant=invariant)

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

    @functools.cached_property
    def rows(self) -> tuple[int, int]:
        """How many queries and how many new keys the batch has."""
        return sum(self.queries), self.new_slots.numel()

    @functools.cached_property
    def described(self) -> abi.Batch:
        return abi.Batch(
            abi.address_of_indices(self.new_slots, self.new_slots.numel()),
            abi.address_of_indices(self.slots, sum(self.keys)),
            self.requests.buffer_info()[0],
            len(self.keys),
            -1 if self.window is None else self.window,
            self.both_ways,
            self.invariant,
        )


class BoundAttention:
    """Attention on fixed tensors of [row, heads x head_dim], whose sizes are checked once."""

    def __init__(
        self,
        library: abi.Library,
        queries: Tensor,
        new: tuple[Tensor, Tensor],
        cache: tuple[Tensor, Tensor],
        head_dim: int,
        scale: float,
        out: Tensor,
    ) -> None:
        capacity, kv_width = cache[0].shape
        width = queries.shape[1]
        if head_dim % 2 or head_dim > MAX_HEAD_DIM or kv_width % head_dim or width % kv_width:
            raise ValueError(
                f"Cannot attend with {width} query and {kv_width} key values "
                f"in heads of {head_dim}."
            )
        if cache[0].dtype != cache[1].dtype:
            raise ValueError(f"The cache mixes {cache[0].dtype} keys and {cache[1].dtype} values.")
        self.queries = queries
        self.out = out
        self._new = new
        self._rebind = functools.partial(
            BoundAttention, library, queries, cache=cache, head_dim=head_dim, scale=scale, out=out
        )
        self._rows = (len(queries), len(new[0]))
        self._described = abi.Attention(
            abi.rows_of(queries),
            abi.rows_of(out, len(queries), width),
            abi.rows_of(new[0], None, kv_width),
            abi.rows_of(new[1], len(new[0]), kv_width),
            abi.rows_of(cache[0], dtypes=abi.CACHE_DTYPES),
            abi.rows_of(cache[1], capacity, kv_width, abi.CACHE_DTYPES),
            head_dim=head_dim,
            scale=scale,
        )
        self._library = library

    def run(self, batch: PagedBatch, cache_scales: tuple[float, float] = (1, 1)) -> None:
        """Stores the new keys and values, divided by `cache_scales`, then attends."""
        if batch.rows != self._rows:
            raise ValueError(f"Expected {batch.rows} queries and new keys, not {self._rows}.")
        described = self._described
        described.batch = batch.described
        described.key_scale, described.value_scale = cache_scales
        self._library.call("sc_attend", described)

    def run_or_spoil(self, batch: PagedBatch, cache_scales: tuple[float, float]) -> None:
        """Like `run`, but a token that overflows a float16 cache makes only its request NaN."""
        try:
            self.run(batch, cache_scales)
        except OverflowError:
            new = self._new
            overflows = (new[0].half().isinf() | new[1].half().isinf()).any(1, keepdim=True)
            keys, values = (rows.masked_fill(overflows, torch.nan) for rows in new)
            self._rebind((keys, values)).run(batch, cache_scales)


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
    BoundAttention(library, queries, new, cache, head_dim, scale, out).run(batch, cache_scales)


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
