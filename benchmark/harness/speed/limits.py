"""The machine's read bandwidth and matrix rate, and the speeds that they allow."""

import ctypes
import dataclasses
import functools
import itertools
import math
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from sglang_cohere.cpu.library import runnable_instruction_sets
from sglang_cohere.cpu.matrices.storage import LAYOUTS
from sglang_cohere.cpu.memory import huge_zeros
from sglang_cohere.evals.loads import STREAMS
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.names import checkpoint_shapes, expert_of, layer_of

# Far larger than any cache.
_PROBE_BYTES = 2**30
_MATRIX_SHAPES = ((512, 4096, 4096), (2048, 2048, 2048))


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    flops: float
    integer_operations: float

    @classmethod
    def median(cls, measured: Sequence["Limits"]) -> "Limits":
        return cls(*map(statistics.median, zip(*map(dataclasses.astuple, measured), strict=True)))

    def operations(self, width: str) -> float:
        return self.flops if width == "bf16" else self.integer_operations

    def speed(self, spec: ModelSpec, cell: str, width: str) -> float:
        """The most tokens a second that the weights alone allow. Attention counts as free."""
        rate = self.operations(width)
        if cell not in STREAMS:
            # A prompt's tokens can skip the last layer.
            return rate / (2 * _weights_used(spec, 1, range(len(spec.layers) - 1)))
        streams = STREAMS[cell]
        reads = self.bytes_per_second / (_weights_used(spec, streams) * _bits(width) / 8)
        return min(streams * reads, rate / (2 * _weights_used(spec, 1)))


def weight_bytes(spec: ModelSpec, width: str) -> float:
    return sum(map(math.prod, checkpoint_shapes(spec).values())) * _bits(width) / 8


def _bits(width: str) -> float:
    return LAYOUTS[width].bits_per_weight if width in LAYOUTS else 16


def _weights_used(spec: ModelSpec, tokens: int, layers: range | None = None) -> float:
    """The weights that any of the tokens uses, if each picks its experts at random."""
    chance = 1 - (1 - spec.experts.active / spec.experts.count) ** tokens if spec.experts else 1
    return sum(
        math.prod(shape) * (1 if expert_of(name) is None else chance)
        for name, shape in checkpoint_shapes(spec).items()
        if layers is None or layer_of(name) in layers
    )


def measure_limits() -> Limits:
    """Each is the best of several ways to do the work, so that no share is flattered."""
    # Emulated bfloat16 is far slower than float32.
    has_bf16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    flops = max(map(_matrix_rate, [torch.float32] + [torch.bfloat16] * has_bf16))
    has_vnni = any("vnni" in name for name in runnable_instruction_sets())
    return Limits(_read_bandwidth(), flops, _matrix_rate(torch.int8) if has_vnni else flops * 4 / 3)


def _read_bandwidth() -> float:
    memory = _probe_memory()
    start = ctypes.c_void_p(memory.data_ptr())
    lines = ctypes.c_int64(_PROBE_BYTES // 64)
    ways: list[Callable[[], object]] = [
        functools.partial(_probe().read_all, start, lines, streams, ahead, torch.get_num_threads())
        for streams, ahead in itertools.product((1, 2, 4, 8), (0, 32))
    ]
    ways.append(memory.sum)
    return _PROBE_BYTES / min(map(_median_seconds, ways))


def _matrix_rate(dtype: torch.dtype) -> float:
    rates = []
    multiply, result = (torch._int_mm, torch.int32) if dtype == torch.int8 else (torch.mm, dtype)
    for m, k, n in _MATRIX_SHAPES:
        x = torch.randn(m, k).to(dtype)
        weight = torch.randn(n, k).to(dtype)
        for right in (weight.T, weight.T.contiguous()):
            product = functools.partial(multiply, x, right, out=torch.zeros(m, n, dtype=result))
            rates.append(2 * m * k * n / _median_seconds(product))
    return max(rates)


def _median_seconds(work: Callable[[], object], tries: int = 3, patience: float = 2) -> float:
    times: list[float] = []
    # A slow way cannot be the best, so it is not worth repeating.
    while len(times) < tries and sum(times) < patience:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


@functools.cache
def _probe_memory() -> torch.Tensor:
    # Kept, because a virtual machine hands freed pages back to its host while others are timed.
    return huge_zeros((_PROBE_BYTES // 4,), torch.float32).fill_(1)


@functools.cache
def _probe() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("read_probe.cpp")
        library = f"{folder}/probe.so"
        flags = ["-O2", "-fopenmp", "-fPIC", "-shared"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)
