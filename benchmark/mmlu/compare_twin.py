"""Compares the twin on our server with transformers, on MMLU. See docs/accuracy.md."""

import argparse
import json
import sys
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.letters import (
    reference_letter_logprobs,
    saved_tokenizer,
    served_letter_logprobs,
)
from sglang_cohere.cli.exits import run_command
from sglang_cohere.evals.mmlu.download import ensure_data
from sglang_cohere.evals.mmlu.files import LETTERS
from sglang_cohere.evals.mmlu.prompts import load_items, sample
from sglang_cohere.evals.mmlu.scores import scores_by_category
from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.server import serve
from sglang_cohere.evals.twin import DEFAULT_SOURCE, ensure_twin

FLOAT32_TOLERANCE = 1e-3
BFLOAT16_ERROR_RATIO = 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path)
    parser.add_argument("--limit", type=int, default=1000, help="questions to sample")
    parser.add_argument("--nsub", type=int, help="sample from the first subjects only")
    parser.add_argument("--window", type=int, help="compare with transformers on the twin itself")
    parser.add_argument("--float32-only", action="store_true")
    args = parser.parse_args()

    items = sample(load_items(ensure_data(args.data_dir), subjects=args.nsub), args.limit)
    twin = ensure_twin()
    tokenizer = saved_tokenizer(twin)
    source = twin if args.window else DEFAULT_SOURCE
    overrides = {"sliding_window": args.window} if args.window else {}

    def ours(dtype: str) -> Tensor:
        flags = ("--dtype", dtype, "--json-model-override-args", json.dumps(overrides))
        with serve(twin, *flags, "--max-total-tokens", 9000) as server:
            return served_letter_logprobs(server, tokenizer, items)

    def theirs(dtype: str) -> Tensor:
        model = Reference(source, getattr(torch, dtype), **overrides)
        return reference_letter_logprobs(model, tokenizer, items)

    def report(name: str, logprobs: Tensor) -> Tensor:
        error = (logprobs - truth).abs()
        score = scores_by_category(items, [LETTERS[i] for i in logprobs.argmax(1)])["overall"]
        print(f"{name:23}largest {error.max():.2e}  mean {error.mean():.2e}  {score}", flush=True)
        return error

    print(f"The twin of {DEFAULT_SOURCE}, a stand-in. Errors are against transformers in float32.")
    truth = theirs("float32")
    report("transformers, float32", truth)
    passed = report("ours, float32", ours("float32")).max() <= FLOAT32_TOLERANCE
    if not args.float32_only:
        error = report("ours, bfloat16", ours("bfloat16")).mean()
        usual = report("transformers, bfloat16", theirs("bfloat16")).mean()
        passed &= error <= BFLOAT16_ERROR_RATIO * usual
    print("PASS" if passed else "FAIL")
    return 0 if passed else 1


if __name__ == "__main__":
    run_command(main)
