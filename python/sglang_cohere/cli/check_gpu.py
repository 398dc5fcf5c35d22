"""`sglang-cohere check-gpu`: whether this GPU serves each kind of model right, and how fast."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from sglang_cohere.evals.gpu_check.steps import STEPS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        choices=STEPS,
        default=list(STEPS),
        metavar="STEP",
        help=", ".join(STEPS),
    )
    add("--minutes", type=float, default=7.5, help="a step that is not done by then fails (7.5)")
    add("--output", type=Path, default=Path("results/gpu-check.json"))


def run(args: argparse.Namespace, launch_flags: Sequence[str]) -> int:
    """Returns 1 when a check fails. A missed target for speed is reported, and is no failure."""
    if not 0 < args.minutes < 10_000:
        raise ValueError(f"--minutes must be a positive number, not {args.minutes}.")
    from sglang_cohere.evals.gpu_check.schedule import check_gpu

    steps = [step for step in STEPS if step in args.only]
    report = check_gpu(steps, launch_flags, 60 * args.minutes, args.output)
    print(report.as_text())
    print("Written:", args.output)
    return 0 if report.passed else 1
