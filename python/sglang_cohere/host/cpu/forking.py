"""Lets a CPU server's processes share one copy of what they import, and of the tokenizer."""

import ctypes
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from sglang_cohere import settings
from sglang_cohere.host.launch.plan import plan_for_flags
from sglang_cohere.host.launch.tokenizer import served_tokenizer

logger = logging.getLogger(__name__)

_LAUNCHERS = ("launch_server.py", "sglang")
_OMP_PAUSE_SOFT = 1


def fork_children(server_args: Any) -> None:
    """Has SGLang's own launcher fork the scheduler and the detokenizer, where that is safe."""
    from sglang.srt.arg_groups.model_override_base import resolving_view

    # A program that embeds SGLang may hold anything, and chooses its own start method.
    is_launcher = Path(sys.argv[0]).name in _LAUNCHERS
    if not is_launcher or not plan_for_flags(server_args):
        return
    flags = resolving_view(server_args)
    if not flags.skip_tokenizer_init:
        served_tokenizer(flags, flags)  # The children then inherit it.
    if reason := _reason_to_spawn(flags):
        logger.info("sglang-cohere: each process imports SGLang again, because %s.", reason)
        return
    start_by_forking()


def start_by_forking() -> None:
    multiprocessing.set_start_method("fork", force=True)
    os.register_at_fork(before=_prepare, after_in_child=_forget_signal_handlers)


def _reason_to_spawn(flags: Any) -> str | None:
    if not settings.FORK.is_on():
        return f"{settings.FORK.name} is 0"
    if flags.dp_size > 1:
        return "SGLang starts replicas from several threads"
    if flags.numa_node is not None:
        return "--numa-node starts a scheduler through numactl"
    if threading.active_count() > 1:
        return "the launcher has other threads, whose locks a copy would keep"
    if not hasattr(_openmp(), "omp_pause_resource_all"):
        return "this PyTorch's OpenMP cannot stop its threads"
    return None


def _openmp() -> ctypes.CDLL:
    """A symbol is also looked for in the libraries that this one needs."""
    import torch

    return ctypes.CDLL(torch._C.__file__)


def _prepare() -> None:
    # A child would wait for ever for the workers of its parent's OpenMP pool.
    _openmp().omp_pause_resource_all(_OMP_PAUSE_SOFT)
    # A collection writes to every object that it visits, which would copy the shared pages.
    gc.freeze()


def _forget_signal_handlers() -> None:
    for number in (signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
