"""The routed experts, and what a vision tower needs of the other kernels."""

import dataclasses
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_cohere.cpu.abi import Epilogue
from sglang_cohere.cpu.attention import PagedBatch, attend_within_tiles
from sglang_cohere.cpu.experts import PackedExperts
from sglang_cohere.cpu.matrices.onednn import MIN_TOKENS, OneDnnMatrix
from sglang_cohere.cpu.matrices.packed import PackedMatrix, Part
from sglang_cohere.cpu.matrices.storage import Storage
from sglang_cohere.cpu.norm import Norm
from sglang_cohere.spec import ExpertsSpec
from support import kernel_reference as reference

HIDDEN, WIDTH = 52, 37
SPEC = ExpertsSpec(5, 2, True, True, 0, 1, frozenset(), 0)
NORM = Norm(torch.linspace(0.5, 1.5, HIDDEN)[None], 1e-5, True)


def build(library, spec, storage, held=None):
    """The layer, and its weights as the reference takes them."""
    generator = torch.Generator().manual_seed(0)
    held = held or range(spec.count)

    def draw(*shape):
        return torch.randn(shape, generator=generator) / shape[1] ** 0.5

    router = draw(spec.count, HIDDEN)
    experts = [(draw(WIDTH, HIDDEN), draw(WIDTH, HIDDEN), draw(HIDDEN, WIDTH)) for _ in router]
    with mock.patch("sglang_cohere.cpu.matrices.storage.active_library", return_value=library):
        layer = PackedExperts(spec, storage, HIDDEN, held, range(WIDTH))
        layer.gate.weight.weight_loader(None, router)
        for index in held:
            own = layer.experts[str(index)]
            (gate, up, down) = experts[index]
            own.gate_up_proj.weight.weight_loader(None, gate, 0)
            own.gate_up_proj.weight.weight_loader(None, up, 1)
            own.down_proj.weight.weight_loader(None, down)
    return (
        layer,
        router,
        [expert if index in held else None for index, expert in enumerate(experts)],
    )


def run(layer, x, keep_residual=True):
    layer.bind(result := x.clone(), NORM, keep_residual)()
    return result


@settings(max_examples=12)
@given(
    tokens=st.sampled_from([1, 3, 17, 450]),
    sizes=st.sampled_from([(1, 1), (5, 2), (5, 5), (19, 3)]),
    rule=st.sampled_from([(True, True), (True, False), (False, True)]),
    scale=st.sampled_from([1, 0.5]),
    separate=st.booleans(),
)
def test_experts_match_the_reference(library, tokens, sizes, rule, scale, separate):
    spec = ExpertsSpec(*sizes, *rule, 0, scale, frozenset(), 0)
    layer, *weights = build(
        library, spec, Storage(torch.float32, None, "any" if separate else None)
    )
    x = torch.randn(tokens, HIDDEN, generator=torch.Generator().manual_seed(tokens))
    expected = x + reference.run_experts(reference.normalise(x, NORM), *weights, spec)
    torch.testing.assert_close(run(layer, x).double(), expected, atol=2e-5, rtol=1e-5)


def test_later_rank_brings_only_its_own_experts_and_no_residual(library):
    layer, *weights = build(library, SPEC, Storage(torch.float32, None), held=range(3, 5))
    x = torch.randn(9, HIDDEN, generator=torch.Generator().manual_seed(1))
    expected = reference.run_experts(reference.normalise(x, NORM), *weights, SPEC)
    torch.testing.assert_close(run(layer, x, False).double(), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("width", [None, "int8"])
def test_tokens_result_does_not_depend_on_its_batch(library, width):
    layer, *_ = build(library, dataclasses.replace(SPEC, active=3), Storage(torch.bfloat16, width))
    x = torch.randn(200, HIDDEN, generator=torch.Generator().manual_seed(2))
    assert torch.equal(run(layer, x)[150:152], run(layer, x[150:152]))


def test_token_that_is_not_a_number_spoils_only_itself(library):
    layer, *_ = build(library, SPEC, Storage(torch.float32, None))
    x = torch.ones(3, HIDDEN).cumsum(1)
    x[1] = torch.nan
    assert run(layer, x).isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("kind", "dtype", "error"),
    [(PackedMatrix, torch.float32, 1e-5), (OneDnnMatrix, torch.bfloat16, 0.05)],
)
def test_bias_comes_before_gelu(library, kind, dtype, error):
    generator = torch.Generator().manual_seed(3)
    x, weight, bias = (
        torch.randn(s, generator=generator) for s in ((MIN_TOKENS, 20), (531, 20), (531,))
    )
    matrix = kind(library, 20, {"y": Part(531, Epilogue.GELU, bias)}, dtype)
    out = torch.empty(len(x), 531)
    matrix.write(weight / 4, "y")
    matrix.multiply(x, {"y": out})
    joined = torch.cat([x, torch.ones(len(x), 1)], 1), [torch.cat([weight / 4, bias[:, None]], 1)]
    assert (out - reference.multiply(*joined, Epilogue.GELU, out)).abs().max() < error


@pytest.mark.parametrize("patches", [4, 36, 201])
def test_patch_sees_its_whole_tile_and_no_other(library, patches):
    heads = torch.randn(3, 2 * patches, 3 * 10, generator=torch.Generator().manual_seed(4)).unbind()
    slots = torch.arange(2 * patches)
    sizes = [patches] * 2
    batch = PagedBatch(slots, slots, sizes, sizes, [0, 0], None, both_ways=True)
    expected = reference.attend(batch, heads[0], heads[1:], 10, 10**-0.5)
    found = attend_within_tiles(library, heads, 10, patches)
    torch.testing.assert_close(found.double(), expected, atol=1e-5, rtol=1e-5)
