"""Reads a checkpoint's tensor back from the parameters of all ranks."""

from sglang.srt.runtime_context import get_parallel
from torch import Tensor, nn

from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.weights.names import EMBEDDING, HEAD, checkpoint_shapes, sources_of
from sglang_cohere.weights.rank_tensors import join_shares, split_merged


def read_rows(model: nn.Module, runtime: Runtime, name: str, count: int) -> Tensor:
    """The first `count` rows of a checkpoint tensor. Every rank must call this."""
    spec = runtime.stage.spec
    name = EMBEDDING if name == HEAD and spec.tied_head else name
    if name not in checkpoint_shapes(spec) or count < 0:
        raise ValueError(f"The checkpoint has no {name}, or no {count} rows of it.")
    shares = get_parallel().tp_group.all_gather_object(_own_rows(model, runtime, name, count))
    if not (held := [share for share in shares if share is not None]):
        raise ValueError(f"{name} is quantised by SGLang, or lies on another pipeline stage.")
    return join_shares(name, held, spec)[:count]


def _own_rows(model: nn.Module, runtime: Runtime, name: str, count: int) -> Tensor | None:
    spec = runtime.stage.spec
    if not runtime.shard.holds_expert(name, spec):
        return None
    for own_name, parameter in model.named_parameters():
        own_name = own_name.replace(".base_layer.", ".")  # LoRA wraps a layer.
        if (part := sources_of(own_name, spec).get(name)) is None:
            continue
        if reader := getattr(parameter, "weight_reader", None):
            return reader(count, *part)
        if parameter.is_floating_point() and parameter.itemsize > 1:
            share = split_merged(own_name, parameter.data, spec, runtime.shard)[name]
            return share[:count].float().cpu()
    return None
