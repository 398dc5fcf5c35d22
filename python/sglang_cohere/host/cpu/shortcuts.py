"""Shorter ways through what SGLang does at every step.

The weights have just swept the caches, so each PyTorch operation costs tens of microseconds
however small it is, and the other cores wait meanwhile.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# With more rows, PyTorch's threads can make up for its scalar loop.
_MOST_NUMPY_ROWS = 16


class ProfiledSpan(torch.profiler.record_function):
    """A span that is recorded only while a profiler runs.

    Why: unified memory opens about ten spans in a step, and each calls two operations.
    Remove when: its spans ask whether a profiler runs.
    """

    def __enter__(self) -> Any:
        if not torch._C._autograd._profiler_enabled():
            return self
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        if self.record is not None:
            super().__exit__(*error)


def look_up_slots(translate: Callable[..., Tensor], ids: Any, slots: Tensor, **how: Any) -> Tensor:
    """Reads the table once, where a page is one token and every slot lies inside the table.

    Why: SGLang's general form takes a dozen operations.
    Remove when: it has a short form for a CPU.
    """
    is_plain = ids.unit_tokens == 1 and how["dcp_size"] == 1
    if is_plain and how.get("out") is None and how.get("out_width") is None:
        table = ids.virtual_to_physical.numpy()
        rows = slots.numpy()
        if rows.size and rows.min() >= 0 and rows.max() < len(table):
            return torch.from_numpy(table[rows].clip(0))
    return translate(ids, slots, **how)


def pick_best_tokens(argmax: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
    """Finds each row's best token with NumPy's vector loop.

    Why: PyTorch's loop is scalar, and gives a row to one thread.
    Remove when: PyTorch's is as fast.
    """
    if logits.dtype == torch.float32 and logits.shape[0] <= _MOST_NUMPY_ROWS:
        return torch.from_numpy(logits.numpy().argmax(-1))
    return argmax(logits)
