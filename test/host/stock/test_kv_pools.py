"""The size of the KV pools, and unified memory."""

import inspect
import os

import pytest
import torch

from support.host.stock import mended_at
from support.host.stock_engine import TINY, Engine, flags_of, resolved

_ARENA = "mem_cache.kv.memory.arena.KVArena"
_KV_SETUP = "mem_cache.kv_cache_configurator.KVCacheConfigurator"
_UNIFIED = {"enable_unified_memory": True, "attention_backend": "triton"}
_FREE_BYTES = 2**26


def with_default_sizes(folder, **flags):
    from sglang.srt.utils import device

    device.get_free_cpu_memory = lambda: _FREE_BYTES
    device.get_cpu_ids_by_node = lambda: ["0"]
    return Engine(folder, max_total_tokens=None, max_running_requests=None, **flags)


def allow_unified_memory():
    from sglang.srt.mem_cache import kv_cache_configurator

    kv_cache_configurator.reject_out_of_tree_path = lambda *_, **__: None


def unified_allocator(folder):
    allow_unified_memory()
    return Engine(folder, **_UNIFIED).scheduler.token_to_kv_pool_allocator


@mended_at("model_executor.pool_configurator.create_memory_pool_configurator")
def test_sliding_pool_is_not_sized_from_requests_beside_the_prefix_cache(tmp_path):
    flags = {"max_total_tokens": 10_000, "max_running_requests": 1, "chunked_prefill_size": 16}
    scheduler = Engine(tmp_path, **flags).scheduler
    assert (scheduler.full_tokens_per_layer, scheduler.swa_tokens_per_layer) == (10_000, 8000)


@mended_at(f"{_KV_SETUP}.config_from_budget")
def test_default_pool_takes_nearly_all_free_memory(tmp_path):
    scheduler = with_default_sizes(tmp_path, dtype="float32").scheduler
    token_bytes = 2 * TINY["head_dim"] * torch.float32.itemsize
    tokens = scheduler.full_tokens_per_layer + scheduler.swa_tokens_per_layer
    assert tokens * token_bytes > 0.75 * _FREE_BYTES


@mended_at(f"{_KV_SETUP}.resolve_max_num_reqs")
def test_default_table_of_slots_has_thousands_of_rows(tmp_path):
    assert len(with_default_sizes(tmp_path).scheduler.req_to_token_pool.req_to_token) >= 2048


@mended_at("mem_cache.kv.sizing._request_estimate")
def test_default_table_of_slots_has_thousands_of_rows_in_unified_memory(tmp_path):
    allow_unified_memory()
    scheduler = with_default_sizes(tmp_path, **_UNIFIED).scheduler
    assert len(scheduler.req_to_token_pool.req_to_token) >= 2048


@mended_at("handle_page_major_kv_layout")
def test_unified_memory_is_off_by_default(tmp_path):
    assert not flags_of(tmp_path, attention_backend="triton").enable_unified_memory


@mended_at("handle_page_major_kv_layout")
def test_unified_memory_is_refused_with_a_platforms_own_backend(tmp_path):
    from sglang.srt.arg_groups.choices import add_attention_backend_choices
    from sglang.srt.platforms import current_platform

    add_attention_backend_choices(["own"])
    current_platform.get_default_attention_backend = lambda: "own"
    with pytest.raises(AssertionError, match=r"\['own'\] are not in the allowed set"):
        resolved(tmp_path, enable_unified_memory=True, attention_backend="own")


@mended_at("handle_unified_memory_pool")
def test_unified_memory_is_refused_beside_ngram_drafts(tmp_path):
    with pytest.raises(AssertionError, match="only supports --speculative-algorithm"):
        resolved(tmp_path, speculative_algorithm="NGRAM", **_UNIFIED)


@mended_at("platforms.interface.reject_out_of_tree_path")
def test_unified_memory_is_refused_to_a_plugins_platform(tmp_path):
    with pytest.raises(NotImplementedError, match="unified memory pool"):
        Engine(tmp_path, **_UNIFIED)


@mended_at("mem_cache.kv.routed_cache.RoutedKVCache.__init__")
def test_size_of_unified_memory_is_reported_as_zero(tmp_path):
    allocator = unified_allocator(tmp_path)
    assert allocator.arena.total_bytes > 0
    assert allocator.get_kvcache().mem_usage == 0


@mended_at(_ARENA, f"{_ARENA}._initialize")
def test_arena_takes_all_of_its_memory_at_the_start():
    import psutil
    from sglang.srt.mem_cache.kv.memory.arena import ArenaBand, KVArena

    band = ArenaBand(
        name="all", entry_bytes=64, unit_entries=1, grow_direction="down", zero_on_handout=False
    )
    before = psutil.Process().memory_info().rss
    arena = KVArena(bands=[band], total_bytes=2**27, sink_bytes=64, device="cpu")
    assert psutil.Process().memory_info().rss - before > 0.9 * arena.total_bytes


@mended_at("mem_cache.kv.alloc.chain.ChainAllocator.flush_opportunistic")
def test_free_pages_of_the_arena_are_not_given_back(tmp_path):
    allocator = unified_allocator(tmp_path)
    slots = allocator.alloc(512)
    allocator.arena.raw.fill_(1)
    allocator.free(slots)
    allocator.flush_opportunistic()
    # A page that the system had taken back would read as zeros.
    assert allocator.arena.raw.all()


@mended_at("mem_cache.unified_radix_cache.UnifiedRadixCache.checkpoint_into_tree")
def test_long_session_pushes_out_the_window_before_its_system_prompts_end(tmp_path):
    flags = {"chunked_prefill_size": 8, "swa_full_tokens_ratio": 0.05, "max_running_requests": 1}
    engine = Engine(tmp_path, attention_backend="triton", **flags)
    system = [*range(5, 20), TINY["eos_token_id"]]

    def cached(*rest):
        return engine.generate(input_ids=[*system, *rest]).json()["meta_info"]["cached_tokens"]

    cached(6)
    assert cached(7) == len(system)
    cached(*[7] * 100)
    assert cached(8, 9) == 0


@mended_at("mem_cache.registry.create_unified_radix_cache")
def test_external_linker_is_refused_beside_unified_memory(tmp_path):
    with pytest.raises((AssertionError, ValueError), match="linker"):
        resolved(tmp_path, enable_unified_cache_external_linker=True, **_UNIFIED)


@mended_at("handle_hicache")
def test_file_storage_tells_models_apart_only_by_name_and_is_open_to_others(tmp_path):
    from sglang.srt.mem_cache.hicache_storage import HiCacheFile, HiCacheStorageConfig

    fields = inspect.signature(HiCacheStorageConfig).parameters.values()
    config = {field.name: 0 for field in fields if field.default is field.empty}
    os.umask(0o022)
    storage = HiCacheFile(
        HiCacheStorageConfig(**config | {"model_name": "m"}), str(tmp_path / "kv")
    )
    assert (storage.config_suffix, (tmp_path / "kv").stat().st_mode & 0o777) == ("_m_0_0", 0o755)
