"""The entry points that SGLang calls. They run for every model, so they stay light."""

import importlib.metadata
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang_cohere.host.hooks import Hook


def register() -> None:
    from sglang.srt import platforms

    from sglang_cohere.host import hooks
    from sglang_cohere.host.launch import quantization

    # Our CPU platform has hooks too, and SGLang applies only those that it knows by now.
    _ = platforms.current_platform
    quantization.offer_methods()
    hooks.attach(*hooks_for_every_launch())


def hooks_for_every_launch() -> list["Hook"]:
    from sglang_cohere.host.chat import hooks as chat
    from sglang_cohere.host.http import request_checks, tokenizer
    from sglang_cohere.host.launch import (
        arguments,
        checkpoint_files,
        config,
        quantization,
        registry,
        signals,
    )
    from sglang_cohere.host.model import rank_weights
    from sglang_cohere.host.scheduler import pool, speculation

    modules = [arguments, checkpoint_files, config, pool, quantization, registry, request_checks]
    modules += [chat, rank_weights, signals, speculation, tokenizer]
    return [hook for module in modules for hook in module.HOOKS]


def choose_platform() -> str | None:
    """Names our CPU platform, unless SGLang has a device or a CPU engine of its own."""
    from sglang_cohere.host.launch.other_entrances import watch_arguments

    watch_arguments(register)
    return "sglang_cohere.host.cpu.platform.CpuPlatform" if needs_our_platform() else None


def needs_our_platform() -> bool:
    import torch

    return not torch.accelerator.is_available() and not _stock_cpu_engine_is_selected()


def _stock_cpu_engine_is_selected() -> bool:
    if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        return True
    return any(True for _ in importlib.metadata.distributions(name="sglang-cpu"))
