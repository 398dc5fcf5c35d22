import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sglang_cohere.cpu.sampling import draw_tokens
from support import kernel_reference as reference

DRAWS = 2000


def draw(library, probabilities, top_k, top_p, min_p, draws=DRAWS):
    settings = (torch.full((draws,), value, dtype=torch.float64) for value in (top_k, top_p, min_p))
    return draw_tokens(library, probabilities.expand(draws, -1), *settings)


@settings(max_examples=15)
@given(
    st.integers(1, 1200),
    st.sampled_from([0.0, 1.0, 4.0]),
    st.sampled_from([1, 3, 40, 2**30]),
    st.sampled_from([1e-9, 0.31, 0.93, 1.0]),
    st.sampled_from([0.0, 0.05]),
)
@example(1100, 2.0, 2**30, 1.0, 0.0)
def test_draws_follow_the_filtered_distribution(library, vocabulary, spread, top_k, top_p, min_p):
    torch.manual_seed(0)
    probabilities = (torch.randn(vocabulary) * spread).softmax(0)
    expected = reference.sampling_distribution(probabilities, top_k, top_p, min_p)
    counts = draw(library, probabilities, top_k, top_p, min_p).bincount(minlength=vocabulary)
    assert not counts[expected == 0].any()
    # Kolmogorov's test at one in a million, in order of id and in order of probability.
    for order in (torch.arange(vocabulary), probabilities.argsort()):
        assert (counts / DRAWS - expected)[order].cumsum(0).abs().max() < 2.7 / DRAWS**0.5


def test_top_k_of_one_breaks_ties_like_argmax(library):
    assert set(draw(library, torch.tensor([0.1, 0.3, 0.3, 0.3]), 1, 1, 0).tolist()) == {1}


def test_seed_of_torch_decides_the_draws(library):
    def draws(seed):
        torch.manual_seed(seed)
        return draw(library, torch.full((999,), 1 / 999), 500, 0.9, 0, draws=20).tolist()

    assert draws(1) == draws(1) != draws(2)


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_row_with_no_probability_is_an_error(library, value):
    with pytest.raises(FloatingPointError):
        draw(library, torch.full((50,), value), 5, 1, 0, draws=2)
