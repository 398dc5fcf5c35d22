"""The command line of benchmark/speed/bench_one_user.py."""

import argparse
import contextlib
import random
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.one_user.files import FIRST_WORD, bytes_a_step, ensure_q4_k_m
from harness.one_user.servers import Speeds, llama_server, time_request
from harness.speed.engines import OURS
from harness.speed.limits import read_bandwidth
from harness.speed.report import describe_machine
from sglang_cohere.cpu.threads import claim_cores
from sglang_cohere.evals.random_model import COMMAND_R7B, NORTH_DEEP
from sglang_cohere.evals.server import Server, serve
from sglang_cohere.spec import parse_spec

_MODELS = {"r7b": COMMAND_R7B, "north": NORTH_DEEP}
_MAX_PROMPT = 100_000
# One period of the layers and as much of the head, so that a long prompt is read in minutes.
_CUT = {**NORTH_DEEP, "num_hidden_layers": 4, "vocab_size": 21_504}
_CONFIGS = {**_MODELS, "north-12": {**_CUT, "max_position_embeddings": 2**17}}
# Over the fastest peer in each cell.
_MIN_RATIOS = Speeds(prefill=1.5, decode=1.3)
_MIN_LONG_RATIOS = Speeds(prefill=1.5, decode=1.5)
_MIN_BANDWIDTH_SHARES = {"r7b": 0.8, "north": 0.7}
_INT8_CACHE = f"{OURS}, int8 KV cache"
_SPARE_TOKENS = 64
# Enough to use every expert.
_WARM_UP_TOKENS = 16


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 when a target is missed."""
    args = _parser().parse_args(argv)
    claim_cores(rank=0, ranks=1)  # The same threads as a server takes.
    print(", ".join(f"{key} {value}" for key, value in describe_machine().items()))
    print("The weights are random. Tokens a second: median (range).")
    misses = [miss for name in args.models for miss in _race(name, args)]
    print("", *(f"MISSED {miss}" for miss in misses), sep="\n")
    return 1 if misses else 0


def _race(name: str, args: argparse.Namespace) -> list[str]:
    spec = parse_spec(_CONFIGS[name])
    bandwidth = 0.0
    with contextlib.ExitStack() as stack:
        servers = _start(name, args, stack)
        rounds: dict[str, list[Speeds]] = {server: [] for server in servers}
        generator = random.Random(0)
        for _ in range(args.rounds):
            warm_up, prompt = (
                generator.choices(range(FIRST_WORD, spec.vocab_size), k=length)
                for length in (_WARM_UP_TOKENS, args.prompt)
            )
            for label, server in servers.items():
                # The system may have dropped a mapped file's pages while the others took turns.
                time_request(server, warm_up, steps=2)
                rounds[label].append(time_request(server, prompt, args.steps))
                bandwidth = max(bandwidth, read_bandwidth())
    print(f"\n| {name}, Q4_K_M | Prefill {args.prompt} | Decode after it |\n| --- | --- | --- |")
    return _report(name, rounds, bytes_a_step(spec, args.prompt), bandwidth)


def _start(name: str, args: argparse.Namespace, stack: contextlib.ExitStack) -> dict[str, Server]:
    config = _CONFIGS[name]
    file = ensure_q4_k_m(name, config)
    context = args.prompt + args.steps + _SPARE_TOKENS
    starts = {OURS: serve(file, "--context-length", context)}
    if args.int8_cache:
        starts[_INT8_CACHE] = serve(file, "--context-length", context, "--kv-cache-dtype", "int8")
    if args.llama:
        starts["llama.cpp"] = llama_server(args.llama, file, context)
    if args.ik_llama:
        # It has another name for North's architecture, so it needs a file of its own.
        own = ensure_q4_k_m(name, config, "cohere2_moe") if "num_experts" in config else file
        # Without the last flag it leaves a log in the current folder.
        common = (args.ik_llama, own, context, "--log-disable")
        starts["ik_llama.cpp"] = llama_server(*common)
        starts["ik_llama.cpp -rtr"] = llama_server(*common, "-rtr")
    return {label: stack.enter_context(start) for label, start in starts.items()}


def _report(
    name: str, rounds: Mapping[str, list[Speeds]], step_bytes: float, bandwidth: float
) -> list[str]:
    """Prints the table's rows, and returns the targets that were missed."""
    medians = {}
    for label, own in rounds.items():
        cells = list(zip(*own, strict=True))
        medians[label] = Speeds(*map(statistics.median, cells))
        shown = (f"{statistics.median(c):.3g} ({min(c):.3g} to {max(c):.3g})" for c in cells)
        print(f"| {label} | {' | '.join(shown)} |")
    ours = medians.pop(OURS)
    medians.pop(_INT8_CACHE, None)
    share = ours.decode * step_bytes / bandwidth
    print(f"| Our share of the bandwidth ({bandwidth / 1e9:.1f} GB/s) | | {share:.0%} |")
    misses = []
    if share < (wanted := _MIN_BANDWIDTH_SHARES.get(name, 0)):
        misses.append(f"{name}: {share:.0%} of the bandwidth, not {wanted:.0%}")
    if not medians:
        print("\nNo peer was named, so none is timed. docs/performance.md says how.")
        return misses
    ratios = [own / max(others) for own, *others in zip(ours, *medians.values(), strict=True)]
    print(f"| Our speed over the best peer | {' | '.join(f'{x:.2f}x' for x in ratios)} |")
    targets = _MIN_RATIOS if name in _MODELS else _MIN_LONG_RATIOS
    return misses + [
        f"{name}, {cell}: {ratio:.2f} times the best peer, not {wanted}"
        for cell, ratio, wanted in zip(Speeds._fields, ratios, targets, strict=True)
        if ratio < wanted
    ]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Time one user of one Q4_K_M file on each server.")
    add = parser.add_argument
    add("--models", nargs="+", choices=_CONFIGS, default=list(_MODELS))
    add("--llama", type=Path, metavar="PROGRAM", help="llama.cpp's llama-server")
    add("--ik-llama", type=Path, metavar="PROGRAM", help="ik_llama.cpp's llama-server")
    add("--int8-cache", action="store_true", help="also time our int8 KV cache")
    add("--prompt", type=int, choices=range(8, _MAX_PROMPT), metavar="TOKENS", default=1024)
    add("--steps", type=int, choices=range(16, 300), metavar="N", default=48, help="of decode")
    add("--rounds", type=int, choices=range(1, 100), metavar="N", default=3)
    return parser
