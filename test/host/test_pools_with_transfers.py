from types import SimpleNamespace

import pytest

from sglang_cohere.host.scheduler import pool_configurator
from sglang_cohere.sizing.pool_plan import PoolPlan, SlidingNeeds

PLAN = PoolPlan(1, 3, SlidingNeeds(window=4096, chunk_tokens=4096), ratio=0.69, requests=4)


@pytest.mark.parametrize(("has_host_cache", "share"), [(True, 0.69), (False, 0.021)])
def test_host_cache_gets_sliding_slots_for_more_than_the_running_requests(
    monkeypatch, has_host_cache, share
):
    flags = SimpleNamespace(disaggregation_mode="null", enable_hierarchical_cache=has_host_cache)
    for getter in ("get_disagg", "get_memory"):
        monkeypatch.setattr(pool_configurator, getter, lambda: flags)
    plan, reason = pool_configurator._adapt_to_transfers(PLAN)
    assert plan.sliding_tokens(10**6) / 10**6 == pytest.approx(share, abs=0.001)
    assert bool(reason) == has_host_cache


def test_decode_servers_host_pool_holds_a_retracted_window(monkeypatch):
    from sglang.srt.mem_cache.kv_cache_builder import BACKUP_ONLY_HICACHE_RATIO

    flags = SimpleNamespace(
        disaggregation_mode="decode",
        disaggregation_decode_extra_slots=0,
        num_reserved_decode_tokens=0,
        enable_hierarchical_cache=False,
    )
    for getter in ("get_disagg", "get_memory"):
        monkeypatch.setattr(pool_configurator, getter, lambda: flags)
    needs = SlidingNeeds(window=4096, chunk_tokens=512, page_size=64)
    plan, _ = pool_configurator._adapt_to_transfers(PoolPlan(1, 3, needs, 0.69, requests=1))
    assert plan.sliding_tokens(10**6) * BACKUP_ONLY_HICACHE_RATIO >= 4096 + 64
