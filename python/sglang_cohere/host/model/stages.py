"""This process's stage of SGLang's pipeline."""

from collections.abc import Callable
from typing import Any

from sglang.srt.distributed import tensor_model_parallel_all_gather
from sglang.srt.layers.utils.layer_list import make_pp_layers
from sglang.srt.runtime_context import get_parallel
from torch import Tensor, nn


def make_stage_layers(
    count: int, make: Callable[[int, str], nn.Module], prefix: str
) -> nn.ModuleList:
    """A place for every layer of the model, filled only for this stage's."""
    return make_pp_layers(count, lambda idx, prefix: make(idx, prefix), prefix)[0]


def gather_columns(x: Tensor) -> Tensor:
    """Joins the columns that the ranks of this stage hold."""
    return tensor_model_parallel_all_gather(x)


def send_to_next_stage(x: Tensor) -> None:
    group = get_parallel().pp_group
    group.send_object(x, dst=group.rank_in_group + 1)


def receive_from_previous_stage() -> Any:
    group = get_parallel().pp_group
    return group.recv_object(src=group.rank_in_group - 1)
