import os
import subprocess
from pathlib import Path

import pytest
import torch

from sglang_cohere.cpu.abi import Library
from sglang_cohere.cpu.library import X86_SETS, load_library, runnable_instruction_sets

HERE = Path(__file__).parent
SOURCE = HERE.parents[1] / "python" / "sglang_cohere" / "cpu" / "csrc" / "kernels.cpp"
RUNNABLE = runnable_instruction_sets()

LIBRARIES = [pytest.param((name, "installed"), id=name) for name in RUNNABLE] + [
    pytest.param((name, "simde"), id=f"{name}-simde", marks=[pytest.mark.slow] * (name in RUNNABLE))
    for name in X86_SETS
]
# The set that this machine serves with, and on request the others.
SANITIZED = [
    pytest.param((name, "sanitized"), id=name, marks=[pytest.mark.slow] * (name != RUNNABLE[0]))
    for name in RUNNABLE
]


def pytest_generate_tests(metafunc):
    if "library" in metafunc.fixturenames:
        builds = SANITIZED if metafunc.config.getoption("sanitize") else LIBRARIES
        metafunc.parametrize("library", builds, indirect=True, scope="session")


@pytest.fixture(scope="session")
def library(request, tmp_path_factory):
    name, build = request.param
    if build == "installed":
        return load_library(name)
    path = tmp_path_factory.mktemp(build) / f"{name}.so"
    command = ["c++", "-std=c++17", "-Og", "-fopenmp", "-fPIC", "-shared", "-fvisibility=hidden"]
    command += ["-fno-strict-aliasing", "-Wno-psabi", f'-DSC_ISA_HEADER="isa/{name}.h"']
    command += _simde_flags(name) if build == "simde" else _sanitizer_flags()
    subprocess.run([*command, SOURCE, "-o", path], check=True, env={**os.environ, "LD_PRELOAD": ""})
    return Library(name, str(path))


@pytest.fixture(autouse=True)
def _guarded_weights(request, monkeypatch):
    """AddressSanitizer guards what malloc gives, and not a mapping."""
    if request.config.getoption("sanitize"):
        for module in ("packed", "coded"):
            monkeypatch.setattr(
                f"sglang_cohere.cpu.matrices.{module}.huge_zeros",
                lambda shape, dtype: torch.zeros(shape, dtype=dtype),
            )


def _simde_flags(name):
    probe = subprocess.run(
        ["c++", "-E", "-xc++", "-"], input=b"#include <simde/check.h>", capture_output=True
    )
    if probe.returncode:
        pytest.skip(f"{name} needs SIMDe's headers here (libsimde-dev)")
    flags = ["-mavx2", "-mfma", "-mf16c"] * ("avx2" in RUNNABLE)  # For speed alone.
    return [*flags, f'-DSC_EMULATED_INTRINSICS="{HERE / "emulated_intrinsics.h"}"']


def _sanitizer_flags():
    return ["-march=native", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
