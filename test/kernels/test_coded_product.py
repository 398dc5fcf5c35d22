import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from sglang_cohere.cpu.abi import DTYPES, FACTOR_DTYPES, Epilogue, Nibbles
from sglang_cohere.cpu.matrices.checkpoint_matrix import (
    CodedRows,
    Coding,
    Factor,
    QuantisedMatrix,
    grid_codes,
)
from sglang_cohere.cpu.matrices.packed import Part
from sglang_cohere.cpu.matrices.repack import repack
from sglang_cohere.weights.formats.gguf_blocks import BLOCK_TYPES
from sglang_cohere.weights.formats.gguf_grids import coding_of
from support import kernel_reference as reference

FP8 = Coding(8, is_fp8=True)
SMALL_TABLE = Coding(4, table=(0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -7.5))
LARGE_TABLE = Coding(4, table=(-8191, 8191, *(level**4 for level in range(-6, 8))))
BYTE_TABLE = Coding(4, table=(-63, 63, *range(-40, 44, 6)))
SYMMETRIC = [
    *map(Coding.symmetric, range(2, 9)),
    Coding(1, table=(-1, 1)),
    BYTE_TABLE,
    SMALL_TABLE,
    LARGE_TABLE,
    FP8,
]
WITH_OFFSETS = [Coding(bits, zero) for bits in (2, 4, 5, 6, 8) for zero in (0, 2 ** (bits - 1) - 1)]


def described(coding, codes, scales, offsets=(), positions=None):
    def unpack(rows):
        cut = {id(f): f._replace(values=f.values[rows]) for f in scales + offsets}
        return CodedRows(codes[rows], *(tuple(cut[id(f)] for f in fs) for fs in (scales, offsets)))

    rows, columns = map(range, codes.shape)
    return QuantisedMatrix("test", coding, 99, unpack, rows, columns, positions)


def random_matrix(coding, outputs, inputs, span, dtypes, shuffled):
    """Two dtypes give two levels of scales, and zero points that count in the second."""

    def factor(dtype, span):
        values = torch.randn(outputs, -(-inputs // span))
        return Factor((values * 30 if dtype.itemsize == 1 else values).to(dtype), span)

    codes = torch.randint(2**coding.bits, (outputs, inputs), dtype=torch.uint8)
    if coding.is_fp8:
        codes[codes & 127 == 127] = 1
    scales = tuple(factor(dtype, span * 8**level) for level, dtype in enumerate(dtypes))
    offsets = (factor(dtypes[0], span), *scales[1:]) if coding in WITH_OFFSETS else ()
    return described(coding, codes, scales, offsets, torch.randperm(inputs) if shuffled else None)


def exact_inputs(tokens, inputs):
    """Every run of these rounds without loss, however the inputs are ordered."""
    return torch.randint(-1, 2, (tokens, inputs)) * 2.0 ** torch.randint(-3, 0, (tokens, 1))


@pytest.mark.parametrize("coding", SYMMETRIC + WITH_OFFSETS, ids=lambda c: f"{c.bits}-{c.zero}")
def test_every_coding_is_multiplied_across_depth_blocks_and_tiles(library, coding):
    torch.manual_seed(0)
    source = random_matrix(coding, 70, 2400, 32, (torch.int8, torch.float16), shuffled=False)
    matrix = repack(library, source, "y", Part(70))
    weights = source.dequantise().double()
    for tokens in (1, 2, 3, 5, 29, 210):
        x = torch.randint(-127, 128, (tokens, 2400)).float()
        out = torch.empty(tokens, 70)
        x[:, ::16] = 127
        matrix.multiply(x, {"y": out})
        assert (out - x.double() @ weights.T).abs().max() < 1e-5 * out.abs().max()


@pytest.mark.parametrize("kind", [kind for kind, (coding, _) in BLOCK_TYPES.items() if not coding])
def test_every_grid_is_multiplied_across_depth_blocks_and_tiles(library, kind):
    torch.manual_seed(0)
    coding = coding_of(kind)
    indices = torch.randint(len(coding.grid) // 4, (70, 2400 // coding.grid_width))
    codes = grid_codes(indices, torch.randint(256, (70, 300)) if coding.has_signs else None)
    steps = Factor(2 * torch.randint(16, (70, 150), dtype=torch.int8) + 1, 16, Nibbles.ODD)
    source = described(coding, codes, (steps, Factor(torch.randn(70, 10).half(), 256)))
    matrix = repack(library, source, "y", Part(70))
    weights = source.dequantise()
    torch.testing.assert_close(matrix.read(torch.arange(70)), weights)
    for tokens in (1, 2, 5, 29):
        x = exact_inputs(tokens, 2400)
        matrix.multiply(x, {"y": (out := torch.empty(tokens, 70))})
        assert (out - x.double() @ weights.double().T).abs().max() < 1e-5 * out.abs().max()


@given(
    st.sampled_from(SYMMETRIC + WITH_OFFSETS),
    st.integers(1, 300),
    st.tuples(st.integers(0, 100), st.integers(1, 500)),
    st.sampled_from([4, 16, 24, 32, 64, 128, 1000]),
    st.tuples(st.sampled_from(list(DTYPES)))
    | st.tuples(st.sampled_from(list(FACTOR_DTYPES)), st.sampled_from(list(DTYPES))),
    st.booleans(),
    st.sampled_from([Epilogue.STORE, Epilogue.ADD, Epilogue.GATE]),
)
@example(SMALL_TABLE, 70, (0, 512), 16, (torch.float8_e4m3fn, torch.float32), False, Epilogue.ADD)
@example(Coding(4), 64, (96, 384), 32, (torch.int8, torch.float16), False, Epilogue.GATE)
def test_any_share_of_any_layout_keeps_its_values(
    library, coding, outputs, columns, span, dtypes, shuffled, epilogue
):
    torch.manual_seed(0)
    whole = random_matrix(coding, outputs + 3, sum(columns) + 5, span, dtypes, shuffled)
    source = whole[3:, columns[0] : sum(columns)]
    weights = whole.dequantise()[3:, columns[0] : sum(columns)]
    matrix = repack(library, source, "y", Part(outputs, epilogue))
    size = float(weights.abs().max())
    found = matrix.read(torch.arange(outputs))
    torch.testing.assert_close(found, weights, atol=2e-7 * size, rtol=0)

    x = exact_inputs(7, columns[1])
    out = torch.randn(7, outputs)
    expected = reference.multiply(x, [weights], epilogue, out.clone())
    matrix.multiply(x, {"y": out})
    torch.testing.assert_close(out.double(), expected, atol=2e-5 * max(size, 1), rtol=2e-5)


@pytest.mark.parametrize("coding", SYMMETRIC[:-1], ids=lambda coding: f"{coding.bits}-bit")
@pytest.mark.parametrize("tokens", [1, 7, 15])
def test_largest_sums_do_not_overflow(library, coding, tokens):
    codes = torch.tensor([0, 1, 7 % 2**coding.bits, 2**coding.bits - 1], dtype=torch.uint8)
    source = described(coding, codes[:, None].repeat(1, 256), (Factor(torch.ones(4, 2), 128),))
    matrix = repack(library, source, "y", Part(4))
    out = torch.empty(tokens, 4)
    for value in (127.0, -127.0):
        matrix.multiply(torch.full((tokens, 256), value), {"y": out})
        torch.testing.assert_close(out[-1], source.dequantise().sum(1) * value, atol=0, rtol=1e-6)


@pytest.mark.parametrize(
    ("coding", "code", "scale"), [(FP8, 0xFF, 1.0), (Coding.symmetric(4), 3, torch.inf)]
)
def test_weight_that_is_not_finite_is_refused(library, coding, code, scale):
    codes = torch.full((1, 32), code, dtype=torch.uint8)
    source = described(coding, codes, (Factor(torch.tensor([[scale]]), 32),))
    with pytest.raises(FloatingPointError):
        repack(library, source, "y", Part(1))
