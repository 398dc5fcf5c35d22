"""Times reading a GGUF header with a vocabulary of Cohere's size, beside the `gguf` package."""

import argparse
import tempfile
import time
from pathlib import Path

import gguf

from sglang_cohere.cli.exits import run_command
from sglang_cohere.weights.gguf.files import read_header

TOKENS = 256_000
MAX_SECONDS = 2


def write_header(file: Path) -> None:
    writer = gguf.GGUFWriter(file, "cohere2")
    writer.add_token_list([f"Ġ{number}" for number in range(TOKENS)])
    writer.add_token_types([gguf.TokenType.NORMAL] * TOKENS)
    writer.add_token_merges([f"Ġ{number // 10} {number % 10}" for number in range(TOKENS)])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_header(file := Path(folder) / "header.gguf")
        started = time.perf_counter()
        read_header([file])
        middle = time.perf_counter()
        for field in gguf.GGUFReader(file).fields.values():
            field.contents()
        ours, theirs = middle - started, time.perf_counter() - middle
    print(f"{ours:.2f} s against the gguf package's {theirs:.1f} s, {theirs / ours:.0f} times")
    return int(ours > MAX_SECONDS)


if __name__ == "__main__":
    run_command(main)
