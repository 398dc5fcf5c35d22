"""The GPU under test, or Triton's interpreter in its place."""

import importlib.metadata
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sglang_cohere.cpu.container import free_memory

_PROBE_BYTES = 2**30
_PROBE_ROUNDS = 10


def is_rehearsal() -> bool:
    """With no GPU every step still runs, at a tiny size. Its timings then mean nothing."""
    return not torch.cuda.is_available()


def name() -> str:
    return "cpu" if is_rehearsal() else "cuda"


def describe() -> dict[str, Any]:
    if is_rehearsal() and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("PyTorch sees no GPU. On a CPU, run `sglang-cohere verify` instead.")
    device = "none (a rehearsal on a CPU)" if is_rehearsal() else torch.cuda.get_device_name()
    versions = {package: importlib.metadata.version(package) for package in ("sglang", "torch")}
    return {"GPU": device, **versions}


def free_bytes() -> int:
    return free_memory() if is_rehearsal() else torch.cuda.mem_get_info()[0]


def bandwidth() -> float:
    """The most bytes a second that a sum reads, or that a copy reads and writes."""
    source = torch.ones(_PROBE_BYTES // 4 // (64 if is_rehearsal() else 1), device=name())
    target = torch.empty_like(source)
    module = torch.get_device_module(name())
    probes: dict[int, Callable[[], Tensor]] = {1: source.sum, 2: lambda: target.copy_(source)}
    rates = []
    for passes, probe in [*probes.items()] * 3:
        module.synchronize()
        started = time.perf_counter()
        for _ in range(_PROBE_ROUNDS):
            probe()
        module.synchronize()
        rates.append(_PROBE_ROUNDS * passes * source.nbytes / (time.perf_counter() - started))
    return max(rates)
