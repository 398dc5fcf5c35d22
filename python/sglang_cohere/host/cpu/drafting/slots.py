"""The KV slots that SGLang reserves for drafts."""

from collections.abc import Sequence
from typing import Any

from sglang.srt.runtime_context import get_spec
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


def reserve_one_chain(reqs: Sequence[Any], **_: Any) -> tuple[list[int], list[int], int]:
    """The slots that each request holds and is to hold, and how many are new.

    Why: SGLang reserves two whole drafts ahead, even past the longest reply, and aborts a lone
    request if they do not fit.
    Remove when: `decode_alloc_targets` looks at `max_new_tokens`.
    """
    chain = get_spec().speculative_num_draft_tokens
    held = [req.kv.kv_allocated_len for req in reqs]
    # A reply's last token gets no key.
    most = (len(req.origin_input_ids) + req.sampling_params.max_new_tokens - 1 for req in reqs)
    wanted = (req.kv.kv_committed_len + chain for req in reqs)
    ends = list(map(max, held, map(min, wanted, most)))
    return held, ends, sum(ends) - sum(held)


def admit_as_without_drafts() -> int:
    """A draft's slots are those of the reply, so they need no room of their own.

    Why: SGLang admits a request only with room for two more drafts, so a tenth fewer short ones.
    Remove when: `reserve_one_chain` goes.
    """
    return 1
