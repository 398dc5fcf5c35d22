"""Measures what each type of KV cache changes on the twin. See docs/checkpoints.md."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from harness.letters import saved_tokenizer
from harness.quality.material import load_material
from harness.quality.measures import divergences, served_top
from sglang_cohere.cli.exits import run_command
from sglang_cohere.evals.mmlu.download import ensure_data
from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.server import serve
from sglang_cohere.evals.twin import LEAN_SOURCE, download_source, ensure_twin

TYPES = ("bf16", "int8", "fp8_e4m3")


def main() -> int:
    """Returns 1 unless int8 is closer to the reference than FP8, which takes as much memory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=LEAN_SOURCE, help="the twin's Llama")
    parser.add_argument("--data_dir", type=Path, help="MMLU's folder")
    parser.add_argument("--tokens", type=int, default=4000, help="to measure KL divergence on")
    args = parser.parse_args()
    twin = ensure_twin(args.source, lean=True)
    material = load_material(ensure_data(args.data_dir), saved_tokenizer(twin), args.tokens, 1)
    reference = Reference(download_source(args.source))
    truths = [reference.logprobs(passage[:-1]) for passage in material.passages]
    del reference
    print(f"{args.source}, a stand-in, against its bfloat16 weights computed in float32.")
    print("| KV cache | Mean KL | Median KL |\n| --- | --- | --- |")
    means = {}
    for kind in TYPES:
        with serve(twin, "--kv-cache-dtype", kind, "--max-total-tokens", 9000) as server:
            pairs = zip(truths, served_top(server, material), strict=True)
        values = torch.cat([divergences(truth, *top) for truth, top in pairs])
        means[kind] = values.mean()
        print(f"| {kind} | {values.mean():.5f} | {values.median():.5f} |", flush=True)
    return int(means["int8"] >= means["fp8_e4m3"])


if __name__ == "__main__":
    run_command(main)
