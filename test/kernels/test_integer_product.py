import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sglang_cohere.cpu.abi import DTYPES
from sglang_cohere.cpu.matrices.packed import Part
from sglang_cohere.cpu.matrices.quantiser import IntegerLayout, QuantisingMatrix
from sglang_cohere.cpu.matrices.storage import LAYOUTS
from support import kernel_reference as reference

ours = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def product(matrix, x):
    out = torch.full((len(x), matrix.parts["y"].outputs), torch.nan)
    matrix.multiply(x, {"y": out})
    return out


def quantised(library, weights, layout, sample=None):
    outputs, inputs = weights.shape
    matrix = QuantisingMatrix(library, inputs, {"y": Part(outputs)}, layout, sample is not None)
    matrix.write(weights, "y")
    if sample is not None:
        matrix.balance(sample)
    return matrix


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def codes_of(lines, bits):
    """A step's first codes are its lines' low bits. Their top bits, joined, hold the others."""
    steps = lines.long().unflatten(1, (-1, bits // math.gcd(bits, 8))).unbind(2)
    tops = sum(line >> bits << index * (8 - bits) for index, line in enumerate(steps))
    others = [tops >> shift for shift in range(0, len(steps) * (8 - bits), bits)]
    return torch.stack([*steps, *others], dim=2) % 2**bits


@ours
@given(st.integers(1, 20), st.integers(1, 700), st.integers(1, 50))
def test_inputs_are_scaled_rotated_and_rounded(library, layout, tokens, inputs, outputs):
    torch.manual_seed(0)
    x = torch.randn(tokens, inputs) * torch.randn(inputs).exp()
    matrix = quantised(library, torch.randn(outputs, inputs), layout, sample=x)
    codes = codes_of(matrix.weight.permute(0, 2, 1, 3).flatten(0, 1)[:outputs], layout.bits)
    scales = matrix.scales[0].values.mT.flatten(0, 1)[:outputs].double()
    levels = codes.flatten(1).double() - 2 ** (layout.bits - 1)
    weights = levels * scales.repeat_interleave(layout.group, 1)
    rotated = reference.rotate_groups(x * matrix.input_scales[:inputs], layout.group)
    expected = reference.round_inputs(rotated, 32 if layout.bits == 5 else layout.group) @ weights.T
    # A rare tie may round the other way, which moves one token's results.
    errors = (product(matrix, x) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 1e-4
    assert errors.max() < 1e-2


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize(("name", "error"), [("int8", 0.007), ("int5", 0.048), ("int4", 0.095)])
def test_rounding_error_is_that_of_normal_weights_even_with_outliers(library, name, error, dtype):
    torch.manual_seed(0)
    weights = (torch.randn(75, 1024) * torch.randn(75, 1024).exp()).to(dtype)
    matrix = quantised(library, weights, LAYOUTS[name])
    assert relative_error(matrix.read(torch.arange(75)), weights) < error


@pytest.mark.parametrize(("bits", "error"), [(5, 0.047), (6, 0.024)])
def test_each_further_bit_halves_the_error(library, bits, error):
    torch.manual_seed(0)
    weights = torch.randn(75, 1000)
    x = torch.randn(9, 1000)
    matrix = quantised(library, weights, IntegerLayout(bits, group=64))
    values = matrix.read(torch.arange(75))
    assert relative_error(values, weights) < error
    assert relative_error(product(matrix, x), x @ values.T) < 0.01


def inputs_with_directions(tokens, inputs, directions):
    """Nine tenths of their energy lie in a few directions, which no single channel shows."""
    strong = torch.randn(2, tokens, directions) @ torch.randn(directions, inputs)
    return 3 * strong / max(directions, 1) ** 0.5 + torch.randn(2, tokens, inputs)


@pytest.mark.parametrize(("directions", "most"), [(12, 0.45), (0, 1.04)])
@pytest.mark.parametrize("bits", [4, 5])
def test_feedback_cancels_errors_along_strong_directions(library, bits, directions, most):
    torch.manual_seed(0)
    weights = torch.randn(70, 1000)
    sample, x = inputs_with_directions(600, 1000, directions)
    plain, fed = (quantised(library, weights, IntegerLayout(bits, 64), s) for s in (None, sample))
    errors = [relative_error(product(matrix, x), x @ weights.T) for matrix in (plain, fed)]
    assert errors[1] < most * errors[0]


def test_feedback_rounds_as_the_whole_second_moment_would(library):
    """The plain form: fix one weight, and move all later ones to where the cost is least."""
    torch.manual_seed(0)
    weights = torch.randn(16, 192)
    matrix = quantised(library, weights, LAYOUTS["int4"], inputs_with_directions(300, 192, 5)[0])
    directions, rests = matrix.snapshot()["shapes"][0, 192]
    moment = directions.double() @ directions.double().T + rests.repeat_interleave(64).diag()
    wanted, found = (
        reference.rotate_groups(rows / matrix.input_scales, 64) / 64
        for rows in (weights, matrix.read(torch.arange(16)))
    )
    steps = matrix.scales[0].values.mT.flatten(0, 1)[:16].double().repeat_interleave(64, 1)
    for i in range(192):
        target = (wanted[:, i] / steps[:, i]).clamp(-8, 7)
        assert (found[:, i] / steps[:, i] - target).abs().max() < 0.501
        shares = torch.linalg.inv(moment[i:, i:])[0]
        wanted[:, i:] += (found[:, i] - wanted[:, i])[:, None] * shares / shares[0]


def test_later_write_is_rounded_as_the_first_was(library):
    torch.manual_seed(0)
    weights = torch.randn(40, 300)
    matrix = quantised(library, weights, LAYOUTS["int4"], inputs_with_directions(300, 300, 5)[0])
    first = matrix.weight.clone()
    matrix.write(weights, "y")
    assert torch.equal(matrix.weight, first)


def test_balancing_lowers_the_error_on_inputs_with_outlier_channels(library):
    torch.manual_seed(0)
    weights = torch.randn(64, 512)
    sizes = torch.ones(512).index_fill(0, torch.arange(0, 512, 50), 30)
    sample, x = torch.randn(2, 100, 512) * sizes
    plain, balanced = (quantised(library, weights, LAYOUTS["int4"], s) for s in (None, sample))
    errors = [relative_error(product(matrix, x), x @ weights.T) for matrix in (plain, balanced)]
    assert errors[1] < 0.6 * errors[0]


@ours
def test_zeros_stay_zero_and_nan_is_not_hidden(library, layout):
    matrix = quantised(library, torch.zeros(20, 200), layout, sample=torch.zeros(5, 200))
    assert not product(matrix, torch.randn(2, 200)).any()
    x = torch.zeros(3, 200)
    x[1, 150] = torch.nan
    x[2, 3] = torch.inf
    found = product(quantised(library, torch.randn(20, 200), layout), x)
    assert not found[0].any()
    assert found[1:].isnan().all()


@ours
def test_weight_that_is_not_finite_is_refused(library, layout):
    weights = torch.ones(20, 200)
    weights[17, 133] = torch.inf
    with pytest.raises(FloatingPointError):
        quantised(library, weights, layout)


@ours
def test_result_does_not_depend_on_the_batch(library, layout):
    torch.manual_seed(0)
    matrix = quantised(library, torch.randn(90, 2500), layout)
    x = torch.randn(230, 2500)
    assert torch.equal(product(matrix, x)[7:9], product(matrix, x[7:9]))


@pytest.mark.parametrize("output", [-1, 64])
def test_row_outside_the_matrix_is_refused(library, output):
    with pytest.raises(IndexError):
        quantised(library, torch.ones(5, 8), LAYOUTS["int4"]).read(torch.tensor([output]))


def test_int4_takes_at_most_four_and_a_half_bits(library):
    matrix = quantised(library, torch.ones(1024, 1024), LAYOUTS["int4"])
    assert 8 * (matrix.nbytes + matrix.input_scales.nbytes) / 1024**2 <= 4.5


def test_bound_call_keeps_the_scales_that_it_points_to(library):
    matrix = quantised(library, torch.ones(4, 64), LAYOUTS["int4"])
    scales = weakref.ref(matrix.scales[0].values)
    call = matrix.bind(torch.ones(1, 64), {"y": torch.empty(1, 4)})
    del matrix
    assert scales() is not None
    del call
    assert scales() is None
