"""GGUF's Q4_K, Q5_K and Q6_K, which plain AVX2 multiplies in a way of their own."""

import gguf
import numpy as np
import pytest
import torch

from sglang_cohere.cpu.matrices.packed import Part
from sglang_cohere.cpu.matrices.repack import repack
from sglang_cohere.weights.formats.choice import reader_for
from sglang_cohere.weights.formats.reader import Stored

pytestmark = pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K"])
OUTPUTS = 150
# More than one depth block.
INPUTS = 2304
# Where each type keeps its float16 values.
HALVES = {"Q4_K": slice(0, 4), "Q5_K": slice(0, 4), "Q6_K": slice(208, 210)}


def packed_and_dequantised(library, kind, byte=None):
    """Blocks of random bytes, or of one byte. The gguf package gives their weights."""
    number = gguf.GGMLQuantizationType[kind]
    generator = np.random.default_rng(0)
    shape = (OUTPUTS, INPUTS // 256, gguf.GGML_QUANT_SIZES[number][1])
    blocks = generator.integers(256, size=shape, dtype=np.uint8)
    if byte is not None:
        blocks[:] = byte
        if kind == "Q6_K":
            blocks[..., 192:208] = 0x80
    halves = blocks[..., HALVES[kind]].view(np.float16)
    halves[:] = generator.standard_normal(halves.shape) / 64
    blocks = blocks.reshape(OUTPUTS, -1)
    tensors = {"m.qweight": torch.from_numpy(blocks)}
    tensors["m.qweight_type"] = torch.tensor(number, dtype=torch.uint8)
    source = reader_for({"quant_method": "gguf"}).read(Stored(tensors, "m", (OUTPUTS, INPUTS)))
    weights = torch.from_numpy(gguf.dequantize(blocks, number)).double()
    return repack(library, source, "y", Part(OUTPUTS)), weights


def multiply(matrix, x):
    matrix.multiply(x, {"y": (out := torch.full((len(x), OUTPUTS), torch.nan))})
    return out


def test_inputs_that_round_exactly_give_the_exact_product(library, kind):
    torch.manual_seed(0)
    matrix, weights = packed_and_dequantised(library, kind)
    for tokens in (1, 2, 3, 4, 5, 17, 100):
        x = torch.randint(-127, 128, (tokens, INPUTS)).float()
        x[:, ::16] = 127
        x *= 2.0 ** torch.randint(-3, 3, (tokens, INPUTS // 64)).repeat_interleave(64, 1)
        expected = x.double() @ weights.T
        assert (multiply(matrix, x) - expected).abs().max() < 1e-5 * expected.abs().max()


@pytest.mark.parametrize("byte", [0, 0xFF])
def test_largest_sums_do_not_overflow(library, kind, byte):
    matrix, weights = packed_and_dequantised(library, kind, byte)
    for tokens in (1, 4):
        for value in (127.0, -127.0):
            expected = (weights.sum(1) * value).expand(tokens, -1)
            found = multiply(matrix, torch.full((tokens, INPUTS), value))
            assert (found - expected).abs().max() <= 1e-5 * expected.abs().max()


def test_token_gets_the_same_bits_in_any_batch(library, kind):
    torch.manual_seed(0)
    matrix, _ = packed_and_dequantised(library, kind)
    x = torch.randn(23, INPUTS)
    whole = multiply(matrix, x)
    for tokens in (1, 2, 7):
        assert torch.equal(multiply(matrix, x[-tokens:]), whole[-tokens:])


def test_outlier_coarsens_no_input_beyond_its_64(library, kind):
    """The outlier's own column is taken off again, so only the others' rounding is left."""
    torch.manual_seed(0)
    matrix, weights = packed_and_dequantised(library, kind)
    x = torch.randn(4, INPUTS)
    x[:, :64] = 0
    x[:, 5] = 1000
    rest = x[:, 64:].double() @ weights[:, 64:].T
    assert (multiply(matrix, x) - 1000 * weights[:, 5] - rest).norm() < 0.008 * rest.norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_input_that_is_not_finite_spoils_only_its_own_token(library, kind, value):
    matrix, _ = packed_and_dequantised(library, kind)
    x = torch.ones(3, INPUTS)
    x[1, 700] = value
    assert multiply(matrix, x).isnan().sum(1).tolist() == [0, OUTPUTS, 0]
    assert multiply(matrix, x[1:2]).isnan().all()
