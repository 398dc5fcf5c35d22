import dataclasses

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from sglang_cohere.cpu.abi import DTYPES, FP8_DTYPES, Rounding
from sglang_cohere.cpu.attention import PagedBatch, attend
from support import kernel_reference as reference

# The bfloat16 dot product rounds each softmax weight, to 2^-9 of values that reach about 4.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-5, torch.bfloat16: 4 * 2**-9}
TOLERANCES |= dict.fromkeys(FP8_DTYPES, TOLERANCES[torch.bfloat16])
CACHE_DTYPES = list(TOLERANCES)


class Case:
    """Requests of (cached, new) tokens, scattered over a cache that is NaN elsewhere."""

    def __init__(self, requests, kv_heads, group, head_dim, window, dtype, sharpness=2):
        torch.manual_seed(0)
        self.head_dim = head_dim
        self.scale = sharpness * head_dim**-0.5
        keys = [sum(request) for request in requests]
        queries = [new for _, new in requests]
        slots = torch.randperm(sum(keys) + 9)[: sum(keys)]
        new_slots = torch.cat([s[-n:] for s, n in zip(slots.split(keys), queries, strict=True)])
        self.batch = PagedBatch(slots, new_slots, keys, queries, [0] * len(keys), window)
        final = torch.full((2, sum(keys) + 9, kv_heads * head_dim), torch.nan)
        final[:, slots] = torch.randn(2, sum(keys), kv_heads * head_dim).to(dtype).float()
        self.final = final.to(dtype)
        self.new = final[:, new_slots]
        self.cache = final.index_fill(1, new_slots, torch.nan).to(dtype)
        self.queries = torch.randn(sum(queries), kv_heads * group * head_dim).to(dtype).float()

    def run(self, library, batch=None, queries=None, scales=(1, 1)):
        queries = self.queries if queries is None else queries
        out = torch.full_like(queries, torch.nan)
        new = tuple(self.new)
        cache = tuple(self.cache)
        batch = batch or self.batch
        attend(library, batch, queries, new, cache, self.head_dim, self.scale, out, scales)
        return out

    def expected(self):
        return reference.attend(
            self.batch, self.queries, tuple(self.final.float()), self.head_dim, self.scale
        )


@given(
    st.lists(
        st.tuples(st.integers(0, 300), st.sampled_from([1, 1, 2, 5, 17, 140])),
        min_size=1,
        max_size=3,
    ),
    st.integers(1, 3),
    st.sampled_from([1, 3, 4, 6, 8, 12]),
    st.sampled_from([2, 24, 64, 128]),
    st.none() | st.integers(1, 200),
    st.sampled_from(list(CACHE_DTYPES)),
)
@example([(0, 700), (1500, 1)], 2, 4, 128, 257, torch.bfloat16)
@example([(255, 1), (256, 1), (600, 1)], 2, 8, 128, None, torch.bfloat16)
@example([(3, 40), (130, 1)], 1, 2, 256, None, torch.float32)
def test_attention_matches_the_reference(
    library, requests, kv_heads, group, head_dim, window, dtype
):
    case = Case(requests, kv_heads, group, head_dim, window, dtype)
    found = case.run(library)
    torch.testing.assert_close(found.double(), case.expected(), atol=TOLERANCES[dtype], rtol=0)
    torch.testing.assert_close(
        case.cache.float(), case.final.float(), atol=0, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize("new", [1, 30], ids=["decode", "prefill"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_first_query_sees_its_own_key_and_exactly_the_window_before(library, new, dtype):
    case = Case([(200, new)], 2, 4, 32, 8, dtype)
    case.cache[:, case.batch.slots[: 200 - 8]] = torch.nan
    assert case.run(library).isfinite().all()
    case.cache[:, case.batch.slots[200 - 8]] = torch.nan
    assert case.run(library)[0].isnan().all()


@pytest.mark.parametrize("new", [3, 30], ids=["drafts", "prefill"])
@pytest.mark.parametrize("dtype", CACHE_DTYPES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_value_that_is_not_finite_spoils_exactly_the_queries_that_see_it(
    library, new, dtype, value
):
    case = Case([(20, new)], 1, 2, 32, 8, dtype)
    case.new[1, 1, 5] = value
    spoilt = case.run(library).isnan().any(1)
    assert spoilt.tolist() == [1 <= query <= 1 + 8 for query in range(new)]


@pytest.mark.parametrize("dtype", FP8_DTYPES)
def test_fp8_cache_rounds_as_pytorch_does_and_saturates(library, dtype):
    case = Case([(0, 256)], 1, 1, 256, 1, dtype)
    most = torch.finfo(dtype).max
    every_half = torch.arange(2**16).short().view(torch.float16).float().nan_to_num(0)
    case.new = every_half.view(256, 256).expand(2, -1, -1).contiguous()
    case.run(library)
    expected = case.new.clamp(-most, most).to(dtype).view(torch.uint8)
    assert torch.equal(case.cache.view(torch.uint8)[:, case.batch.new_slots], expected)


@pytest.mark.parametrize("dtype", FP8_DTYPES)
def test_scales_bring_keys_and_values_into_an_fp8_cache_and_back(library, dtype):
    case = Case([(50, 1), (50, 30)], 2, 4, 32, None, dtype)
    expected = case.expected()
    scales = (2.0**20, 2.0**-20)
    case.new = case.new * torch.tensor(scales).view(2, 1, 1)
    case.scale = case.scale / scales[0]
    found = case.run(library, scales=scales) / scales[1]
    torch.testing.assert_close(found.double(), expected, atol=TOLERANCES[dtype], rtol=0)


def test_threads_that_part_the_heads_change_no_bit(library):
    case = Case([(140, 1)], 5, 4, 128, None, torch.bfloat16)
    usual = torch.get_num_threads()
    try:
        found = [(torch.set_num_threads(n), case.run(library))[1] for n in (1, 4, 7, 64)]
    finally:
        torch.set_num_threads(usual)
    torch.testing.assert_close(found[0].double(), case.expected(), atol=4 * 2**-9, rtol=0)
    assert all(torch.equal(found[0], other) for other in found)


def test_huge_scores_do_not_overflow(library):
    case = Case([(100, 1), (100, 40)], 1, 4, 16, None, torch.float32, sharpness=200)
    torch.testing.assert_close(case.run(library).double(), case.expected(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_result_does_not_depend_on_where_a_prompt_was_cut(library, dtype):
    case = Case([(0, 400)], 1, 4, 32, 150, dtype)
    whole = case.run(library)
    start = 333 - 150
    slots = case.batch.slots[start:]
    new_slots = case.batch.new_slots
    rest = PagedBatch(slots, new_slots, [400 - start], [400 - 333], [start], 150)
    assert torch.equal(case.run(library, rest, case.queries[333:]), whole[333:])


@pytest.mark.parametrize("slot", [-1, 10**6])
@pytest.mark.parametrize("table", ["slots", "new_slots"])
def test_slot_outside_the_cache_is_refused(library, table, slot):
    case = Case([(5, 3)], 1, 1, 8, None, torch.float32)
    getattr(case.batch, table)[1] = slot
    with pytest.raises(IndexError):
        case.run(library)


@pytest.mark.parametrize("half", [0, 1], ids=["key", "value"])
def test_number_too_large_for_float16_spoils_only_its_own_request(library, half):
    case = Case([(5, 3), (5, 1)], 1, 1, 8, None, torch.float16)
    case.new[half, 1, 2] = -7e4
    assert case.run(library).isnan().any(1).tolist() == [False, True, True, False]


def test_batch_of_another_size_is_refused(library):
    case = Case([(5, 3)], 1, 1, 8, None, torch.float32)
    with pytest.raises(ValueError, match="as many queries"):
        case.run(library, queries=case.queries[:2])


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_draft_has_the_same_bits_as_when_it_is_decoded(library, window, dtype):
    case = Case([(760, 12)], 2, 4, 32, window, dtype)
    batch = dataclasses.replace(case.batch, rounding=Rounding.AS_DECODE)
    together = case.run(library, batch)
    for draft in range(12):
        keys = 761 + draft
        alone = PagedBatch(batch.slots[:keys], batch.new_slots, [keys], [1], [0], window)
        assert torch.equal(case.run(library, alone, case.queries[draft, None])[0], together[draft])


def int8_case(requests, head_dim):
    """All keys are new, and the heads' sizes differ by orders of magnitude."""
    case = Case(requests, 3, 4, head_dim, 100, torch.bfloat16)
    slots = case.batch.slots
    sizes = 10 ** torch.randint(-6, 1, (2, len(slots), 3)).float()
    case.new = case.final[:, slots].float() * sizes.repeat_interleave(head_dim, 2)
    case.batch = dataclasses.replace(case.batch, new_slots=slots)
    case.cache = torch.zeros(case.cache.shape, dtype=torch.int8)
    return case


@pytest.mark.parametrize("head_dim", [16, 24, 128])
def test_int8_cache_rounds_each_head_by_itself_and_is_read_as_it_stands(library, head_dim):
    case = int8_case([(300, 1), (130, 40), (20, 2)], head_dim)
    found = case.run(library)
    case.final = reference.read_int8_cache(case.cache, head_dim)
    heads = case.new.unflatten(2, (-1, head_dim))
    errors = (case.final[:, case.batch.slots].view(heads.shape) - heads).abs()
    steps = errors / heads.abs().amax(3, keepdim=True) * 125
    assert steps[..., :16].max() <= 1
    assert (steps[..., 16:] <= 0.5).all()
    torch.testing.assert_close(
        found.double(), case.expected(), atol=TOLERANCES[torch.bfloat16], rtol=0
    )


@pytest.mark.parametrize("new", [1, 30], ids=["decode", "prefill"])
@pytest.mark.parametrize("half", [0, 1], ids=["key", "value"])
def test_int8_cache_keeps_a_nan_from_the_tokens_before_it(library, new, half):
    case = int8_case([(20, new)], 32)
    case.new[half, -1, 5] = torch.nan
    assert case.run(library).isnan().any(1).tolist() == [False] * (new - 1) + [True]


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_invariant_query_has_the_same_bits_alone_as_in_its_prompt(library, window, dtype):
    case = Case([(0, 230)], 2, 3, 24, window, dtype)
    batch = dataclasses.replace(case.batch, rounding=Rounding.AS_PREFILL)
    whole = case.run(library, batch)
    assert torch.equal(case.run(library, batch.with_queries([1]), case.queries[-1:]), whole[-1:])
