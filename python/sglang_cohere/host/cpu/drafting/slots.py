"""The KV slots that SGLang reserves for drafts."""

from collections.abc import Sequence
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


def reserve_within_reply(
    result: tuple[list[int], list[int], int], reqs: Sequence[Any], **_: Any
) -> tuple[list[int], list[int], int]:
    """Reserves no slot beyond the longest reply, so that a request which fits the pool can end.

    Why: SGLang reserves two whole drafts ahead, and aborts a lone request if they do not fit.
    Remove when: `decode_alloc_targets` looks at `max_new_tokens`.
    """
    held, wanted, _total = result
    # A reply's last token gets no key.
    most = (len(req.origin_input_ids) + req.sampling_params.max_new_tokens - 1 for req in reqs)
    ends = list(map(max, held, map(min, wanted, most)))
    return held, ends, sum(ends) - sum(held)
