"""Times a block's four products in decode, ours against cuBLAS's. It needs no SGLang."""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor
from torch.nn import functional

from sglang_cohere.gpu.product import MAX_TOKENS, multiply
from sglang_cohere.gpu.self_check import tolerance

# The hidden size, and one rank's share of the queries, of the keys and of the MLP.
SHAPES = {
    "Command R7B": (4096, 4096, 1024, 14336),
    "Command A": (12288, 12288, 1024, 36864),
    "Command A, 1 of 4 ranks": (12288, 3072, 256, 9216),
}

Factors = list[tuple[Tensor, Tensor]]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    counts = range(1, MAX_TOKENS + 1)
    parser.add_argument("--tokens", type=int, nargs="+", choices=counts, default=[1, MAX_TOKENS])
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=5)
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        print("error: this benchmark needs a GPU, and PyTorch sees none.", file=sys.stderr)
        return 2
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}")
    print("\n| Layer, bf16 | Tokens | Ours, us | cuBLAS, us | Ratio |\n" + "| --- " * 5 + "|")
    for name, shape in SHAPES.items():
        for tokens in args.tokens:
            factors = _draw_factors(tokens, *shape)
            if not all(_products_agree(*pair) for pair in factors):
                print(f"error: the products disagree on {name}, {tokens} tokens.", file=sys.stderr)
                return 1
            time = functools.partial(_time, factors)
            rounds = [(time(multiply), time(functional.linear)) for _ in range(args.rounds)]
            ours, plain = map(statistics.median, zip(*rounds, strict=True))
            ratios = [second / first for first, second in rounds]
            spread = f"{plain / ours:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {name} | {tokens} | {ours:.0f} | {plain:.0f} | {spread} |", flush=True)
    return 0


def _draw_factors(tokens: int, hidden: int, queries: int, keys: int, mlp: int) -> Factors:
    draw = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    sizes = (queries + 2 * keys, hidden), (hidden, queries), (2 * mlp, hidden), (hidden, mlp)
    return [(draw(tokens, inputs), draw(outputs, inputs)) for outputs, inputs in sizes]


def _products_agree(x: Tensor, weight: Tensor) -> bool:
    plain = functional.linear(x, weight)
    return bool((multiply(x, weight) - plain).abs().max() <= tolerance(x.dtype) * plain.abs().max())


def _time(factors: Factors, product: Callable[[Tensor, Tensor], Tensor]) -> float:
    """Microseconds inside a CUDA graph, as a server runs them."""
    return 1000 * triton.testing.do_bench_cudagraph(
        lambda: [product(*pair) for pair in factors], return_mode="median"
    )
