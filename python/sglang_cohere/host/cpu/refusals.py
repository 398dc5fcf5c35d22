"""Refuses, by name, the flags and requests that would take a CPU to code for a GPU."""

from typing import Any

from sglang_cohere.host.architectures import OUR_IMPLEMENTATIONS
from sglang_cohere.host.launch.devices import CPU_BACKEND, uses_our_kernels
from sglang_cohere.host.launch.plan import plan_for_flags

_GPU_SWITCHES = (
    "enable_flexkv",
    "enable_forward_pass_metrics",
    "enable_hierarchical_cache",
    "enable_lmcache",
    "enable_lora_overlap_loading",
    "enable_memory_saver",
    "enable_return_routed_experts",
    "enable_unified_cache_external_linker",
    "rl_on_policy_target",
    "use_ray",
)
_GPU_VALUES = {
    "device": ("cuda", "hpu", "musa", "npu", "xpu"),
    "disaggregation_mode": ("prefill", "decode"),
    "kv_canary": ("log", "raise"),
    "load_format": ("fastsafetensors", "layered", "remote_instance"),
}
_ATTENTION_BACKENDS = (CPU_BACKEND, "torch_native", "intel_amx", "flex_attention")
# These loaders copy only parameters, and the scales of our quantised matrices are not parameters.
_COPYING_FORMATS = ("presharded", "remote")


def refuse_gpu_flags(flags: Any) -> None:
    found = [_spelt(name) for name in _GPU_SWITCHES if getattr(flags, name)]
    for name, values in _GPU_VALUES.items():
        if (value := getattr(flags, name)) in values:
            found.append(f"{_spelt(name)} {value}")
    if flags.offload_group_size > 0:
        found.append("--offload-group-size")
    if found:
        raise ValueError(f"{' and '.join(found)} needs a GPU, and PyTorch sees none. Drop it.")


def check_launch(server_args: Any) -> None:
    from sglang.srt.arg_groups.model_override_base import (
        attention_backends_of,
        resolving_view,
    )

    flags = resolving_view(server_args)
    backends = set(attention_backends_of(flags))
    if others := backends - set(_ATTENTION_BACKENDS):
        raise ValueError(
            f"The {others.pop()} attention backend needs a GPU, and PyTorch sees none. "
            "Drop --attention-backend."
        )
    if CPU_BACKEND in backends and not uses_our_kernels(backends):
        raise ValueError(
            f"{CPU_BACKEND} serves both prefill and decode, or neither. Use --attention-backend."
        )
    plan = plan_for_flags(server_args)
    if flags.load_format in _COPYING_FORMATS and plan and (plan.rounding or plan.reader):
        raise ValueError(f"On a CPU, --load-format {flags.load_format} keeps no quantised weights.")
    is_our_arithmetic = plan and flags.model_impl in OUR_IMPLEMENTATIONS
    if flags.enable_deterministic_inference and (
        not is_our_arithmetic or flags.enable_lora or flags.lora_paths or flags.tp_size > 2
    ):
        raise ValueError(
            "On a CPU, --enable-deterministic-inference needs one of Cohere's models, no LoRA, and "
            "a --tp-size of 1 or 2. Drop it: a request's seed works without it."
        )


def refuse_gpu_profile(req: Any) -> None:
    """The scheduler would call CUDA's or ROCm's profiler, and stop."""
    from fastapi import HTTPException

    # Clients ask for CPU and GPU by default, and get the first.
    wanted = set(req.activities or ["CPU"])
    if "CPU" not in wanted or wanted - {"CPU", "GPU"}:
        raise HTTPException(400, 'This server has no GPU, so profile with activities ["CPU"].')


def refuse_release(*_: Any, **__: Any) -> None:
    """Answers 400 to /release_memory_occupation.

    Why: the scheduler waits for CUDA there, and stops.
    Remove when: that handler uses the server's own device.
    """
    raise ValueError("Only a GPU's memory can be released, and this server has no GPU.")


def _spelt(name: str) -> str:
    return f"--{name.replace('_', '-')}"
