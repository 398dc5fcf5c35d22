"""Times what the plugin adds to the start of any model's server. See docs/performance.md."""

import statistics
import subprocess
import sys

from sglang_cohere.cli.exits import run_command

# The launcher imports its arguments before it loads plugins.
PROGRAM = """
import time
started = time.perf_counter()
import sglang.launch_server
middle = time.perf_counter()
import sglang_cohere.plugin
sglang_cohere.plugin.register()
print(middle - started, time.perf_counter() - middle)
"""
ROUNDS = 5
MAX_SECONDS = 0.05


def main() -> int:
    command = [sys.executable, "-W", "ignore", "-c", PROGRAM]
    rounds = [map(float, subprocess.check_output(command).split()[-2:]) for _ in range(ROUNDS)]
    launcher, plugin = map(statistics.median, zip(*rounds, strict=True))
    print(f"SGLang's launcher: {1000 * launcher:.0f} ms")
    print(f"The plugin: {1000 * plugin:.0f} ms, or {plugin / launcher:.1%} of that")
    return int(plugin > MAX_SECONDS)


if __name__ == "__main__":
    run_command(main)
