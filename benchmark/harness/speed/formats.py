"""The command line of benchmark/speed/bench_formats.py."""

import argparse
import importlib.util
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from harness.peers.ik_llama import IkBuild
from harness.speed.gguf_race import KINDS, race
from harness.speed.report import describe_machine
from harness.speed.stored_formats import FORMATS
from sglang_cohere.cpu.abi import Epilogue
from sglang_cohere.cpu.matrices.checkpoint_matrix import Weights
from sglang_cohere.cpu.matrices.packed import Part
from sglang_cohere.cpu.matrices.storage import LAYOUTS, Storage
from sglang_cohere.cpu.threads import claim_cores

MIN_SHARE = 0.85
_HIDDEN = 4096
_KEYS = 1024
_MLP = 14336
_PROMPT_TOKENS = 192


class Layer:
    """The matrices of one layer of Command R7B, as a server holds and calls them."""

    def __init__(self, name: str) -> None:
        is_ours = name in LAYOUTS
        storage = Storage(torch.bfloat16, name) if is_ours else Storage(torch.bfloat16, None, name)
        parts = {"q": Part(_HIDDEN), "k": Part(_KEYS), "v": Part(_KEYS)}
        parts["mlp"] = Part(_MLP, Epilogue.SWIGLU)
        self._first = storage.matrix(_HIDDEN, parts, lookup=True)
        self._second = storage.matrix(_HIDDEN + _MLP, {"x": Part(_HIDDEN)}, lookup=True)
        self.bytes = self.weights = self.load_seconds = 0.0
        pieces = [
            (self._first, part, half, 0, (parts[part].outputs, _HIDDEN))
            for part in parts
            for half in range(parts[part].halves)
        ]
        pieces += [(self._second, "x", 0, 0, (_HIDDEN, _HIDDEN))]
        pieces += [(self._second, "x", 0, _HIDDEN, (_HIDDEN, _MLP))]
        for matrix, part, half, first_input, shape in pieces:
            source, bits = _source(name, shape)
            started = time.perf_counter()
            matrix.write(source, part, half=half, first_input=first_input)  # type: ignore[arg-type]
            self.load_seconds += time.perf_counter() - started
            self.weights += math.prod(shape)
            self.bytes += math.prod(shape) * bits / 8

    def timer(self, tokens: int) -> Callable[[], float]:
        x = torch.randn(tokens, _HIDDEN)
        joined = torch.randn(tokens, _HIDDEN + _MLP).bfloat16()
        into = {name: torch.zeros(tokens, self._first.parts[name].outputs) for name in "qkv"}
        first = self._first.bind(x, {**into, "mlp": joined[:, _HIDDEN:]})
        second = self._second.bind(joined, {"x": torch.zeros_like(x)})

        def seconds() -> float:
            started = time.perf_counter()
            first()
            second()
            return time.perf_counter() - started

        return seconds


def _source(name: str, shape: tuple[int, int]) -> tuple[Weights, float]:
    if name in LAYOUTS:
        return torch.randn(shape[1]).bfloat16().expand(shape), LAYOUTS[name].bits_per_weight
    matrix = FORMATS[name].matrix(*shape)
    return matrix, matrix.bits_per_weight


def _median_seconds(layers: dict[str, Layer], tokens: int, rounds: int) -> dict[str, float]:
    """Taking turns also pushes each layer out of the caches."""
    timers = {name: layer.timer(tokens) for name, layer in layers.items()}
    times = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(round_[name] for round_ in times) for name in layers}


def compare_products(names: Sequence[str], rounds: int) -> list[str]:
    layers = {name: Layer(name) for name in (*LAYOUTS, *names)}
    decode = _median_seconds(layers, 1, 12 * rounds)
    prefill = _median_seconds(layers, _PROMPT_TOKENS, rounds)
    rates = {name: layer.bytes / decode[name] for name, layer in layers.items()}
    print("| Format | Bits | Decode, GB/s | Of ours | Prefill, GOP/s | Load, s per 8B |")
    print("| --- | --- | --- | --- | --- | --- |")
    missed = []
    for name, layer in layers.items():
        bits = 8 * layer.bytes / layer.weights
        match = "int8" if bits >= 8 else "int4"
        share = rates[name] / rates[match]
        operations = 2 * _PROMPT_TOKENS * layer.weights / prefill[name]
        print(
            f"| {name} | {bits:.2f} | {rates[name] / 1e9:.1f} | {share:.0%} of {match} "
            f"| {operations / 1e9:.0f} | {layer.load_seconds * 8e9 / layer.weights:.0f} |"
        )
        # Narrower codes wait for their expansion, not for memory.
        if share < MIN_SHARE and bits >= 4:
            missed.append(f"{name}: {share:.0%} of {match}'s bandwidth, not {MIN_SHARE:.0%}")
    return missed


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 when a target is missed."""
    parser = argparse.ArgumentParser(description="Time the quantised formats on this CPU.")
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=3)
    parser.add_argument("--llama", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--files", nargs="*", default=KINDS, metavar="TYPE", help="of llama.cpp's")
    parser.add_argument("--layers", type=int, choices=(4, 8, 16, 32), default=4, help="in a file")
    parser.add_argument("--ik-llama", type=IkBuild.at, metavar="FOLDER", help="with its programs")
    args = parser.parse_args(argv)
    claim_cores(rank=0, ranks=1)
    print(", ".join(f"{key} {value}" for key, value in describe_machine().items()), end="\n\n")
    missed = compare_products(args.formats, args.rounds)
    if args.llama and importlib.util.find_spec("llama_cpp"):
        for kind in args.files:
            missed += race(kind, args.layers, args.rounds, args.ik_llama)
    elif args.llama:
        print("llama.cpp is not installed, so it is not timed. docs/performance.md says how.")
    print("", *(f"MISSED {miss}" for miss in missed), sep="\n")
    return 1 if missed else 0
