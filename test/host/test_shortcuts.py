"""Each shortcut gives what SGLang's own way does."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from sglang_cohere.host.cpu.shortcuts import ProfiledSpan, look_up_slots, pick_best_tokens

_UNITS = 12


@given(
    slots=st.lists(st.integers(-2, 2 * _UNITS), max_size=4),
    page=st.sampled_from([1, 1, 2]),
    ranks=st.sampled_from([1, 1, 2]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_slots_are_those_of_sglangs_translation(slots, page, ranks, dtype):
    ids = _half_bound_ids(page)
    slots = torch.tensor(slots, dtype=dtype)
    stock = type(ids)._translate
    found = look_up_slots(stock, ids, slots, dcp_size=ranks, out=None)
    torch.testing.assert_close(found, stock(ids, slots, dcp_size=ranks))


def test_slots_go_where_the_caller_wants_them():
    ids = _half_bound_ids(page=1)
    out = torch.ones(3, dtype=torch.int64)
    look_up_slots(type(ids)._translate, ids, torch.tensor([2]), dcp_size=1, out=out, out_width=3)
    assert out.tolist() == [5, 0, 0]


@given(st.integers(1, 20), st.integers(1, 70), st.sampled_from([torch.float32, torch.bfloat16]))
def test_best_token_is_the_first_of_equals(rows, width, dtype):
    torch.manual_seed(0)
    # Padding beyond the vocabulary is cut off, so the rows are not contiguous.
    logits = torch.randint(4, (rows, width + 3)).log().to(dtype)[:, :width]
    found = pick_best_tokens(lambda x: x.argmax(-1), logits)
    torch.testing.assert_close(found, logits.argmax(-1))


def test_span_is_recorded_only_under_a_profiler():
    with ProfiledSpan("before") as idle, torch.profiler.profile() as profile, ProfiledSpan("under"):
        pass
    assert idle.record is None
    assert "under" in {event.name for event in profile.events()}


def _half_bound_ids(page):
    from sglang.srt.mem_cache.kv.alloc.id_space import UnitIds

    ids = UnitIds(
        num_virtual_ids=_UNITS,
        num_physical_units=_UNITS,
        unit_tokens=page,
        shards_under_dcp=False,
        device="cpu",
    )
    ids.virtual_to_physical[:_UNITS:2] = torch.arange(_UNITS // 2, 0, -1)
    return ids
