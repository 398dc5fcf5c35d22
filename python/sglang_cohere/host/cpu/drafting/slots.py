"""The hooks that let speculative decoding run on our CPU platform."""

from typing import Any

from torch import Tensor


def record_draft_slots(
    rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, *_: Any
) -> None:
    """Writes the slots reserved for drafts into each request's row.

    Why: SGLang does this with a Triton kernel, or with sgl_kernel.
    Remove when: `assign_req_to_token_pool_func` has a PyTorch form.
    """
    spans = zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True)
    for (row, start, end), mine in zip(spans, slots.split((ends - starts).tolist()), strict=True):
        table[row, start:end] = mine


def hide_min_p(scheduler: Any, request: Any, *_: Any, **__: Any) -> None:
    """Negates `min_p` while the scheduler checks a request. Our worker can honour it.

    Why: SGLang refuses it beside any drafts, because its GPU kernels that verify them lack it.
    Remove when: SGLang asks the worker.
    """
    if not scheduler.spec_algorithm.is_none() and not request.return_sampling_mask:
        request.sampling_params.min_p = -abs(request.sampling_params.min_p)


def restore_min_p(_scheduler: Any, req: Any) -> None:
    """Undoes `hide_min_p` in the request's own copy, which is past the checks now.

    Why: as for `hide_min_p`.
    Remove when: that is removed.
    """
    req.sampling_params.min_p = abs(req.sampling_params.min_p)
