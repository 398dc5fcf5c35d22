"""The machine's read bandwidth and its multipliers' peak, and the ceilings that they set."""

import ctypes
import dataclasses
import functools
import itertools
import math
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from sglang_cohere.cpu.library import runnable_instruction_sets
from sglang_cohere.cpu.matrices.storage import HEAD_LAYOUTS, LAYOUTS
from sglang_cohere.cpu.memory import huge_zeros
from sglang_cohere.evals.loads import STREAMS
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.names import EMBEDDING, HEAD, checkpoint_shapes, expert_of, layer_of

# Far larger than any cache.
_PROBE_BYTES = 2**30
# Some milliseconds, so that one of the tries has the cores to itself.
_PEAK_REPEATS = 2_000_000
_MATRIX_SHAPES = ((512, 4096, 4096), (2048, 2048, 2048))


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    flops: float
    integer_operations: float

    @classmethod
    def best(cls, measured: Sequence["Limits"]) -> "Limits":
        return cls(*map(max, zip(*map(dataclasses.astuple, measured), strict=True)))

    def operations(self, width: str) -> float:
        return self.flops if width == "bf16" else self.integer_operations

    def speed(self, spec: ModelSpec, cell: str, width: str) -> float:
        """The most tokens a second that the weights alone allow. Attention counts as free."""
        rate = self.operations(width)
        if cell not in STREAMS:
            # A prompt's tokens can skip the last layer.
            return rate / (2 * _weights_used(spec, 1, range(len(spec.layers) - 1)))
        streams = STREAMS[cell]
        bits = _weights_used(spec, streams, weigh=functools.partial(_bits, spec, width))
        reads = self.bytes_per_second / (bits / 8)
        return min(streams * reads, rate / (2 * _weights_used(spec, 1)))


def weight_bytes(spec: ModelSpec, width: str) -> float:
    shapes = checkpoint_shapes(spec).items()
    return sum(math.prod(shape) * _bits(spec, width, name) for name, shape in shapes) / 8


def _bits(spec: ModelSpec, width: str, name: str) -> float:
    layouts = HEAD_LAYOUTS if name == (EMBEDDING if spec.tied_head else HEAD) else LAYOUTS
    return layouts[width].bits_per_weight if width in layouts else 16


def _weights_used(
    spec: ModelSpec,
    tokens: int,
    layers: range | None = None,
    weigh: Callable[[str], float] = lambda _: 1,
) -> float:
    """The weights that any of the tokens uses, if each picks its experts at random."""
    chance = 1 - (1 - spec.experts.active / spec.experts.count) ** tokens if spec.experts else 1
    return sum(
        math.prod(shape) * weigh(name) * (1 if expert_of(name) is None else chance)
        for name, shape in checkpoint_shapes(spec).items()
        if layers is None or layer_of(name) in layers
    )


def measure_limits() -> Limits:
    flops = max(map(_peak_rate, ("multiply_floats", "multiply_bfloats")))
    integer_operations = _peak_rate("multiply_bytes")
    if torch.cpu._is_amx_tile_supported():  # Only PyTorch's products reach those multipliers.
        flops = max(flops, _matrix_rate(torch.bfloat16))
        integer_operations = max(integer_operations, _matrix_rate(torch.int8))
    return Limits(read_bandwidth(), flops, integer_operations)


def _peak_rate(loop: str) -> float:
    run = getattr(_probe(), loop)
    run.restype = ctypes.c_double
    work = functools.partial(run, _PEAK_REPEATS, torch.get_num_threads())
    return work() / _least_seconds(work, tries=20)


def read_bandwidth() -> float:
    memory = _probe_memory()
    start = ctypes.c_void_p(memory.data_ptr())
    lines = ctypes.c_int64(_PROBE_BYTES // 64)
    ways: list[Callable[[], object]] = [
        functools.partial(_probe().read_all, start, lines, streams, ahead, torch.get_num_threads())
        for streams, ahead in itertools.product((1, 2, 4, 8), (0, 32))
    ]
    ways.append(memory.sum)
    return _PROBE_BYTES / min(map(_least_seconds, ways))


def _matrix_rate(dtype: torch.dtype) -> float:
    rates = []
    multiply, result = (torch._int_mm, torch.int32) if dtype == torch.int8 else (torch.mm, dtype)
    for m, k, n in _MATRIX_SHAPES:
        x = torch.randn(m, k).to(dtype)
        weight = torch.randn(n, k).to(dtype)
        for right in (weight.T, weight.T.contiguous()):
            product = functools.partial(multiply, x, right, out=torch.zeros(m, n, dtype=result))
            rates.append(2 * m * k * n / _least_seconds(product))
    return max(rates)


def _least_seconds(work: Callable[[], object], tries: int = 3, patience: float = 2) -> float:
    times: list[float] = []
    # A slow way cannot be the best, so it is not worth repeating.
    while len(times) < tries and sum(times) < patience:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


@functools.cache
def _probe_memory() -> torch.Tensor:
    # Kept, because a virtual machine hands freed pages back to its host while others are timed.
    return huge_zeros((_PROBE_BYTES // 4,), torch.float32).fill_(1)


@functools.cache
def _probe() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        sources = [Path(__file__).with_name(f"{name}_probe.cpp") for name in ("read", "multiply")]
        library = f"{folder}/probe.so"
        headers = Path(__file__).parents[3] / "python" / "sglang_cohere" / "cpu" / "csrc"
        flags = ["-std=c++17", "-O2", "-fopenmp", "-fPIC", "-shared", f"-I{headers}"]
        flags.append("-march=native" if platform.machine() == "x86_64" else "-mcpu=native")
        flags.append(f'-DSC_ISA_HEADER="isa/{runnable_instruction_sets()[0]}.h"')
        subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources, "-o", library], check=True)
        return ctypes.CDLL(library)
