"""Times a block's products against cuBLAS's on a GPU. See docs/gpu.md."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.gpu.block import main
from sglang_cohere.cli.exits import run_command

if __name__ == "__main__":
    run_command(main)
