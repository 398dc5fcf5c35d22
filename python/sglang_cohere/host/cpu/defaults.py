"""The hooks that make SGLang run well on our CPU platform, whatever the model."""

import logging
from collections.abc import Callable
from typing import Any

from sglang_cohere.host.launch.windows import CPU_BACKEND
from sglang_cohere.sizing.capacity import CPU_POOL_SHARE, CPU_REQUESTS, cpu_pool_tokens

logger = logging.getLogger(__name__)

# SGLang's own reserve is made for a GPU, and would leave Command R7B no KV pool in 24 GB.
_MEM_FRACTION = 0.95
# A CPU's multipliers are saturated well before this, so a longer chunk would only take more
# memory and make running requests wait longer.
_CHUNK_TOKENS = 512


def default_device(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Makes `--device cpu` the default, with a prefill chunk to suit it.

    Why: SGLang takes the platform's torch.device for a string, and crashes.
    Remove when: `handle_missing_default_values` accepts what `get_device` returns.
    """
    _declare_unset(server_args, device="cpu", chunked_prefill_size=_CHUNK_TOKENS)
    previous(server_args)


def default_backends(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Chooses our attention backend, and keeps the scheduler from wasting the cores.

    Why: SGLang picks torch_native on any CPU without asking the platform, spins on a core when
    idle, and delays each result by a step to overlap with a GPU that is not there.
    Remove when: `handle_cpu_backends` consults `get_default_attention_backend`.
    """
    from sglang.srt.arg_groups.overrides import declare_resolution

    _declare_unset(server_args, attention_backend=CPU_BACKEND, mem_fraction_static=_MEM_FRACTION)
    declare_resolution(server_args, __name__, sleep_on_idle=True, disable_overlap_schedule=True)
    previous(server_args)


def share_cores(*, numa_index: int, world_size: int) -> str:
    """Gives this rank its share of the cores that the process may use.

    Why: SGLang refuses more ranks than NUMA nodes, and then lets every rank take every core.
    Remove when: SGLang applies this function's result without sgl_kernel.
    """
    from sglang_cohere.cpu.threads import claim_cores

    return ",".join(map(str, claim_cores(numa_index, _local_ranks())))


def skip_stock_thread_setup(**_: Any) -> None:
    """Leaves the threads as `share_cores` set them.

    Why: on Arm SGLang calls sgl_kernel here, which has no CPU build on PyPI.
    Remove when: `_init_cpu_threads_env` is skipped on out-of-tree platforms.
    """


def keep_true_sizes(model_config: Any, *_: Any) -> Any:
    """Leaves the config's sizes as the checkpoint has them.

    Why: on any CPU SGLang pads heads and the MLP for its AMX kernels, but pads the weights to
    match only under its own CPU engine.
    Remove when: `adjust_config_with_unaligned_cpu_tp` is skipped on out-of-tree platforms.
    """
    return model_config


def count_page_cache_as_free() -> int:
    """Gives the room in the tightest control group, with the page cache that it would give up.

    Why: reading the weights fills a container's memory limit with page cache, and SGLang then
    finds no room for the KV pool. It also misses a limit under cgroup v1 or on a nested group.
    Remove when: `get_free_cpu_memory` reads memory.stat, in each of the process's groups.
    """
    from sglang_cohere.cpu.container import free_memory

    return free_memory()


def share_memory(node_gigabytes: float, *_: Any, **__: Any) -> float:
    """Divides free memory among the ranks, and takes off the weights that this one maps.

    Why: SGLang divides it by the NUMA nodes or L3 groups, which starves one rank on a chiplet
    CPU, and lets ranks on one node each count the same memory.
    Remove when: `get_available_gpu_memory` asks the platform.
    """
    from sglang.srt.utils import get_cpu_ids_by_node

    from sglang_cohere.cpu.memory import mapped_weights

    share = node_gigabytes * max(len(get_cpu_ids_by_node()), 1) / _local_ranks()
    return max(share - sum(mapped_weights.values()) / 2**30, 0)


def limit_default_pool(
    kv_setup: Any, budget_bytes: int, *, cap_tokens: int | None = None
) -> tuple[tuple[Any, int], dict[str, Any]] | None:
    """Bounds the KV pool when the user gave no size.

    Why: SGLang takes nearly all free memory and zero-fills it, which suits only a GPU.
    Remove when: a platform can set the default size of the pool.
    """
    import torch
    from sglang.srt.model_executor.pool_configurator import create_memory_pool_configurator
    from sglang.srt.runtime_context import get_memory, get_server_args

    given = get_server_args()
    if given.max_total_tokens is not None or given.mem_fraction_static is not None:
        return None
    tokens = cpu_pool_tokens(kv_setup.model_config.context_len)
    logger.info(
        "sglang-cohere leaves half of the free memory to other programs; "
        "--max-total-tokens sets the size of the KV pool."
    )
    budget_bytes = int(budget_bytes * CPU_POOL_SHARE)
    if get_memory().enable_unified_memory:
        # That takes all of its budget, whatever the limit on tokens.
        pools = create_memory_pool_configurator(kv_setup)
        limit = pools.calculate_pool_sizes_from_max_tokens(tokens, kv_setup.page_size)
        table_bytes = torch.int32.itemsize * kv_setup.model_config.context_len
        table_bytes *= 1 + (given.max_running_requests or CPU_REQUESTS)
        budget_bytes = min(budget_bytes, limit.unified_memory_pool_bytes + table_bytes)
    return (kv_setup, budget_bytes), {"cap_tokens": min(tokens, cap_tokens or tokens)}


def limit_default_requests(requests: int, *_: Any, **__: Any) -> int:
    """Bounds the running requests when the user gave no number.

    Why: SGLang zero-fills a row of slots for each of 2,048 requests or more, which is 1 GB for a
    128k context.
    Remove when: a platform can set that default.
    """
    from sglang.srt.runtime_context import get_schedule

    return requests if get_schedule().max_running_requests else min(requests, CPU_REQUESTS)


def _declare_unset(server_args: Any, **defaults: Any) -> None:
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    flags = resolving_view(server_args)
    unset = {name: value for name, value in defaults.items() if getattr(flags, name) is None}
    declare_resolution(server_args, __name__, **unset)


def _local_ranks() -> int:
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    return max(parallel.dp_size * parallel.tp_size * parallel.pp_size // parallel.nnodes, 1)
