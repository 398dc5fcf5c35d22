"""Our Triton kernels against their references, on a GPU or in Triton's interpreter."""

import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_cohere.evals.random_model import COMMAND_R7B
from sglang_cohere.gpu import reference, self_check
from sglang_cohere.gpu.heads import prepare_heads
from sglang_cohere.gpu.norm import add_norm
from sglang_cohere.gpu.product import MAX_TOKENS, multiply
from sglang_cohere.gpu.routing import route_by_sigmoid
from sglang_cohere.spec import NormSpec, parse_spec

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
pytestmark = [] if IS_INTERPRETED else pytest.mark.gpu

few = settings(max_examples=20)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
norms = st.builds(NormSpec, st.just(1e-5), st.booleans())
tokens = st.integers(1, 4)


def draw(dtype, *shape, scale=1):
    generator = torch.Generator().manual_seed(sum(shape) + scale)
    return ((torch.randn(shape, generator=generator) + 0.5) * scale).to(DEVICE, dtype)


def assert_close(found, expected):
    limit = self_check.tolerance(expected.dtype) * expected.abs().max().item()
    torch.testing.assert_close(found, expected, atol=limit, rtol=0)


@few
@given(dtypes, tokens, st.sampled_from([2, 108, 4096, 12288]), norms, st.booleans())
def test_norm_matches_and_leaves_its_inputs(dtype, count, width, spec, adds):
    # Squares of these overflow float16.
    residual = draw(dtype, count, width, scale=1000)
    inputs = residual, draw(dtype, count, width, scale=300) if adds else None, draw(dtype, width)
    before = residual.clone()
    for pair in zip(add_norm(*inputs, spec), reference.add_norm(*inputs, spec), strict=True):
        assert_close(*pair)
    assert torch.equal(residual, before)


@few
@given(
    dtypes,
    tokens,
    st.sampled_from([(1, 1), (6, 2), (18, 9), (32, 8)]),
    st.sampled_from([24, 64, 128]),
    st.sampled_from([(True, True), (True, False), (False, True), (False, False)]),
    norms,
)
def test_heads_match_and_leave_their_neighbours(dtype, count, heads, dim, steps, spec):
    widths = [heads[0] * dim, heads[1] * dim, heads[1] * dim, 7]
    weights = tuple(draw(dtype, rows, dim) for rows in heads) if steps[0] else None
    table = draw(torch.float32, 50, dim) if steps[1] else None
    positions = torch.arange(49, 0, -13, device=DEVICE)[:count]
    found = draw(dtype, count, sum(widths))
    expected = draw(dtype, count, sum(widths))
    settings = dim, weights, spec, table, positions
    q = prepare_heads(*found.split(widths, 1)[:3], *settings)
    assert_close(q, reference.prepare_heads(*expected.split(widths, 1)[:3], *settings))
    assert q.is_contiguous()
    assert_close(found, expected)
    assert torch.equal(found[:, -7:], expected[:, -7:])


@pytest.mark.parametrize("prepare", [prepare_heads, reference.prepare_heads])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_value_that_is_not_finite_becomes_zero_and_its_key_nan(prepare, dtype):
    q, k, v = torch.ones(3, 2, 24, dtype=dtype, device=DEVICE)
    v[1, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    prepare(q, k, v, 24, None, NormSpec(1e-5, True), None, torch.arange(2, device=DEVICE))
    assert k.isnan().nonzero().tolist() == (v == 0).nonzero().tolist() == [[1, 0], [1, 1], [1, 2]]


@few
@given(
    # The interpreter's matrix product has no bfloat16.
    st.sampled_from([torch.float16] + [torch.bfloat16] * (not IS_INTERPRETED)),
    st.sampled_from([1, 2, 7, MAX_TOKENS]),
    st.sampled_from([1, 6, 64, 202]),
    st.sampled_from([24, 108, 1024, 2500]),
)
def test_product_matches_and_reads_only_its_rows(dtype, count, outputs, inputs):
    def among_nans(rows, spare):
        whole = torch.full((rows + 1, inputs + spare), torch.nan, dtype=dtype, device=DEVICE)
        return whole[:rows, :inputs].copy_(draw(dtype, rows, inputs, scale=1 + spare) - 1)

    factors = among_nans(count, 3), among_nans(outputs, 0)
    assert_close(multiply(*factors), reference.multiply(*factors))


@few
@given(dtypes, tokens, st.sampled_from([(2, 2), (6, 3), (128, 8), (160, 6)]), st.booleans())
def test_routing_matches_and_breaks_ties_by_number(dtype, count, experts, ties):
    logits = draw(dtype, count, experts[0], scale=3)
    logits = logits.round() if ties else logits
    weights, chosen = route_by_sigmoid(logits, experts[1])
    expected = reference.route_by_sigmoid(logits, experts[1])
    assert_close(weights, expected[0])
    assert torch.equal(chosen, expected[1])


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_routing_of_a_padding_row_names_experts_that_exist_and_differ(value):
    _, chosen = route_by_sigmoid(torch.full((1, 6), value, device=DEVICE), 3)
    assert chosen.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_start_up_check_passes_at_real_shapes_and_names_a_wrong_kernel(dtype, monkeypatch):
    spec = parse_spec({**COMMAND_R7B, "use_qk_norm": True})
    arguments = spec, self_check.RankSizes(32, 8), dtype, DEVICE
    assert self_check.find_mismatch(*arguments) is None
    monkeypatch.setattr(self_check, "prepare_heads", lambda q, *_: q)
    assert "the rotary embedding is off" in self_check.find_mismatch(*arguments)
    monkeypatch.setattr(self_check, "add_norm", None)
    assert "TypeError" in self_check.find_mismatch(*arguments)
