"""SGLang's prefix cache, with the files behind it."""

import functools
import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from torch import Tensor

from sglang_cohere.host.cpu.prompt_cache.files import BlockFiles
from sglang_cohere.host.cpu.prompt_cache.names import BLOCK_TOKENS, BlockNames
from sglang_cohere.host.cpu.prompt_cache.parts import parts_of
from sglang_cohere.host.launch.prompt_cache import prompt_folder
from sglang_cohere.settings import PROMPT_CACHE_GB

logger = logging.getLogger(__name__)


def add_files(create: Callable[..., Any], context: Any, **options: Any) -> Any:
    """Makes a prefix cache that writes what it is given, and reads back what it lacks.

    Why: SGLang's storage needs CUDA and a second copy in memory, and its external linker is
    refused beside unified memory.
    Remove when: that linker works with unified memory on a CPU.
    """
    tree = functools.partial(TreeWithFiles, runner=context.tp_worker.model_runner)
    return create(context, **options | {"cache_class": tree})


class TreeWithFiles(UnifiedRadixCache):
    def __init__(self, params: Any, runner: Any) -> None:
        self._runner = runner
        self._names = BlockNames(runner)
        super().__init__(params)
        folder = prompt_folder()
        assert folder
        self._files = BlockFiles(folder, PROMPT_CACHE_GB.bytes())
        self._window = next((self.components[slot] for slot in self.window_slots()), None)
        self._parts = parts_of(runner, has_sliding_pool=bool(self._window))
        size = sum(part.content.nbytes for part in self._parts)
        # The end of a longer prompt would push out its start.
        self._max_tokens = self._files.holds(size * runner.model.runtime.shard.ranks) * BLOCK_TOKENS
        logger.info(
            "sglang-cohere keeps up to %d tokens of prompts in %s", self._max_tokens, folder
        )

    def reset(self) -> None:
        """After an update of the weights, the files rest until the old keys have left the pool."""
        super().reset()
        if not self._names.is_current:
            self._names = BlockNames(self._runner)

    def checkpoint_into_tree(self, req: Any, *, up_to: int, **options: Any) -> None:
        if self._names.is_current:
            self._save(req, min(up_to, self._max_tokens))
        super().checkpoint_into_tree(req, up_to=up_to, **options)

    def match_prefix(self, params: Any) -> Any:
        match = super().match_prefix(params)
        # A match that only ranks the queue has no limit.
        is_admission = params.req and params.key.limit is not None and not params.req.session
        if is_admission and self._names.is_current and self._restore(params, match):
            return super().match_prefix(params)
        return match

    def _save(self, req: Any, length: int) -> None:
        names = self._names.of(req, req.full_untruncated_fill_ids[:length])
        slots = self.req_to_token_pool.req_to_token[
            req.kv.req_pool_idx, : len(names) * BLOCK_TOKENS
        ]
        now = time.time_ns()
        missing = []
        for part in self._parts:
            for block, rows in enumerate(part.rows_of(slots).reshape(-1, BLOCK_TOKENS)):
                # A block is of no use without the earlier ones, so those count as newer.
                name, when = names[block] + part.suffix, now - 1000 * block
                if rows.min() > 0 and not self._files.mark_used(name, when):
                    missing.append((part, rows, name, when))
        for part, rows, name, when in missing:
            part.gather(rows)
            if not self._files.write(name, part.content, when):
                return

    def _restore(self, params: Any, match: Any) -> bool:
        """Lengthens the match from the files. False if the tree is as it was."""
        start = match.device_prefix_len
        if len(params.key) // BLOCK_TOKENS <= start // BLOCK_TOKENS:
            return False
        names = self._names.of(params.req, params.req.full_untruncated_fill_ids[: len(params.key)])
        lock = self.lock(match.last_device_node)
        unusable: set[str] = set()
        has_tried = False
        try:
            while end := self._longest_stored(names, start, unusable):
                has_tried = True
                slots = self._read(names, start, end, unusable)
                if slots is not None:
                    self._adopt(params.key[:end], match, slots)
                    break
        except _NoRoomError:
            pass  # A request that has to wait for room asks again.
        finally:
            self.unlock(lock)
        return has_tried

    def _longest_stored(self, names: list[str], start: int, unusable: set[str]) -> int:
        """The longest prefix whose files every rank has, or 0."""

        def has(block: int, part: int) -> bool:
            name = names[block] + self._parts[part].suffix
            return name not in unusable and self._files.has(name)

        is_whole = [False] * len(names)
        last_gap = -1
        for block in range(start // BLOCK_TOKENS, len(names)):
            if not has(block, 0):
                break
            if self._window and not has(block, 1):
                last_gap = block
            is_whole[block] = last_gap < self._first_kept((block + 1) * BLOCK_TOKENS)
        counts = (block + 1 for block, agreed in enumerate(self._on_all(is_whole)) if agreed)
        return max(counts, default=0) * BLOCK_TOKENS

    def _first_kept(self, end: int) -> int:
        """The first block that a prefix of this length needs in every layer."""
        return max(end - self._window.sliding_window_size, 0) // BLOCK_TOKENS if self._window else 0

    def _read(self, names: list[str], start: int, end: int, unusable: set[str]) -> Tensor | None:
        """New slots with the tokens from `start` on. None if a file fails on any rank."""
        storage = self.kv_storage()
        taken: list[tuple[Tensor, bool]] = []
        is_sound = True
        try:
            for block in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
                slots = self._take(min((block + 1) * BLOCK_TOKENS - start, BLOCK_TOKENS))
                is_kept = block >= self._first_kept(end)
                taken.append((slots, is_kept))
                if self._window and not is_kept:
                    storage.free_units(self._window.window_sub_pool, slots)
                for part in self._parts if is_kept else self._parts[:1]:
                    if self._files.read(name := names[block] + part.suffix, part.content):
                        part.scatter(part.rows_of(slots))
                    else:
                        unusable.add(name)
                        is_sound = False
            if self._on_all([is_sound])[0]:
                slots, taken = torch.cat([slots for slots, _ in taken]), []
                return slots
            return None
        finally:
            for slots, is_kept in taken:
                (storage.free_token_rows if is_kept else storage.free_owner_rows)(slots)

    def _take(self, count: int) -> Tensor:
        allocator = self.token_to_kv_pool_allocator
        self.evict_for_alloc(KVDemand.same_tokens(allocator, count))
        if (slots := allocator.alloc(count)) is None:
            raise _NoRoomError
        return slots.long()

    def _adopt(self, key: Any, match: Any, slots: Tensor) -> None:
        first_kept = self._first_kept(len(key)) * BLOCK_TOKENS
        self.insert(
            InsertParams(
                key=key,
                value=torch.cat([self.path_device_indices(match.last_device_node), slots]),
                prev_prefix_len=match.device_prefix_len,
                inserted_len=len(key),
                component_evicted_seqlens=dict.fromkeys(self.window_slots(), first_kept),
            )
        )

    def _on_all(self, truths: list[bool]) -> list[int]:
        """Each rank has files of its own, and all must keep the same tree."""
        votes = torch.tensor(truths, dtype=torch.int)
        self._all_reduce_attn_groups(votes, torch.distributed.ReduceOp.MIN)
        return votes.tolist()


class _NoRoomError(Exception):
    """The running requests hold too much of the pool."""
