"""Makes a request's seed, and deterministic inference, work on our CPU platform."""

import copy
from typing import Any

from sglang_cohere.host.version import sglang_is_before_1_0

# SGLang gives this seed to a request that names none under deterministic inference.
_DEFAULT_SEED = 42


def note_seeds(_: Any, _cls: type, batch: Any, *__: Any, **___: Any) -> None:
    """Hands each request's seed to our sampler and our attention.

    Why: SGLang drops seeds beside drafts, and before 1.0 without deterministic inference.
    Remove when: the sampling info always says which rows have a seed.
    """
    default = _DEFAULT_SEED if is_deterministic() else None
    seeds = (req.sampling_params.sampling_seed for req in batch.reqs)
    if batch.sampling_info is not None:
        batch.sampling_info.request_seeds = [default if seed is None else seed for seed in seeds]


def vary_seed(_manager: Any, request: Any, *_: Any, **__: Any) -> None:
    """Gives each of a request's `n` replies a seed of its own.

    Why: SGLang 0.5 sends them all with one settings object, so they would be `n` copies.
    Remove when: SGLang 0.5 is no longer supported.
    """
    shared = request.sampling_params
    if shared.sampling_seed is not None:
        request.sampling_params = copy.copy(shared)
        shared.sampling_seed = (shared.sampling_seed + 1) % 2**63


def keep_pytorchs_operations(_runner: Any) -> None:
    """Changes nothing: our products give the same bits in any batch already.

    Why: deterministic inference puts Triton kernels in the place of PyTorch's.
    Remove when: `maybe_enable_batch_invariant_mode` asks the platform.
    """


def seeds_of(sampling_info: Any) -> list[int | None]:
    return sampling_info.request_seeds


def without_seeds(sampling_info: Any) -> Any:
    unseeded = copy.copy(sampling_info)
    unseeded.sampling_seeds = unseeded.sampling_seed = None  # The name changed in SGLang 1.0.
    return unseeded


def needs_invariant_attention(batch: Any) -> bool:
    """A seeded prompt must round alike whether or not the prefix cache has most of it."""
    if is_deterministic():
        return True
    is_prompt = batch.forward_mode.is_extend() and not batch.forward_mode.is_target_verify()
    return is_prompt and any(seed is not None for seed in seeds_of(batch.sampling_info))


def is_deterministic() -> bool:
    from sglang.srt.runtime_context import get_exec

    return get_exec().deterministic.enable_deterministic_inference


def honours_seeds() -> bool:
    """Whether this server's sampler honours a request's seed."""
    from sglang.srt.runtime_context import get_spec

    from sglang_cohere.host.launch.quantization import on_our_cpu_platform

    by_sglang = not sglang_is_before_1_0() and not get_spec().speculative_algorithm
    return on_our_cpu_platform() or by_sglang or is_deterministic()
