"""Scores a running server on MMLU. See docs/accuracy.md."""

from sglang_cohere.cli.exits import run_command
from sglang_cohere.evals.mmlu.command import main

if __name__ == "__main__":
    run_command(main)
