"""Makes a request's seed, and deterministic inference, work on our CPU platform."""

import copy
from typing import Any

# SGLang gives this seed to a request that names none under deterministic inference.
_DEFAULT_SEED = 42


def note_seeds(_: Any, _cls: type, batch: Any, *__: Any, **___: Any) -> None:
    """Hands each request's seed to our sampler and our attention.

    Why: SGLang drops seeds beside drafts.
    Remove when: the sampling info always says which rows have a seed.
    """
    default = _DEFAULT_SEED if is_deterministic() else None
    seeds = (req.sampling_params.sampling_seed for req in batch.reqs)
    if batch.sampling_info is not None:
        batch.sampling_info.request_seeds = [default if seed is None else seed for seed in seeds]


def keep_pytorchs_operations(_runner: Any) -> None:
    """Changes nothing: our products give the same bits in any batch already.

    Why: deterministic inference puts Triton kernels in the place of PyTorch's.
    Remove when: `maybe_enable_batch_invariant_mode` asks the platform.
    """


def seeds_of(sampling_info: Any) -> list[int | None]:
    return sampling_info.request_seeds


def without_seeds(sampling_info: Any) -> Any:
    unseeded = copy.copy(sampling_info)
    unseeded.sampling_seeds = None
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
