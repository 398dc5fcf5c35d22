"""Makes a request's seed, and deterministic inference, work on our CPU platform."""

from typing import Any


def keep_every_seed(has_seed: Any, _top_ks: Any) -> bool:
    """Gives a batch its seeds whenever one of its requests names one.

    Why: SGLang drops seeds beside drafts. It also drops those of greedy requests, whose prompts
    must round alike from one run to the next too.
    Remove when: `_any_row_with_seed` asks the speculative algorithm.
    """
    return bool(has_seed.any())


def keep_pytorchs_operations(_runner: Any) -> None:
    """Changes nothing: our products give the same bits in any batch already.

    Why: SGLang's deterministic inference swaps in Triton kernels, and fails without a GPU.
    Remove when: `maybe_enable_batch_invariant_mode` asks the platform.
    """
