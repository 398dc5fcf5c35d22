"""The command line of benchmark/quality/compare_formats.py."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from harness.letters import reference_letter_logprobs, saved_tokenizer
from harness.peers.gguf_files import ensure_gguf
from harness.quality.material import load_material
from harness.quality.measures import divergences, llama_predictions, served_predictions
from sglang_cohere.evals.mmlu.download import ensure_data
from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.server import serve
from sglang_cohere.evals.twin import download_source, ensure_twin

MATCHES = {"int8": "Q8_0", "int4": "Q4_0"}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 when a format of ours is worse than its match."""
    args = _parser().parse_args(argv)
    if not importlib.util.find_spec("llama_cpp"):
        sys.exit("This needs llama.cpp: pip install --no-binary llama-cpp-python llama-cpp-python")
    source = download_source(args.source)
    twin = ensure_twin(args.source)
    tokenizer = saved_tokenizer(twin)
    material = load_material(ensure_data(args.data_dir), tokenizer, args.tokens, args.questions)

    predictions = {}
    for ours, theirs in MATCHES.items():
        print(f"Running {ours} and {theirs}", file=sys.stderr)
        with serve(twin, "--quantization", ours, "--max-total-tokens", 9000) as server:
            predictions[ours] = served_predictions(server, material)
        predictions[theirs] = llama_predictions(ensure_gguf(source, theirs), material)

    reference = Reference(source)
    by_position: dict[str, list[torch.Tensor]] = {name: [] for name in predictions}
    for index, passage in enumerate(material.passages):
        truth = reference.logprobs(passage[:-1])
        for name, found in predictions.items():
            by_position[name].append(divergences(truth, *found.top[index]))
    letters = reference_letter_logprobs(reference, tokenizer, material.items)

    print(f"{args.source}, a stand-in, against its bfloat16 weights computed in float32.")
    print("| Format | Mean KL | Median KL | Same MMLU answer | Mean error of the letters |")
    print("| --- | --- | --- | --- | --- |")
    means = {}
    agreed = {}
    for name, found in predictions.items():
        values = torch.cat(by_position[name])
        error = (found.letters - letters).abs().mean()
        means[name] = values.mean()
        agreed[name] = int((found.letters.argmax(1) == letters.argmax(1)).sum())
        cells = f"{means[name]:.4f} | {values.median():.4f} | {agreed[name]} of {len(letters)}"
        print(f"| {name} | {cells} | {error:.3f} |")
    worse = [
        f"WORSE {ours} than {theirs} in {measure}"
        for ours, theirs in MATCHES.items()
        for measure, is_worse in (
            ("KL", means[ours] > means[theirs]),
            ("agreement", agreed[ours] < agreed[theirs]),
        )
        if is_worse
    ]
    print(*worse or ["PASS"], sep="\n")
    return 1 if worse else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Compare int8 and int4 with llama.cpp's formats.")
    add = parser.add_argument
    add("--source", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="the twin's Llama")
    add("--data_dir", type=Path, help="MMLU's folder")
    add("--tokens", type=int, default=8000, help="to measure KL divergence on")
    add("--questions", type=int, default=200)
    return parser
