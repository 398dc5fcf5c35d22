"""The command line of benchmark/quality/compare_formats.py."""

import argparse
import importlib.util
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from harness.letters import reference_letter_logprobs, saved_tokenizer
from harness.peers.gguf_files import ensure_gguf
from harness.peers.ik_llama import IkBuild
from harness.quality.ik_formats import put_in_format, write_importance
from harness.quality.material import Material, load_material
from harness.quality.measures import (
    Predictions,
    divergences,
    llama_predictions,
    reference_predictions,
    served_predictions,
)
from sglang_cohere.evals.mmlu.download import ensure_data
from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.results import write_result
from sglang_cohere.evals.server import serve
from sglang_cohere.evals.twin import LEAN_SOURCE, download_source, ensure_twin
from sglang_cohere.host.model.weights.calibration import passage_text

# The format that each of ours should match, of llama.cpp's and of ik_llama.cpp's.
MATCHES = {"int8": "Q8_0", "int5": "Q4_K_M", "int4": "Q4_0"}
IK_MATCHES = {"int8": "Q8_0", "int5": "Q4_K_M", "int4": "IQ4_KS"}
_Measured = Iterator[tuple[str, Predictions]]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 when a format of ours is worse than its match."""
    args = _parser().parse_args(argv)
    if not args.ik_llama and not importlib.util.find_spec("llama_cpp"):
        sys.exit(
            "This needs --ik-llama, or llama.cpp: "
            "pip install --no-binary llama-cpp-python llama-cpp-python"
        )
    source = download_source(args.source)
    twin = ensure_twin(args.source, lean=True)
    tokenizer = saved_tokenizer(twin)
    material = load_material(ensure_data(args.data_dir), tokenizer, args.tokens, args.questions)
    matches = {ours: (IK_MATCHES if args.ik_llama else MATCHES)[ours] for ours in args.widths}

    predictions = dict(_ours(twin, args.widths, material))
    reference = Reference(source)
    truths = [reference.logprobs(passage[:-1]) for passage in material.passages]
    letters = reference_letter_logprobs(reference, tokenizer, material.items)
    kinds = list(dict.fromkeys([*matches.values(), *args.also]))
    if args.ik_llama:
        predictions.update(_ik_llamas(args.ik_llama, source, kinds, reference, material))
    else:
        predictions.update((k, llama_predictions(ensure_gguf(source, k), material)) for k in kinds)

    print(f"{args.source}, a stand-in, against its bfloat16 weights computed in float32.")
    scores = _print_table(predictions, truths, letters)
    divergence = {name: score[0] for name, score in scores.items()}
    write_result(args.json, "quality", {"source": args.source, "mean_kl": divergence})
    worse = [
        f"WORSE {ours} than {theirs} in {measure}"
        for ours, theirs in matches.items()
        for measure, own, other in zip(
            ("KL", "agreement"), scores[ours], scores[theirs], strict=True
        )
        if own > other
    ]
    print(*worse or ["PASS"], sep="\n")
    return 1 if worse else 0


def _ours(twin: Path, widths: Sequence[str], material: Material) -> _Measured:
    for width in widths:
        print(f"Running {width}", file=sys.stderr)
        with serve(twin, "--quantization", width, "--max-total-tokens", 9000) as server:
            yield width, served_predictions(server, material)


def _ik_llamas(
    build: IkBuild, source: Path, kinds: Sequence[str], reference: Reference, material: Material
) -> _Measured:
    """Each format is calibrated on the same text as ours. This uses up the reference."""
    with tempfile.TemporaryDirectory() as folder:
        importance = Path(folder) / "importance.dat"
        write_importance(reference, material.tokenizer.encode(passage_text()).ids, importance)
        for kind in kinds:
            bits = put_in_format(reference, build, ensure_gguf(source, "F16"), kind, importance)
            print(f"{kind} takes {bits:.2f} bits a weight.", flush=True)
            yield kind, reference_predictions(reference, material)


def _print_table(
    predictions: dict[str, Predictions], truths: list[Tensor], letters: Tensor
) -> dict[str, tuple[float, int]]:
    """Returns each format's mean KL, and how many of its answers are not the reference's."""
    print("| Format | Mean KL | Median KL | Same MMLU answer | Mean error of the letters |")
    print("| --- | --- | --- | --- | --- |")
    scores = {}
    for name, found in predictions.items():
        pairs = zip(truths, found.top, strict=True)
        values = torch.cat([divergences(truth, *top) for truth, top in pairs])
        error = (found.letters - letters).abs().mean()
        agreed = int((found.letters.argmax(1) == letters.argmax(1)).sum())
        cells = f"{values.mean():.4f} | {values.median():.4f} | {agreed} of {len(letters)}"
        print(f"| {name} | {cells} | {error:.3f} |")
        scores[name] = float(values.mean()), len(letters) - agreed
    return scores


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Compare our widths with a peer's formats.")
    add = parser.add_argument
    add("--source", default=LEAN_SOURCE, help="the twin's Llama")
    add("--data_dir", type=Path, help="MMLU's folder")
    add("--tokens", type=int, default=8000, help="to measure KL divergence on")
    add("--questions", type=int, default=200)
    add("--widths", nargs="+", choices=MATCHES, default=list(MATCHES))
    add("--ik-llama", type=IkBuild.at, metavar="FOLDER", help="that holds ik_llama.cpp's programs")
    add("--also", nargs="+", default=[], metavar="TYPE", help="more of the peer's, such as Q5_K_M")
    add("--json", type=Path, default=Path("results/quality.json"))
    return parser
