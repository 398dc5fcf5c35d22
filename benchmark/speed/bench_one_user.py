"""Times one user of one Q4_K_M file, on our server and on llama.cpp's. See docs/performance.md."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.one_user.command import main
from sglang_cohere.cli.exits import run_command

if __name__ == "__main__":
    run_command(main)
