"""A prompt's last layer in two steps, because only a few of its tokens' results are read.

Later tokens need every key and value, so attention runs for all. That step has a fixed shape, and
is part of SGLang's prefill graph. The rest of the layer, nine tenths of its arithmetic, runs
after the graph and only for the tokens that are read.
"""

from typing import Any

import torch
from sglang.srt.distributed import tensor_model_parallel_all_reduce
from torch import Tensor

from sglang_cohere.host.model.outputs import rows_of_tails, wanted_tails
from sglang_cohere.layers.norm import Norm
from sglang_cohere.layers.stream import Stream


def begin(block: Any, stream: Stream, positions: Tensor, batch: Any) -> Tensor:
    """Returns [residual | attended], which is wider than the final states, and so told apart."""
    residual, normed = block.input_layernorm.of_stream(stream)
    return torch.cat([residual, block.attend(normed, positions, batch)], dim=1)


def finish(block: Any, final_norm: Norm, begun: Tensor, batch: Any) -> Tensor:
    """The final states. Those that nothing reads are zero."""
    tails = wanted_tails(batch)
    rows = rows_of_tails(batch, tails) if tails else None
    kept = begun if rows is None else begun[rows]
    residual, attended = (x.contiguous() for x in kept.tensor_split([final_norm.width], dim=1))
    _, normed = block.input_layernorm.of_stream(Stream(residual))
    update = tensor_model_parallel_all_reduce(block.update(normed, attended))
    _, final = final_norm.of_stream(Stream(residual, update))
    if rows is None:
        return final
    return final.new_zeros(len(begun), final_norm.width).index_copy_(0, rows, final)
