"""The Arm kernels, cross-compiled and run under qemu, against this machine's portable ones."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from sglang_cohere.cpu.library import load_library

CASES = Path(__file__).with_name("run_cases.cpp")
SOURCES = Path(__file__).parents[2] / "python" / "sglang_cohere" / "cpu" / "csrc"
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"

pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason=f"needs {COMPILER} and {EMULATOR} (g++-aarch64-linux-gnu, qemu-user)",
)


def results(*command):
    lines = subprocess.check_output(command, text=True).splitlines()
    rows = (line.split("\t") for line in lines)
    return {name: torch.tensor([float(word) for word in values.split()]) for name, values in rows}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    program = tmp_path_factory.mktemp("cases") / "cases"
    library = load_library("portable")
    subprocess.run(
        ["c++", "-std=c++17", f"-I{SOURCES}", CASES, library.handle._name, "-o", program],
        check=True,
    )
    return results(program)


@pytest.mark.parametrize(
    ("name", "architecture", "cpu"),
    [
        ("neon", "armv8-a", "cortex-a72"),
        ("neon_dot", "armv8.2-a+dotprod", "neoverse-n1"),
        ("neon_i8mm", "armv8.2-a+dotprod+i8mm", "max"),
    ],
)
def test_arm_kernels_agree_with_the_portable_ones(tmp_path, expected, name, architecture, cpu):
    command = [COMPILER, "-std=c++17", "-O1", "-static", "-fopenmp", "-fno-strict-aliasing"]
    command += [f"-march={architecture}", f'-DSC_ISA_HEADER="isa/{name}.h"', f"-I{SOURCES}"]
    command += [CASES, SOURCES / "kernels.cpp", SOURCES / "detect.cpp", "-o", tmp_path / name]
    subprocess.run(command, check=True)
    found = results(EMULATOR, "-cpu", cpu, tmp_path / name)
    assert found.keys() == expected.keys()
    for case, values in expected.items():
        assert found[case][0] == values[0] == 0, f"{case} failed"
        # Rotated values can lie halfway between two codes, and then may round either way.
        allowed = 2e-3 if "rotated" in case else 2e-5
        assert (found[case] - values).norm() < allowed * values.norm(), case
