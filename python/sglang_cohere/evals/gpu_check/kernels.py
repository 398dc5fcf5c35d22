"""Our Triton kernels against their references, at real models' shapes."""

from pathlib import Path

import torch

from sglang_cohere.evals.gpu_check import device
from sglang_cohere.evals.gpu_check.steps import Outcome
from sglang_cohere.evals.random_model import COMMAND_R7B, NORTH_TENTH
from sglang_cohere.evals.verify.report import Check
from sglang_cohere.gpu.self_check import RankSizes, find_mismatch
from sglang_cohere.spec import parse_spec

_WIDE = {"hidden_size": 12288, "intermediate_size": 33792, "num_attention_heads": 96}
_MODELS = {
    "Command R7B": COMMAND_R7B,
    "Command R+": {**COMMAND_R7B, **_WIDE, "use_qk_norm": True},
    "North": NORTH_TENTH,
}


def check_kernels(_folder: Path, _flags: list[str]) -> Outcome:
    checks = []
    for name, config in _MODELS.items():
        spec = parse_spec(config)
        sizes = RankSizes(spec.heads, spec.kv_heads)
        for dtype in ("bfloat16", "float16"):
            problem = find_mismatch(spec, sizes, getattr(torch, dtype), device.name())
            checks.append(Check.that(f"{name}, {dtype}", not problem, problem or ""))
    return Outcome(checks)
