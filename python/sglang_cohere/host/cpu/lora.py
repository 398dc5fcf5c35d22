"""A LoRA backend for SGLang that runs on a CPU.

SGLang's own one for PyTorch needs pinned memory, and gives a head the adapters of the wrong rows.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from sglang.srt.lora.backend.base_backend import BaseLoRABackend
from sglang.srt.lora.backend.lora_registry import register_lora_backend
from sglang.srt.lora.utils import get_lm_head_pruned_lens
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sglang_cohere.host.cpu.drafting.batches import new_token_counts
from sglang_cohere.host.launch.devices import CPU_BACKEND


class _Run(NamedTuple):
    """Neighbouring rows that have the same adapter."""

    rows: slice
    slot: int
    rank: int
    scaling: float


@dataclass
class _Routing:
    runs: list[_Run]
    expected_tokens: int
    use_cuda_graph: bool = False


class CpuLoraBackend(BaseLoRABackend):
    name = CPU_BACKEND
    skip_inactive_lora_batches = True

    def __init__(self, max_device_loras: int, device: torch.device, server_args: Any) -> None:
        super().__init__(max_device_loras, device)

    def prepare_lora_batch(
        self,
        batch: Any,
        slots: list[int],
        ranks: list[int],
        scales: list[float],
        *_: Any,
        **__: Any,
    ) -> None:
        def route(row_slots: Sequence[int], counts: Sequence[int]) -> _Routing:
            runs = []
            first = 0
            for slot, group in itertools.groupby(zip(row_slots, counts, strict=True), _first):
                end = first + sum(count for _, count in group)
                if ranks[slot]:
                    runs.append(_Run(slice(first, end), slot, ranks[slot], scales[slot]))
                first = end
            return _Routing(runs, first)

        self.reset_batch_state()
        self.batch_info = route(slots, new_token_counts(batch))
        # The head sees only the rows whose logits are read, and may see them in several passes.
        if read := get_lm_head_pruned_lens(batch):
            self.lm_head_batch_info = route(slots, read)
            if passes := self._get_lm_head_pass_segments(slots, read):
                self.lm_head_pass_batch_infos = list(itertools.starmap(route, passes))

    def forward_with_base(
        self,
        layer: Any,
        x: Tensor,
        base: Callable[[], Tensor],
        a: Tensor,
        b: Tensor,
        _: Tensor,
        offsets: Sequence[int],
        *,
        all_reduce: Callable[[Tensor], Tensor] | None = None,
        pruned_batch_info: _Routing | None = None,
        **__: Any,
    ) -> Tensor:
        result = base()
        self.add_updates(x, a, b, offsets, result, pruned_batch_info)
        return all_reduce(result) if all_reduce else result

    def add_updates(
        self,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        offsets: Sequence[int],
        result: Tensor,
        routing: _Routing | None = None,
    ) -> None:
        """Adds x A B to each row. `offsets` bound the outputs of a merged layer's parts."""
        parts = list(itertools.starmap(slice, itertools.pairwise(offsets)))
        for rows, slot, rank, scaling in (routing or self.batch_info).runs:
            down = a[slot, : rank * len(parts)]
            if x.is_floating_point():
                low = functional.linear(x[rows].to(a.dtype), down)
            else:
                low = functional.embedding(x[rows], down.T)
            for part, inputs in zip(parts, low.split(rank, dim=1), strict=True):
                result[rows, part].add_(inputs @ b[slot, part, :rank].T, alpha=scaling)


def _first(pair: tuple[int, int]) -> int:
    return pair[0]


def manage_on_cpu(stock: Callable[..., None], manager: Any, **settings: Any) -> None:
    """Gives the manager our backend, and adapters in float32 like our activations.

    Why: SGLang's backends are Triton kernels or ask for pinned memory, as its wrappers do.
    Remove when: a platform can name a LoRA backend, and the wrappers pin only where they can.
    """
    register_lora_backend(CpuLoraBackend.name)(lambda: CpuLoraBackend)
    with _WithoutPinning():
        stock(manager, **settings | {"lora_backend": CpuLoraBackend.name, "dtype": torch.float32})


class _WithoutPinning(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function is Tensor.pin_memory:
            return args[0]
        return function(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})
