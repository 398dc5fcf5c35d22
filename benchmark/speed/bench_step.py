"""What a decode step costs outside the kernels, on a model too thin to keep them busy.

With many cores the kernels shrink and this does not, so it bounds the speed of a large machine.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.speed.engines import our_server
from sglang_cohere.cli.exits import run_command
from sglang_cohere.evals.random_model import COMMAND_R7B, write_random_model

THIN = {**COMMAND_R7B, "vocab_size": 512, "hidden_size": 64, "intermediate_size": 64}
THIN |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
STEPS = 200


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=9)
    args = parser.parse_args()
    for layers in (4, 32):
        with tempfile.TemporaryDirectory() as folder:
            path = write_random_model(Path(folder) / "thin", {**THIN, "num_hidden_layers": layers})
            with our_server(path, "bf16") as engine:
                for streams in (1, 16):
                    prompts = [[3 + stream] * 4 for stream in range(streams)]
                    runs = [engine.prefill_and_decode(prompts, STEPS) for _ in range(args.rounds)]
                    times = [1000 * decode / STEPS for _, decode in runs]
                    print(
                        f"{layers} layers, {streams} streams: {statistics.median(times):.2f} ms a "
                        f"step ({min(times):.2f} to {max(times):.2f})"
                    )
    return 0


if __name__ == "__main__":
    run_command(main)
