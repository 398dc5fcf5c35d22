"""Times decode with the default drafts, and with two draft models. See docs/performance.md."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.speed.drafts import TASKS, compare
from harness.speed.engines import NO_DRAFTS
from sglang_cohere.cli.exits import run_command
from sglang_cohere.evals.random_model import write_random_model
from sglang_cohere.evals.server import serve
from sglang_cohere.evals.twin import DEFAULT_SOURCE, LEAN_SOURCE, ensure_twin
from sglang_cohere.weights.config_file import read_config

# The least ratio to plain decode that we aim for: in these cells, and in any.
TARGETS = {
    ("editing", "default"): 3.0,
    ("no match", "default"): 0.99,
    ("free", "draft"): 1.4,
    ("quoting", "draft"): 2.0,
}
MIN_RATIO = 0.95


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the launcher.")
    parser.add_argument("--source", default=LEAN_SOURCE)
    parser.add_argument("--draft", default=DEFAULT_SOURCE)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=3)
    args, flags = parser.parse_known_args()
    flags = ["--quantization", "int8", *flags]
    twin, draft = (ensure_twin(source, lean=True) for source in (args.source, args.draft))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        useless = write_random_model(folder / "draft", read_config(str(draft)))
        standalone = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path"]
        ways: dict[str, list[object]] = {"default": [], "draft": [*standalone, draft]}
        ways["useless draft"] = [*standalone, useless]
        plain = stack.enter_context(serve(twin, *flags, *NO_DRAFTS))
        servers = {name: stack.enter_context(serve(twin, *flags, *ways[name])) for name in ways}
        print(
            f"The lean twin of {args.draft} drafts for that of {args.source}. Both are stand-ins."
        )
        ratios = {task: compare(task, plain, servers, args.rounds) for task in args.tasks}
    misses = [
        f"{task} with {name} is under {target}"
        for task, found in ratios.items()
        for name, ratio in found.items()
        if ratio < (target := TARGETS.get((task, name), MIN_RATIO))
    ]
    print(*misses or ["Every target is met."], sep="\n")
    return int(bool(misses))


if __name__ == "__main__":
    run_command(main)
