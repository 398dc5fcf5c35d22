"""Times decode on the twin with and without NGRAM. See docs/performance.md."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.speed.drafts import compare
from harness.speed.engines import NO_DRAFTS
from sglang_cohere.cli.exits import run_command
from sglang_cohere.evals.server import serve
from sglang_cohere.evals.twin import DEFAULT_SOURCE, ensure_twin

# The least ratio to plain decode that we aim for.
TARGETS = {"quoting": 2.0, "free": 0.95}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=DEFAULT_SOURCE)
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    flags = ["--max-total-tokens", "9000", *flags]
    twin = ensure_twin(args.source)
    with (
        serve(twin, *flags, *NO_DRAFTS) as plain,
        serve(twin, *flags, "--speculative-algorithm", "NGRAM") as ngram,
    ):
        print(f"The twin of {args.source}, a stand-in, with {' '.join(flags)}. Targets: {TARGETS}")
        ratios = {task: compare(task, plain, {"NGRAM": ngram}, args.rounds) for task in TARGETS}
    return int(any(ratios[task]["NGRAM"] < target for task, target in TARGETS.items()))


if __name__ == "__main__":
    run_command(main)
