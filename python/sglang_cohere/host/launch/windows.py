"""What each attention backend must be told, so that a sliding layer sees W + 1 keys."""

from dataclasses import dataclass

from sglang_cohere.host.launch.devices import CPU_BACKEND

# fa4 runs through the same SGLang class as fa3.
_KNOWN_BACKENDS = (
    CPU_BACKEND,
    "aiter",
    "fa3",
    "fa4",
    "flashinfer",
    "intel_amx",
    "torch_native",
    "triton",
    "trtllm_mha",
)


@dataclass(frozen=True)
class WindowArguments:
    layer: int
    """The `sliding_window_size` of a sliding layer's RadixAttention."""
    runner: int
    """The model runner's window, which also decides when a slot is freed."""


def window_arguments(window: int, prefill: str, decode: str) -> WindowArguments:
    """Raises ValueError for backends that no pair of numbers makes right."""
    for backend in (prefill, decode):
        if backend not in _KNOWN_BACKENDS:
            raise ValueError(
                f"The {backend} attention backend is not known to apply Cohere's sliding window. "
                f"Use --attention-backend with one of: {', '.join(_KNOWN_BACKENDS)}."
            )
    mixes_aiter = "aiter" in (prefill, decode) and prefill != decode
    if mixes_aiter or (prefill, decode) == ("flashinfer", "triton"):
        raise ValueError(
            f"{prefill} prefill and {decode} decode count the sliding window differently, so one "
            f"would be a key off. Use --attention-backend {decode} for both."
        )
    # aiter counts the token's own key in both numbers, and triton's decode in the runner's.
    return WindowArguments(
        layer=window + 1 if decode == "aiter" else window,
        runner=window + 1 if decode in ("aiter", "triton") else window,
    )


def keeps_hybrid_pool(backend: str | None) -> bool:
    """Whether sliding layers get their own pool. SGLang denies it to aiter, we to torch_native."""
    return backend not in ("aiter", "torch_native")


def keeps_shared_pool(backend: str | None) -> bool:
    """Whether both kinds of layer can draw on one budget, which is SGLang's unified memory."""
    return backend not in ("aiter", "intel_amx", "torch_native")


def verifies_trees(backends: tuple[str, str]) -> bool:
    """Whether these backends keep the sliding window right for a draft that branches."""
    return set(backends) <= {"fa3", "fa4", "flashinfer"}
