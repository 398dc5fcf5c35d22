"""Serves one GGUF file of Command R7B's width, beside the engines that it was made for."""

import contextlib
import itertools
import statistics
from collections.abc import Mapping

import torch

from harness.peers.gguf_files import ensure_tiled_gguf
from harness.peers.ik_llama import IkBuild, IkEngine
from harness.peers.process import run_remotely
from harness.speed.engines import OURS, our_server
from harness.speed.memory import mapped_weight_bytes
from sglang_cohere.evals.loads import KV_TOKENS, SHORT_LOADS, Engine
from sglang_cohere.evals.random_model import R7B_EIGHTH, write_random_model
from sglang_cohere.weights.cache import cache_folder

KINDS = ("Q2_K", "IQ2_M", "IQ3_M", "Q4_K_M")
_MAX_GROWTH = 1.15
# A deeper model takes fewer steps.
_LAYER_STEPS = 128


def race(kind: str, layers: int, rounds: int, ik_llama: IkBuild | None) -> list[str]:
    """Prints a table, and returns the targets that were missed."""
    checkpoint = cache_folder() / "random" / "r7b-8"
    if not checkpoint.exists():
        write_random_model(checkpoint, R7B_EIGHTH)
    file = ensure_tiled_gguf(checkpoint, kind, layers)
    common = (torch.get_num_threads(), KV_TOKENS)
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(our_server(file, "bf16", "--tokenizer-path", str(checkpoint)))
        llama = stack.enter_context(run_remotely("llama:LlamaEngine", str(file), *common))
        engines: dict[str, Engine] = {OURS: ours, "llama.cpp": llama}
        if ik_llama:
            engines["ik_llama.cpp"] = IkEngine(ik_llama, file, *common, repack=False)
            engines["ik_llama.cpp -rtr"] = IkEngine(ik_llama, file, *common, repack=True)
        speeds = _median_speeds(engines, rounds, _LAYER_STEPS // layers)
        growth = mapped_weight_bytes(ours.pid) / file.stat().st_size

    peers = [row for name, row in speeds.items() if name != OURS]
    ratios = {cell: own / max(row[cell] for row in peers) for cell, own in speeds[OURS].items()}
    print(f"\n| {kind}, tokens a second | {' | '.join(ratios)} |")
    print("| --- |" + " --- |" * len(ratios))
    for name, row in {**speeds, "ours over the best peer": ratios}.items():
        print(f"| {name} | {' | '.join(f'{row[cell]:.3g}' for cell in ratios)} |")
    print(f"\nOur packed weights take {growth:.2f} times the file.", flush=True)
    missed = [
        f"{kind}, {cell}: {x:.2f} times the best peer" for cell, x in ratios.items() if x <= 1
    ]
    if not 0 < growth <= _MAX_GROWTH:
        missed.append(f"{kind}: {growth:.2f} times the file's size")
    return missed


def _median_speeds(
    engines: Mapping[str, Engine], rounds: int, steps: int
) -> dict[str, dict[str, float]]:
    """By engine and cell. Unlike `measure_width`, this gives a slow peer all its rounds."""
    speeds: dict[str, dict[str, list[float]]] = {name: {} for name in engines}
    for seed, load, name in itertools.product(range(rounds), SHORT_LOADS, engines):
        for cell, speed in load.time(engines[name], R7B_EIGHTH["vocab_size"], steps, seed).items():
            speeds[name].setdefault(cell, []).append(speed)
    return {
        name: {cell: statistics.median(own) for cell, own in cells.items()}
        for name, cells in speeds.items()
    }
