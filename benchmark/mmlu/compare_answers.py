"""Compares the answers of bench_sglang.py with a model's in transformers. See docs/accuracy.md."""

import argparse
import dataclasses
import operator
import sys
from pathlib import Path

from transformers.utils import cached_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.letters import reference_predictions, saved_tokenizer
from sglang_cohere import read_results
from sglang_cohere.cli.exits import run_command
from sglang_cohere.evals.mmlu.prompts import Item
from sglang_cohere.evals.mmlu.scores import scores_by_category
from sglang_cohere.evals.reference import Reference

MIN_AGREEMENT = 97


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", help="a model id or path, which transformers runs in float32")
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        help=f"from --raw-result-file; the first must agree on {MIN_AGREEMENT}%% of questions",
    )
    args = parser.parse_args()

    runs = [read_run(file) for file in args.files]
    items = runs[0][0]
    if any(others != items for others, _ in runs):
        raise ValueError("The files hold different questions. Use one --limit, --nsub and --seed.")
    tokenizer = saved_tokenizer(Path(cached_file(args.reference, "tokenizer.json")).parent)
    expected = reference_predictions(Reference(args.reference), tokenizer, items)

    print(f"{args.reference} in transformers: {scores_by_category(items, expected)['overall']}")
    agreements = []
    for file, (_, predictions) in zip(args.files, runs, strict=True):
        agreements.append(100 * sum(map(operator.eq, predictions, expected)) / len(items))
        score = scores_by_category(items, predictions)["overall"]
        print(f"{file}: {score}, the same answer on {agreements[-1]:.1f}%")
    passed = agreements[0] >= MIN_AGREEMENT
    print("PASS" if passed else "FAIL")
    return 0 if passed else 1


def read_run(file: Path) -> tuple[list[Item], list[str]]:
    records = read_results(file)
    if not records or any(record["format"] != "mmlu-answer" for record in records):
        raise ValueError(f"{file} is not a --raw-result-file of bench_sglang.py.")
    names = [field.name for field in dataclasses.fields(Item)]
    items = [Item(**{name: record[name] for name in names}) for record in records]
    return items, [record["prediction"] for record in records]


if __name__ == "__main__":
    run_command(main)
