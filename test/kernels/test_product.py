import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from sglang_cohere.cpu.abi import DTYPES, Epilogue
from sglang_cohere.cpu.matrices.packed import PackedMatrix, Part
from sglang_cohere.cpu.norm import Norm
from support import kernel_reference as reference

dtypes = st.sampled_from(list(DTYPES))


def packed(library, weights, epilogue=Epilogue.STORE):
    outputs, inputs = weights[0].shape
    matrix = PackedMatrix(library, inputs, {"y": Part(outputs, epilogue)}, weights[0].dtype)
    for half, weight in enumerate(weights):
        matrix.write(weight, "y", half=half)
    return matrix


def product(matrix, x, norm=None, dtype=torch.float32):
    out = torch.full((len(x), matrix.parts["y"].outputs), torch.nan, dtype=dtype)
    matrix.multiply(x, {"y": out}, norm)
    return out


@given(
    st.integers(1, 40), st.integers(1, 300), st.integers(1, 150), dtypes, st.sampled_from(Epilogue)
)
@example(1, 4099, 70, torch.bfloat16, Epilogue.STORE)
@example(16, 2100, 600, torch.bfloat16, Epilogue.SWIGLU)
@example(1601, 1100, 33, torch.bfloat16, Epilogue.ADD)
@example(200, 1030, 300, torch.float32, Epilogue.SWIGLU)
def test_product_matches_the_reference(library, tokens, inputs, outputs, dtype, epilogue):
    torch.manual_seed(0)
    # Inputs that the weights' dtype holds exactly leave only float32 summing as an error.
    x = torch.randn(tokens, inputs + 3).to(dtype)[:, :inputs]
    halves = 2 if epilogue == Epilogue.SWIGLU else 1
    weights = [(torch.randn(outputs, inputs) / inputs**0.5).to(dtype) for _ in range(halves)]
    frame = torch.full((tokens + 2, outputs + 2), torch.nan)
    out = frame[1:-1, 1:-1]
    if epilogue in (Epilogue.ADD, Epilogue.GATE):
        out.normal_()
    expected = reference.multiply(x, weights, epilogue, out.clone())

    packed(library, weights, epilogue).multiply(x, {"y": out})

    torch.testing.assert_close(out.double(), expected, atol=2e-5, rtol=2e-5)
    assert frame.isnan().sum() == frame.numel() - out.numel()


@given(st.integers(1, 20), st.integers(2, 200), st.booleans(), st.sampled_from([0.0, 1e3]), dtypes)
def test_norm_is_applied_first(library, tokens, inputs, subtract_mean, offset, weight_dtype):
    torch.manual_seed(0)
    x = torch.randn(tokens, inputs) * 30 + offset
    norm = Norm(torch.randn(1, inputs).to(weight_dtype), 1e-2, subtract_mean)
    found = product(packed(library, [torch.eye(inputs)]), x, norm)
    torch.testing.assert_close(found.double(), reference.normalise(x, norm), atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_parts_and_joined_inputs_land_where_they_were_written(library, dtype):
    torch.manual_seed(0)
    first, left, right = (
        torch.randn(shape).to(dtype) for shape in [(21, 45), (1100, 18), (1100, 27)]
    )
    matrix = PackedMatrix(library, 45, {"first": Part(21), "second": Part(1100)}, dtype)
    matrix.write(first, "first")
    matrix.write(right.double(), "second", first_input=18)
    matrix.write(left, "second")
    out = torch.empty(45, 1100)
    matrix.multiply(torch.eye(45), {"second": out})
    assert torch.equal(out.T, torch.cat([left, right], dim=1).float())
    assert torch.equal(matrix.read(torch.tensor([20, 0, 16])), first[[20, 0, 16]].float())


@pytest.mark.parametrize("dtype", DTYPES)
def test_result_does_not_depend_on_the_batch(library, dtype):
    torch.manual_seed(0)
    matrix = packed(library, [torch.randn(90, 2500).to(dtype)])
    x = torch.randn(230, 2500)
    assert torch.equal(product(matrix, x)[7:9], product(matrix, x[7:9]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_and_rounded_like_torch(library, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    between = (every.float() * 1.003).clamp(-3e38, 3e38)
    identity = packed(library, [torch.ones(1, 1)])
    exact = {"atol": 0, "rtol": 0, "equal_nan": True}
    torch.testing.assert_close(product(identity, every), every.float(), **exact)
    torch.testing.assert_close(product(identity, between, dtype=dtype), between.to(dtype), **exact)


def test_swiglu_is_finite_and_right_at_extreme_gates(library):
    gates = torch.tensor([-3e38, -1e4, -88.0, -20.0, -1e-30, 0.0, 1e-30, 20.0, 88.0, 1e4, 3e38])
    matrix = packed(library, [gates[:, None], torch.ones(len(gates), 1)], Epilogue.SWIGLU)
    expected = torch.nn.functional.silu(gates.double()).float()
    torch.testing.assert_close(
        product(matrix, torch.ones(1, 1))[0], expected, atol=1e-30, rtol=1e-5
    )


@pytest.mark.parametrize(
    "x", [torch.ones(2, 9), torch.ones(8, 2).T, torch.ones(2, 8).double(), torch.ones(3, 8)]
)
def test_misshapen_input_never_reaches_the_kernel(library, x):
    with pytest.raises(ValueError, match="matrix"):
        packed(library, [torch.ones(4, 8)]).multiply(x, {"y": torch.empty(2, 4)})
