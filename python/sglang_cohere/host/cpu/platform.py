"""The SGLang platform for a machine with no accelerator.

SGLang loads this while its own utilities are half imported, so other imports wait.
"""

from typing import Any

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.interface import PlatformEnum, SRTPlatform

from sglang_cohere.host.attaching import attach, attach_now
from sglang_cohere.host.cpu import manifest
from sglang_cohere.host.cpu.collector import collect_rarely
from sglang_cohere.host.launch.devices import CPU_BACKEND
from sglang_cohere.host.launch.plan import plan_for_flags
from sglang_cohere.host.launch.quiet import hide_gpu_warnings


class CpuPlatform(CpuDeviceMixin, SRTPlatform):
    # Out of tree, so that SGLang takes no branch that needs its AMX kernels.
    _enum = PlatformEnum.OOT

    def __init__(self) -> None:
        from sglang.srt.arg_groups import choices

        super().__init__()
        collect_rarely()
        hide_gpu_warnings()
        choices.add_attention_backend_choices([CPU_BACKEND])
        choices.add_deterministic_attention_backend_choices([CPU_BACKEND])
        choices.add_radix_supported_deterministic_attention_backend_choices([CPU_BACKEND])
        # Here and not in the general plugin, which SGLANG_PLUGINS can switch off.
        attach(manifest.PLATFORM)

    def get_default_attention_backend(self) -> str:
        return CPU_BACKEND

    def get_kv_pool_cls(self, *, kind: str) -> type | None:
        from sglang_cohere.host.cpu.kv_access import CpuKVPool

        return CpuKVPool if kind == "mha" else None

    def get_torch_profiler_activity_str(self) -> str:
        return "CPU"

    def get_torch_profiler_activity(self) -> torch.profiler.ProfilerActivity:
        return torch.profiler.ProfilerActivity.CPU

    def apply_profile_request_defaults(self, req: Any) -> None:
        from sglang_cohere.host.cpu.refusals import refuse_gpu_profile

        refuse_gpu_profile(req)

    def init_backend(self) -> None:
        from sglang.srt.layers.attention.attention_registry import register_attention_backend
        from sglang.srt.layers.sampler import register_sampler_backend

        register_attention_backend(CPU_BACKEND)(_create_backend)
        # SGLang insists on this name on a CPU.
        register_sampler_backend("pytorch", _create_sampler)


def _create_sampler() -> Any:
    from sglang.srt.environ import envs
    from sglang.srt.runtime_context import get_lora, get_memory, get_server_args, get_spec

    from sglang_cohere.host.cpu.sampler import CpuSampler
    from sglang_cohere.host.launch.prompt_cache import prompt_folder

    # A scheduler makes its sampler first, before the KV pool and LoRA's manager.
    attach_now(*manifest.SCHEDULER)
    if get_spec().speculative_algorithm:
        attach_now(*manifest.DRAFTS)
    if get_memory().enable_unified_memory:
        attach_now(*manifest.SHARED_POOL)
    if get_lora().enable_lora and plan_for_flags(get_server_args()):
        attach_now(*manifest.LORA)
    if prompt_folder() and plan_for_flags(get_server_args()):
        attach_now(*manifest.PROMPT_CACHE)
    # Else each batch is copied to fixed addresses, which only a GPU's graphs need.
    envs.SGLANG_EAGER_INPUT_NO_COPY.set(True)
    if not get_server_args().enable_torch_compile:
        # Else the first repetition penalty stalls the server, or stops one with no compiler.
        torch.compiler.set_stance("force_eager")
    return CpuSampler()


def _create_backend(runner: Any) -> Any:
    from sglang_cohere.host.cpu.attention import CpuAttentionBackend

    return CpuAttentionBackend(runner)
