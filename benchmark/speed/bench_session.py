"""Counts what a server reads again in an agent's session. See docs/prompt-cache.md."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.session.command import main
from sglang_cohere.cli.exits import run_command

if __name__ == "__main__":
    run_command(main)
