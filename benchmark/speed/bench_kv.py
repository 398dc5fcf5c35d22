"""Counts the requests that a server holds with no flag, beside two other pools of equal bytes.

The model has Command R7B's window and layer pattern, and is thin enough for long prompts.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.speed.engines import NO_DRAFTS
from harness.speed.memory import anonymous_bytes
from harness.speed.occupancy import held_at_once
from sglang_cohere.cli.exits import run_command
from sglang_cohere.evals.random_model import COMMAND_R7B, write_random_model
from sglang_cohere.evals.server import serve

THIN = {**COMMAND_R7B, "vocab_size": 512, "hidden_size": 32, "intermediate_size": 32}
THIN |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
THIN |= {"num_hidden_layers": 4, "max_position_embeddings": 131072}
# A key and a value of 32 bfloat16 numbers in each of four layers.
TOKEN_BYTES = 2 * 32 * 2 * 4
# SGLang's own default gives each of the three sliding layers this share of the global one's slots.
STOCK_RATIO = 0.8
# Each load's prompt length, its number of requests, and the least ratio to a plain pool.
LOADS = ((32768, 44, 2.5), (4000, 120, 0.95), (32768, 44, 2.5))


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        path = write_random_model(Path(folder) / "thin", THIN)
        with serve(path) as ours:
            size = ours.memory_usage()["kvcache"] * 2**30
            tokens = int(size / TOKEN_BYTES)
            memory = {"idle": anonymous_bytes(ours.pid)}
            plain_flags = ["--disable-hybrid-swa-memory", "--max-total-tokens", tokens]
            stock_flags = ["--swa-full-tokens-ratio", STOCK_RATIO, *NO_DRAFTS]
            stock_flags += ["--max-total-tokens", int(4 * tokens / (1 + 3 * STOCK_RATIO))]
            with serve(path, *plain_flags) as plain, serve(path, *stock_flags) as stock:
                servers = (ours, plain, stock)
                print(
                    "Pools, MB:",
                    *(f"{s.memory_usage()['kvcache'] * 2**30 / 1e6:.0f}" for s in servers),
                )
                for seed, (length, count, target) in enumerate(LOADS):
                    held, baseline, usual = (held_at_once(s, length, count, seed) for s in servers)
                    print(
                        f"{length} tokens: {held} requests, against {usual} with SGLang's default "
                        f"and a plain pool's {baseline} ({held / baseline:.2f} times; "
                        f"target {target})"
                    )
                    missed |= held < target * baseline
            memory["with a full cache"] = anonymous_bytes(ours.pid)
            ours.flush_cache()
            time.sleep(2)  # The scheduler gives pages back when it is idle.
            memory["after a flush"] = anonymous_bytes(ours.pid)
    print("Resident:", ", ".join(f"{size / 1e6:.0f} MB {when}" for when, size in memory.items()))
    return int(missed)


if __name__ == "__main__":
    run_command(main)
