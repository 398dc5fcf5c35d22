"""Which of a batch's hidden states SGLang will read."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from torch import Tensor

from sglang_cohere.weights.shards import Stage


def is_prompt(batch: Any) -> bool:
    return batch.forward_mode in (ForwardMode.EXTEND, ForwardMode.MIXED)


def rows_of_tails(batch: Any, tails: list[int]) -> Tensor:
    """The rows of each request's last `tails` tokens, found without a device sync."""
    if max(tails) == 1:
        return batch.extend_seq_lens[: len(tails)].cumsum(0) - 1
    ends = itertools.accumulate(batch.extend_seq_lens_cpu)
    spans = [torch.arange(end - count, end) for end, count in zip(ends, tails, strict=True)]
    return torch.cat(spans).to(batch.extend_seq_lens.device, non_blocking=True)


def wanted_tails(batch: Any) -> list[int] | None:
    """For each request, how many of its last tokens are read. None when all may be."""
    if not is_prompt(batch):
        return None
    if batch.capture_hidden_mode is not None and batch.capture_hidden_mode.is_full():
        return None
    if batch.token_indices_to_pool is not None or batch.multi_item_delimiter_indices is not None:
        return None
    lengths = list(batch.extend_seq_lens_cpu)
    starts = batch.extend_logprob_start_lens_cpu if batch.return_logprob else lengths
    tails = [max(length - start, 1) for length, start in zip(lengths, starts, strict=True)]
    return None if tails == lengths else tails


def captured_layers(stage: Stage, named: Sequence[int] | None) -> list[int]:
    """The layers whose results an EAGLE3 or DFlash draft reads, in the order of reading."""
    count = len(stage.spec.layers)
    # A draft that names none was trained on the inputs of an early, a middle and a late layer.
    layers = sorted((1, count // 2 - 1, count - 4) if named is None else named)
    if not all(index in stage.layers for index in layers):
        raise ValueError(
            f"The draft reads layers {layers}, but only {stage.layers[0]} to {stage.layers[-1]} "
            "are here. Was it trained for this model?"
        )
    return layers
