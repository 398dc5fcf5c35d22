import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sglang_cohere.cpu.heads import bind_heads, normalise_rows
from sglang_cohere.cpu.norm import Norm
from support import kernel_reference as reference


@given(
    st.integers(1, 30),
    st.integers(1, 5),
    st.sampled_from([6, 24, 128]),
    st.booleans(),
    st.booleans(),
)
def test_heads_are_normalised_then_rotated(library, tokens, heads, head_dim, normed, rotated):
    torch.manual_seed(0)
    table = torch.randn(50, head_dim)
    positions = torch.randint(50, (tokens,))
    parts = torch.randn(tokens, (heads + 1) * head_dim).split([heads * head_dim, head_dim], dim=1)
    norms = [Norm(torch.randn(n, head_dim), 1e-5, True) if normed else None for n in (heads, 1)]
    expected = list(map(reference.normalise, parts, norms))
    if rotated:
        expected = [reference.rotate(part, table, positions) for part in expected]

    pairs = list(zip(parts, norms, strict=True))
    bind_heads(library, pairs, head_dim, table if rotated else None, positions)()

    torch.testing.assert_close(
        torch.cat(parts, 1).double(), torch.cat(expected, 1), atol=2e-5, rtol=0
    )


@given(st.integers(1, 30), st.lists(st.integers(0, 2), min_size=1, max_size=64))
def test_split_pairs_turn_by_their_own_axis(library, tokens, axes):
    torch.manual_seed(0)
    table = torch.randn(50, 2 * len(axes))
    positions = torch.randint(50, (tokens, 3))
    x = torch.randn(tokens, 6 * len(axes))
    expected = reference.rotate_by_axes(x, table, positions, axes)
    bind_heads(library, [(x, None)], 2 * len(axes), table, positions, axes)()
    torch.testing.assert_close(x.double(), expected, atol=2e-5, rtol=0)


@given(st.integers(0, 30), st.sampled_from([7, 64, 4096]), st.booleans())
def test_rows_are_normalised_in_a_copy(library, tokens, width, subtract_mean):
    torch.manual_seed(0)
    x = torch.randn(tokens, width + 5)[:, :width]
    before = x.clone()
    norm = Norm(torch.randn(1, width), 1e-5, subtract_mean)
    found = normalise_rows(library, x, norm)
    torch.testing.assert_close(found.double(), reference.normalise(x, norm), atol=2e-5, rtol=0)
    assert torch.equal(x, before)


@pytest.mark.parametrize("position", [-1, 50])
def test_position_outside_the_table_is_refused(library, position):
    with pytest.raises(IndexError):
        bind_heads(
            library, [(torch.ones(1, 8), None)], 8, torch.ones(50, 8), torch.tensor([position])
        )()
