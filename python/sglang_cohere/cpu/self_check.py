"""Runs every kernel once, to catch a miscompiled or misdetected one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sglang_cohere.cpu.abi import Epilogue, Library
from sglang_cohere.cpu.attention import PagedBatch, attend
from sglang_cohere.cpu.heads import bind_heads
from sglang_cohere.cpu.matrices.checkpoint_matrix import Coding
from sglang_cohere.cpu.matrices.coded import CodedMatrix
from sglang_cohere.cpu.matrices.packed import PackedMatrix, Part
from sglang_cohere.cpu.matrices.quantiser import IntegerLayout, QuantisingMatrix
from sglang_cohere.cpu.norm import Norm

# These are shares of the largest result. Only the bfloat16 dot product rounds its inputs.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 2e-3}
# Rounding the inputs to 8 bits moves a result by less than 1%.
_CODED_TOLERANCE = 2e-2
_FP8_NAN = 0x7F
_CODINGS = {
    "int5": Coding.symmetric(5),
    "int6": Coding.symmetric(6),
    "a table": Coding(4, table=tuple(range(-8, 8))),
    "a fine table": Coding(4, table=tuple(level**3 + 0.3 for level in range(-8, 8))),
    "fp8": Coding(8, is_fp8=True),
}
_SUPER_BLOCKS = (
    ("Q4_K", Coding(4), 32),
    ("Q5_K", Coding(5), 32),
    ("Q6_K", Coding.symmetric(6), 16),
)


def check_against(library: Library, trusted: Library) -> str | None:
    """Describes the first disagreement, if there is one."""
    for name, found, expected, tolerance in _comparisons(library, trusted):
        error = float((found - expected).abs().max() / expected.abs().max())
        if not error <= tolerance:
            return f"{name} is off by {error:.2g} of its size"
    return None


def _comparisons(library: Library, trusted: Library) -> Iterator[tuple[str, Tensor, Tensor, float]]:
    for dtype, tolerance in _TOLERANCES.items():
        found = _float_results(library, dtype)
        for name, expected in _float_results(trusted, dtype).items():
            yield f"{name} in {dtype}", found[name], expected, tolerance
    # A tie may round either way, so a coded matrix is held to the weights that it reads back.
    generator = torch.Generator().manual_seed(0)
    for name, matrix in _coded_matrices(library, generator):
        for tokens in (1, 29):
            x = _normal(generator, tokens, matrix.inputs)
            out = _empty(tokens, 70)
            matrix.multiply(x, {"y": out})
            expected = x @ matrix.read(torch.arange(70)).T
            yield f"a product of {tokens} tokens in {name}", out, expected, _CODED_TOLERANCE


def _coded_matrices(
    library: Library, generator: torch.Generator
) -> Iterator[tuple[str, CodedMatrix]]:
    matrix: CodedMatrix
    for bits in (4, 8):
        matrix = QuantisingMatrix(library, 150, {"y": Part(70)}, IntegerLayout(bits, group=64))
        matrix.write(_normal(generator, 70, 150), "y")
        yield f"int{bits}", matrix
    for name, coding in _CODINGS.items():
        matrix = CodedMatrix(library, 150, {"y": Part(70)}, coding, group=32)
        codes = torch.randint(2**coding.bits, (70, 150), generator=generator, dtype=torch.uint8)
        matrix.write_codes(0, codes.masked_fill(codes % 128 == _FP8_NAN, 0))
        matrix.scales = [matrix.new_table(torch.float16, 32)]
        matrix.scales[0].write(0, _normal(generator, 70, 5))
        yield name, matrix
    for name, coding, group in _SUPER_BLOCKS:
        matrix = CodedMatrix(library, 256, {"y": Part(70)}, coding, group)
        codes = torch.randint(2**coding.bits, (70, 256), generator=generator, dtype=torch.uint8)
        matrix.write_codes(0, codes)
        matrix.scales = [matrix.new_table(torch.int8, group), matrix.new_table(torch.float16, 256)]
        matrix.scales[0].write(0, 20 * _normal(generator, 70, 256 // group))
        matrix.scales[1].write(0, _normal(generator, 70, 1))
        matrix.offsets = [] if coding.zero else matrix.scales
        yield name, matrix


def _float_results(library: Library, dtype: torch.dtype) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return _normal(generator, *shape)

    results = {}
    matrix = PackedMatrix(library, 150, {"mlp": Part(70, Epilogue.SWIGLU)}, dtype)
    for half in (0, 1):
        matrix.write(random(70, 150), "mlp", half=half)
    for tokens in (1, 29):
        out = results[f"a product of {tokens} tokens"] = _empty(tokens, 70)
        matrix.multiply(random(tokens, 150), {"mlp": out}, Norm(random(1, 150), 1e-5, True))

    heads = results["rotary"] = random(5, 80)
    norm = Norm(random(2, 40), 1e-5, True)
    bind_heads(library, [(heads, norm)], 40, random(5, 40), torch.arange(5))()

    slots = torch.arange(50)
    batch = PagedBatch(slots, slots, keys=[30, 20], queries=[30, 1], starts=[0, 0], window=9)
    cache = random(2, 50, 80).to(dtype)
    out = results["attention"] = _empty(31, 160)
    new = random(2, 50, 80)
    attend(library, batch, random(31, 160), (new[0], new[1]), (cache[0], cache[1]), 40, 0.15, out)
    return results


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def _empty(*shape: int) -> Tensor:
    return torch.full(shape, torch.nan, dtype=torch.float32)
