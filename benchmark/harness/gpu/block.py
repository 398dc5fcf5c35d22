"""Times our block against the plain form. It needs only PyTorch and Triton."""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from sglang_cohere.evals.gpu_check.layer import Layer, Shape

SHAPES = {
    "Command R7B": Shape(4096, 32, 8, 14336),
    "Command A": Shape(12288, 96, 8, 36864),
    "Command A, 1 of 4 ranks": Shape(12288, 24, 2, 9216),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128, 4096])
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=5)
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        print("error: this benchmark needs a GPU, and PyTorch sees none.", file=sys.stderr)
        return 2
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}")
    print("\n| Layer, bf16 | Tokens | Ours, us | Plain, us | Ratio |\n" + "| --- " * 5 + "|")
    for name, shape in SHAPES.items():
        for tokens in args.tokens:
            layer = Layer(shape, tokens, torch.bfloat16, "cuda")
            if not layer.forms_agree():
                print(f"error: the forms disagree on {name}, {tokens} tokens.", file=sys.stderr)
                return 1
            rounds = [(_time(layer.ours), _time(layer.plain)) for _ in range(args.rounds)]
            ours, plain = map(statistics.median, zip(*rounds, strict=True))
            ratios = [second / first for first, second in rounds]
            spread = f"{plain / ours:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {name} | {tokens} | {ours:.0f} | {plain:.0f} | {spread} |", flush=True)
    return 0


def _time(form: Callable[[], Tensor]) -> float:
    """Microseconds inside a CUDA graph, as a server runs it."""
    return 1000 * triton.testing.do_bench_cudagraph(form, return_mode="median")
