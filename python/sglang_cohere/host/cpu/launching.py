"""The flags of a launch on our CPU platform, whatever the model."""

from collections.abc import Callable
from typing import Any

from sglang_cohere.host.cpu.collector import collect_as_usual
from sglang_cohere.host.cpu.forking import fork_children
from sglang_cohere.host.cpu.refusals import check_launch, refuse_gpu_flags
from sglang_cohere.host.launch.devices import CPU_BACKEND, uses_our_kernels

# SGLang's own reserve is made for a GPU, and would leave Command R7B no KV pool in 24 GB.
_MEM_FRACTION = 0.95
# A CPU's multipliers are saturated well before this, so a longer chunk would only take more
# memory and make running requests wait longer.
_CHUNK_TOKENS = 512


def set_default_flags(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Refuses the flags that need a GPU, and gives the others defaults that suit a CPU.

    Why: SGLang takes the platform's torch.device for a string, picks an attention backend without
    asking the platform, spins on a core when idle, and delays each result by a step to overlap
    with a GPU that is not there. Flags for a GPU end in tracebacks, some at the first request.
    Remove when: a platform can set these defaults, and name the flags that it supports.
    """
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    refuse_gpu_flags(resolving_view(server_args))
    declare_unset(
        server_args,
        device="cpu",
        attention_backend=CPU_BACKEND,
        chunked_prefill_size=_CHUNK_TOKENS,
        mem_fraction_static=_MEM_FRACTION,
    )
    declare_resolution(server_args, __name__, sleep_on_idle=True, disable_overlap_schedule=True)
    previous(server_args)


def skip_unified_memory_checks(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Skips SGLang's checks of unified memory, since `share_by_default` has made its own.

    Why: they refuse the speculative algorithms whose GPU workers do not translate slots.
    Remove when: they ask the algorithm.
    """
    from sglang.srt.arg_groups.model_override_base import resolving_view

    if not resolving_view(server_args).enable_unified_memory:
        previous(server_args)


def allow_int8_cache(server_args: Any, _previous: Callable[[Any], None]) -> None:
    """Allows --kv-cache-dtype int8 with our attention, which keeps the scales among the codes.

    Why: SGLang allows that type only on Ascend's NPUs.
    Remove when: `handle_int8_kv_cache_compatibility` asks the platform.
    """
    from sglang.srt.arg_groups.model_override_base import attention_backends_of, resolving_view

    flags = resolving_view(server_args)
    if flags.kv_cache_dtype == "int8" and not uses_our_kernels(attention_backends_of(flags)):
        raise ValueError(f"Only {CPU_BACKEND} reads an int8 KV cache. Drop --attention-backend.")


def prepare_to_start(check: Callable[[Any], None], server_args: Any) -> None:
    """Checks what depends on the model and the backends, and chooses how the processes start.

    Why: a GPU's attention backend fails at the first request, and some flags give wrong numbers.
    SGLang spawns its processes for CUDA's sake, and then each imports everything again.
    Remove when: a platform can name the backends that it runs, and how its processes start.
    """
    check_launch(server_args)
    check(server_args)
    fork_children(server_args)
    collect_as_usual()


def declare_unset(server_args: Any, **defaults: Any) -> None:
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    flags = resolving_view(server_args)
    unset = {name: value for name, value in defaults.items() if getattr(flags, name) is None}
    declare_resolution(server_args, __name__, **unset)
