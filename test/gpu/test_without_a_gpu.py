"""What a machine with no GPU can show of our Triton kernels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from sglang_cohere.gpu import heads, norm, product, routing
from sglang_cohere.spec import NormSpec

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), "cubin"),
    "sm_90": (GPUTarget("cuda", 90, 32), "cubin"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), "hsaco"),
}


def test_kernels_match_their_references_in_the_interpreter():
    tests = Path(__file__).with_name("test_kernels.py")
    # Triton chooses the interpreter while it is imported.
    env = {**os.environ, "TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "13 passed" in result.stdout, result.stdout
    assert result.returncode == 0


class Compiler:
    """Takes a kernel's place, and compiles it for the arguments of each launch."""

    def __init__(self, kernel, target, binaries):
        self.kernel = kernel
        self.target = target
        self.binaries = binaries

    def __getitem__(self, _):
        return self.compile

    def compile(self, *arguments, num_warps=4, num_stages=3, **constants):
        named = dict(zip(self.kernel.arg_names, arguments, strict=False))
        constants |= {name: None for name, value in named.items() if value is None}
        types = {name: mangle_type(value) for name, value in named.items()}
        source = ASTSource(self.kernel, types | dict.fromkeys(constants, "constexpr"), constants)
        options = {"num_warps": num_warps, "num_stages": num_stages}
        self.binaries.append(triton.compile(source, self.target, options).asm)


@pytest.mark.parametrize("name", TARGETS)
def test_each_kernel_compiles_at_command_as_shapes(name, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    (target, kind) = TARGETS[name]
    binaries = []
    for module, kernel in (
        (norm, "add_norm_kernel"),
        (heads, "heads_kernel"),
        (product, "product_kernel"),
        (routing, "route_kernel"),
    ):
        monkeypatch.setattr(module, kernel, Compiler(getattr(module, kernel), target, binaries))
    x, k = (torch.empty(2, width, dtype=torch.bfloat16) for width in (12288, 1024))
    spec = NormSpec(1e-5, True)
    table = torch.empty(2, 128)
    positions = torch.arange(2)
    for update in (None, x):
        norm.add_norm(x, update, x[0], spec)
    for weights, angles in ((None, table), ((x, k), table), ((x, k), None)):
        heads.prepare_heads(x, k, k, 128, weights, spec, angles, positions)
    for tokens in (x[:1], x):
        product.multiply(tokens, x)
    routing.route_by_sigmoid(k[:, :128], 8)
    assert [binary[kind][:4] for binary in binaries] == [b"\x7fELF"] * 8
