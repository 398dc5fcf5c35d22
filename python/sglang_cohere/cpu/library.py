"""Chooses the kernel library for this CPU."""

import functools
from pathlib import Path

import torch

import sglang_cohere.cpu
from sglang_cohere.cpu.abi import Library
from sglang_cohere.cpu.self_check import check_against
from sglang_cohere.settings import ISA

# The instruction sets are listed with the fastest first.
X86_SETS = ("avx512_bf16", "avx512_vnni", "avx512", "avx_vnni", "avx2")
ARM_SETS = ("neon_i8mm", "neon_dot", "neon")


def library_file(instruction_set: str) -> Path:
    name = f"libkernels_{instruction_set}.so"
    # An editable install keeps the libraries apart from the sources.
    for folder in sglang_cohere.cpu.__path__:
        if (path := Path(folder) / name).exists():
            return path
    raise FileNotFoundError(f"sglang-cohere was installed without {name}. Install it again.")


@functools.cache
def load_library(instruction_set: str) -> Library:
    return Library(instruction_set, str(library_file(instruction_set)))


def runnable_instruction_sets() -> list[str]:
    cpu_runs = load_library("portable").handle.sc_cpu_runs
    return [name for name in (*X86_SETS, *ARM_SETS, "portable") if cpu_runs(name.encode())]


def has_amx() -> bool:
    """Whether oneDNN can use AMX. Naming an instruction set keeps every product on our kernels."""
    return not ISA.text() and torch.cpu._is_amx_tile_supported()


@functools.cache
def active_library() -> Library:
    """The best library, or the one that the setting names, checked against the portable one."""
    runnable = runnable_instruction_sets()
    chosen = ISA.text() or runnable[0]
    if chosen not in runnable:
        raise ValueError(f"{ISA.name}={chosen}, but this CPU runs only: {', '.join(runnable)}.")
    library = load_library(chosen)
    if problem := check_against(library, load_library("portable")):
        raise RuntimeError(
            f"The {chosen} kernels disagree with the portable ones on this CPU ({problem}). "
            f"Set {ISA.name} to a lower one of {', '.join(runnable)}, and please report this."
        )
    return library
