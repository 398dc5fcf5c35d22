"""Compares our widths with llama.cpp's formats, on the twin. See docs/quantization.md."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.quality.command import main
from sglang_cohere.cli.exits import run_command

if __name__ == "__main__":
    run_command(main)
