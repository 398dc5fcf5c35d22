"""The path for AMX. PyTorch runs it on any CPU, only slowly."""

import pytest
import torch

from sglang_cohere.cpu.abi import Epilogue
from sglang_cohere.cpu.library import active_library
from sglang_cohere.cpu.matrices import storage
from sglang_cohere.cpu.matrices.onednn import MIN_TOKENS, OneDnnMatrix
from sglang_cohere.cpu.matrices.packed import Part
from sglang_cohere.cpu.norm import Norm
from support import kernel_reference as reference


@pytest.mark.parametrize("epilogue", Epilogue)
@pytest.mark.parametrize("tokens", [3, MIN_TOKENS])
def test_product_matches_the_reference_on_both_sides_of_the_threshold(epilogue, tokens):
    torch.manual_seed(0)
    part = Part(530, epilogue)
    matrix = OneDnnMatrix(active_library(), 45, {"other": Part(20), "y": part}, torch.bfloat16)
    weights = [(torch.randn(530, 45) / 7).bfloat16() for _ in range(part.halves)]
    for half, weight in enumerate(weights):
        matrix.write(weight, "y", half=half)
    x = torch.randn(tokens, 45)
    out = torch.randn(tokens, 530)
    norm = Norm(torch.randn(1, 45), 1e-5, True)
    expected = reference.multiply(reference.normalise(x, norm), weights, epilogue, out.clone())
    matrix.multiply(x, {"y": out}, norm)
    # The inputs and the sums are each rounded to bfloat16.
    assert (out - expected).norm() / expected.norm() < 2**-7


def test_only_bfloat16_on_an_amx_cpu_takes_this_path(monkeypatch):
    def takes_it(*arguments):
        return isinstance(storage.Storage(*arguments).matrix(64, {"y": Part(1)}), OneDnnMatrix)

    monkeypatch.setattr(storage, "has_amx", lambda: True)
    assert takes_it(torch.bfloat16, None)
    assert not takes_it(torch.float32, None)
    assert not takes_it(torch.bfloat16, "int8")
    monkeypatch.setattr(storage, "has_amx", lambda: False)
    assert not takes_it(torch.bfloat16, None)
