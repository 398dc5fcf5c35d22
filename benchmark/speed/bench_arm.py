"""Counts the instructions of the Arm kernels under qemu. See docs/performance.md."""

import argparse
import subprocess
import tempfile
from pathlib import Path

from sglang_cohere.cli.exits import run_command

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "python" / "sglang_cohere" / "cpu" / "csrc"
PROBE = ROOT / "benchmark" / "harness" / "speed" / "product_probe.cpp"
SETS = {"neon_dot": "armv8.2-a+dotprod", "neon_i8mm": "armv8.2-a+dotprod+i8mm"}
# The bits of a weight, and the inputs that share a scale.
LAYOUTS = ((4, 64), (4, 32), (6, 16), (8, 32))
TOKENS = 12
PRODUCTS = TOKENS * 1024 * 512


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"Instructions for each 1,000 multiplications, with {TOKENS} tokens.")
    print("| Instruction set |", *(f"{bits} bits, groups of {size} |" for bits, size in LAYOUTS))
    print("| --- |" + " --- |" * len(LAYOUTS))
    with tempfile.TemporaryDirectory() as folder:
        for name in SETS:
            program = _build(name, Path(folder))
            counts = (_count(program, layout, 1) - _count(program, layout, 0) for layout in LAYOUTS)
            print(f"| `{name}` |", *(f"{1000 * count / PRODUCTS:.0f} |" for count in counts))
    return 0


def _build(name: str, folder: Path) -> Path:
    command = ["aarch64-linux-gnu-g++", "-std=c++17", "-O3", "-static", "-fopenmp"]
    command += ["-fno-strict-aliasing", "-fno-math-errno", "-Wno-psabi", f"-march={SETS[name]}"]
    command += [f'-DSC_ISA_HEADER="isa/{name}.h"', f"-I{SOURCES}"]
    subprocess.run([*command, PROBE, SOURCES / "kernels.cpp", "-o", folder / name], check=True)
    return folder / name


def _count(program: Path, layout: tuple[int, int], repeats: int) -> int:
    """qemu logs a line for each instruction."""
    command = ["qemu-aarch64", "-cpu", "max", "-singlestep", "-d", "exec,nochain"]
    command += map(str, (program, *layout, TOKENS, repeats))
    return subprocess.run(command, check=True, capture_output=True).stderr.count(b"Trace ")


if __name__ == "__main__":
    run_command(main)
