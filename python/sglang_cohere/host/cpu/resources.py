"""How much of a CPU's cores and memory a server takes, whatever the model."""

import logging
from typing import Any

from sglang_cohere.sizing.capacity import CPU_POOL_SHARE, CPU_REQUESTS, cpu_pool_tokens

logger = logging.getLogger(__name__)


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


def share_memory(
    device: str,
    gpu_id: int,
    distributed: bool = False,
    empty_cache: bool = True,
    cpu_group: Any = None,
) -> float:
    """This rank's share of the free memory in GiB, less the weights that it maps.

    Why: SGLang divides memory by the NUMA nodes or L3 groups, which starves one rank on a chiplet
    CPU, and lets ranks on one node each count the same memory. It takes a container's page cache
    for used, and misses a limit under cgroup v1 or on a nested group.
    Remove when: `get_available_gpu_memory` asks the platform.
    """
    import torch

    from sglang_cohere.cpu.container import free_memory
    from sglang_cohere.cpu.memory import mapped_weights

    share = torch.tensor(max(free_memory() / _local_ranks() - sum(mapped_weights.values()), 0.0))
    if distributed:
        torch.distributed.all_reduce(share, torch.distributed.ReduceOp.MIN, cpu_group)
    return share.item() / 2**30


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


def _local_ranks() -> int:
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    return max(parallel.dp_size * parallel.tp_size * parallel.pp_size // parallel.nnodes, 1)
