"""Several kernel calls in one crossing from Python, on any number of threads."""

import pytest
import torch

from sglang_cohere.cpu.abi import Epilogue
from sglang_cohere.cpu.calls import KernelCalls, beside_previous, in_sequence
from sglang_cohere.cpu.heads import bind_heads
from sglang_cohere.cpu.matrices.packed import PackedMatrix, Part

WIDTH = 320


def product(library, x, out):
    matrix = PackedMatrix(library, WIDTH, {"y": Part(WIDTH, Epilogue.ADD)}, torch.float32)
    matrix.write(torch.randn(WIDTH, WIDTH) / WIDTH, "y")
    return matrix.bind(x, {"y": out})


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("threads", [1, 2, 9])
def test_joined_calls_give_the_bits_of_calls_made_one_by_one(library, tokens, threads):
    torch.manual_seed(0)
    start = torch.randn(3, tokens, WIDTH)
    a, b, c = rows = start.clone()
    layer = [product(library, a, b), beside_previous(product(library, a, c))]
    steps = [*layer, product(library, b, a), product(library, c, a)] * 20
    for step in steps:
        step()
    expected = rows.clone()
    rows.copy_(start)
    joined = in_sequence(steps)
    assert isinstance(joined, KernelCalls)
    usual = torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        joined()
    finally:
        torch.set_num_threads(usual)
    assert torch.equal(rows, expected)


def test_python_step_runs_between_its_neighbours(library):
    a, b, c = torch.ones(3, 1, WIDTH)
    in_sequence([product(library, a, b), b.zero_, product(library, b, c)])()
    assert c.eq(1).all()


def test_nothing_runs_after_a_call_that_fails(library):
    a, b = torch.ones(2, 1, WIDTH)
    outside = bind_heads(library, [(a, None)], 32, torch.ones(4, 32), torch.tensor([4]))
    with pytest.raises(IndexError):
        in_sequence([outside, product(library, a, b)])()
    assert b.eq(1).all()
