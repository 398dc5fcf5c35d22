"""The entry points that SGLang calls. They run for every model, so they stay light."""

import importlib.metadata
import os

from sglang_cohere.host.failure import stop_cohere_models_on_error


def register() -> None:
    with stop_cohere_models_on_error():
        from sglang_cohere.host.plugin_loading import attach_for_launch

        attach_for_launch()


def choose_platform() -> str | None:
    """Names our CPU platform, unless SGLang has a device or a CPU engine of its own."""
    with stop_cohere_models_on_error():
        from sglang_cohere.host.plugin_loading import watch_arguments

        watch_arguments()
    return "sglang_cohere.host.cpu.platform.CpuPlatform" if needs_our_platform() else None


def needs_our_platform() -> bool:
    import torch

    return not torch.accelerator.is_available() and not _stock_cpu_engine_is_selected()


def _stock_cpu_engine_is_selected() -> bool:
    if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        return True
    return any(True for _ in importlib.metadata.distributions(name="sglang-cpu"))
