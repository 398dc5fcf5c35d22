"""The two questions about a CPU that code outside `host/cpu` may ask."""

from collections.abc import Iterable

CPU_BACKEND = "cohere_cpu"


def on_our_cpu() -> bool:
    """Whether this process runs on our CPU platform, with any model and any attention backend."""
    from sglang.srt import platforms

    return type(platforms.current_platform).__module__.startswith("sglang_cohere.")


def uses_our_kernels(backends: Iterable[str]) -> bool:
    """Whether attention runs on our CPU kernels. A Cohere model's products then do too."""
    return set(backends) == {CPU_BACKEND}
