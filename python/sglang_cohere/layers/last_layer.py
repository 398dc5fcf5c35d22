"""A prompt's last layer in two steps, because only a few of its tokens' results are read.

Later tokens need every key and value, so attention runs for all. That step has a fixed shape, and
is part of SGLang's prefill graph. The rest of the layer, nine tenths of its arithmetic, runs
after the graph and only for the tokens that are read.
"""

from typing import Any, TypeAlias

from sglang.srt.distributed import tensor_model_parallel_all_reduce
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from torch import Tensor

from sglang_cohere.host.model.outputs import rows_of_tails, wanted_tails
from sglang_cohere.layers.norm import Norm
from sglang_cohere.layers.stream import Stream

# SGLang's named rows for each token. Its graphs copy and cut no other type but tensors and tuples.
HalfDone: TypeAlias = PPProxyTensors


def begin(block: Any, stream: Stream, positions: Tensor, batch: Any) -> HalfDone:
    residual, normed = block.input_layernorm.of_stream(stream)
    return HalfDone({"residual": residual, "attended": block.attend(normed, positions, batch)})


def finish(block: Any, final_norm: Norm, begun: HalfDone, batch: Any) -> Tensor:
    """The final states. Those that nothing reads are zero."""
    tails = wanted_tails(batch)
    rows = rows_of_tails(batch, tails) if tails else None
    residual, attended = (
        begun[name] if rows is None else begun[name][rows] for name in ("residual", "attended")
    )
    _, normed = block.input_layernorm.of_stream(Stream(residual))
    update = tensor_model_parallel_all_reduce(block.update(normed, attended))
    _, final = final_norm.of_stream(Stream(residual, update))
    if rows is None:
        return final
    return final.new_zeros(begun["residual"].shape).index_copy_(0, rows, final)
