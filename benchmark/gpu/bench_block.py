"""Times our block against the plain form on a GPU. See docs/gpu.md."""

from sglang_cohere.cli.exits import run_command
from sglang_cohere.evals.gpu_check.layer import main

if __name__ == "__main__":
    run_command(main)
