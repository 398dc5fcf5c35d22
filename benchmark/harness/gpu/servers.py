"""Compares whole servers, one at a time: ours, SGLang's own class, and vLLM."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from harness.gpu.collectives import count_all_reduces
from sglang_cohere.evals.gpu_check.engines import MIN_SPEED, OURS, STOCK, OpenAiEngine
from sglang_cohere.evals.gpu_check.pools import LONG_REQUEST, MIN_REQUESTS, long_requests, pool_of
from sglang_cohere.evals.loads import MANY_STREAMS, MMLU, ONE_STREAM, Load
from sglang_cohere.evals.results import write_result
from sglang_cohere.evals.server import Server, serve, serve_command, serve_stock
from sglang_cohere.spec import ModelSpec, parse_spec
from sglang_cohere.weights.config_file import read_config


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 when a target is missed."""
    args, flags = _parser().parse_known_args(argv)
    spec = parse_spec(read_config(args.model_path))
    model = args.model_path
    flags += ["--tp-size", str(args.tp_size), "--context-length", str(LONG_REQUEST)]
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    machine = {"device": device, "sglang": importlib.metadata.version("sglang"), "flags": flags}
    print(machine, flush=True)
    starters: dict[str, Any] = {
        OURS: lambda: serve(model, *flags, is_admin=True, start_seconds=None),
        STOCK: lambda: serve_stock(model, *flags),
    }
    if python := args.vllm_python or (importlib.util.find_spec("vllm") and sys.executable):
        length = ["--max-model-len", str(LONG_REQUEST)]
        starters["vLLM"] = lambda: _vllm_server(python, model, args.tp_size, length)
    results: dict[str, dict[str, Any]] = {}
    for name, start in starters.items():
        with start() as server:
            results[name] = _measure(server, spec, args, is_sglang=name in (OURS, STOCK))
    if spec.mixes_layer_kinds:
        results[OURS]["long requests"] = long_requests(spec, model, flags, results[OURS]["pool"])
    write_result(args.json, "gpu-servers", {**machine, "engines": results})
    misses = _report(results)
    print("", *(f"MISSED {miss}" for miss in misses), sep="\n")
    return 1 if misses else 0


def _vllm_server(
    python: str, model: str | Path, ranks: int, flags: Sequence[str] = ()
) -> contextlib.AbstractContextManager[Server]:
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", str(model)]
    command += ["--tensor-parallel-size", str(ranks), *flags]
    return serve_command(command, "Application startup complete", start_seconds=None)


def _measure(
    server: Server, spec: ModelSpec, args: argparse.Namespace, is_sglang: bool
) -> dict[str, Any]:
    loads = (
        Load(streams=1, prompt_tokens=32, decode_cell=ONE_STREAM),
        Load(streams=16, prompt_tokens=32, decode_cell=MANY_STREAMS),
        Load(streams=args.questions, prompt_tokens=100, prefill_cell=MMLU, shared_tokens=550),
    )
    engine = OpenAiEngine(server)
    speeds = dict[str, list[float]]()
    loads[1].time(engine, spec.vocab_size, 2, seed=-1)  # Warms up.
    for seed in range(args.rounds):
        for load in loads:
            for cell, speed in load.time(engine, spec.vocab_size, args.steps, seed).items():
                speeds.setdefault(cell, []).append(speed)
    result: dict[str, Any] = {"speeds": speeds}
    if is_sglang:
        result["pool"] = pool_of(server)
        if args.tp_size > 1:
            # The embedding's all-reduce is not counted.
            result["all-reduces"] = count_all_reduces(server, [5, 6, 7, 8]) - 1
    return result


def _report(results: dict[str, dict[str, Any]]) -> list[str]:
    ours = results[OURS]
    stock = results[STOCK]
    misses = []
    print(f"\n| Tokens a second | {' | '.join(results)} | Over SGLang's |")
    print("| --- " * (len(results) + 2) + "|")
    for cell in ours["speeds"]:
        rounds = [result["speeds"][cell] for result in results.values()]
        cells = [f"{statistics.median(r):.4g} ({min(r):.4g} to {max(r):.4g})" for r in rounds]
        ratio = statistics.median(rounds[0]) / statistics.median(rounds[1])
        print(f"| {cell} | {' | '.join(cells)} | {ratio:.2f}x |")
        if ratio < MIN_SPEED:
            misses.append(f"{cell}: {ratio:.2f} times SGLang's own class, not {MIN_SPEED}")
    if "all-reduces" in ours:
        print(
            line := f"All-reduces in the layers: {ours['all-reduces']}, not {stock['all-reduces']}"
        )
        if not 0 < 2 * ours["all-reduces"] <= stock["all-reduces"]:
            misses.append(line)
    if long := ours.get("long requests"):
        print(line := f"32k requests at once: {long['ours']}, and {long['plain']} in a plain pool")
        if long["ours"] < MIN_REQUESTS * max(long["plain"], 1):
            misses.append(line)
    return misses


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="All other flags go to SGLang's launcher.", allow_abbrev=False
    )
    add = parser.add_argument
    add("--model-path", required=True)
    add("--tp-size", type=int, default=1)
    add("--rounds", type=int, choices=range(1, 100), metavar="N", default=5)
    add("--steps", type=int, choices=range(1, 4096), metavar="N", default=256, help="of decode")
    add("--questions", type=int, choices=range(2, 4096), metavar="N", default=256, help="of MMLU")
    add("--vllm-python", help="the python of an environment that has vLLM")
    add("--json", type=Path, default=Path("results/servers.json"))
    return parser
