from hypothesis import given
from hypothesis import strategies as st

from sglang_cohere.sizing.pool_plan import PoolPlan, SlidingNeeds, short_request_ratio

layers = st.integers(1, 60)


@given(
    layers,
    layers,
    st.integers(0, 10**8),
    st.none() | st.integers(1, 1000),
    st.sampled_from([1, 64]),
)
def test_pools_fill_the_budget_and_never_exceed_it(global_layers, sliding, budget, running, page):
    needs = SlidingNeeds(window=100, chunk_tokens=64, page_size=page)
    plan = PoolPlan(global_layers, sliding, needs, 0.5, running)
    tokens = plan.global_tokens(budget)
    assert plan.total_bytes(tokens) <= budget < plan.total_bytes(tokens + page)
    assert tokens % page == plan.sliding_tokens(tokens) % page == 0
    assert min(tokens, max(100 * (running or 0), 300)) <= plan.sliding_tokens(tokens) <= tokens


@given(layers, layers, st.integers(1, 10**6))
def test_short_requests_keep_nine_tenths_for_any_mix_of_layers(global_layers, sliding, tokens):
    ratio = short_request_ratio(global_layers, sliding)
    plan = PoolPlan(global_layers, sliding, SlidingNeeds(window=1, chunk_tokens=1), ratio)
    plain_pool = plan.total_bytes(tokens) / (global_layers + sliding)
    assert plan.sliding_tokens(tokens) >= 0.9 * plain_pool - 1e-6
