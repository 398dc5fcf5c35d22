"""The KV slots that SGLang reserves for drafts."""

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
