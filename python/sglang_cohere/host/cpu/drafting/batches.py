"""A batch in which each request verifies a chain of its own length."""

from typing import Any

from sglang.srt.speculative.ngram_info import NgramVerifyInput
from torch import Tensor


class ChainsToVerify(NgramVerifyInput):
    def __init__(self, tokens: Tensor, positions: Tensor, lengths: list[int], held: Tensor) -> None:
        """`lengths` are those of the chains, and `held` those of the requests before them."""
        super().__init__(
            draft_token=tokens, positions=positions, draft_token_num=max(lengths), new_seq_lens=held
        )
        self.lengths = lengths


def new_token_counts(batch: Any) -> list[int]:
    """How many tokens each request brings to a batch of any kind."""
    if batch.forward_mode.is_decode():
        return [1] * batch.batch_size
    if batch.forward_mode.is_target_verify():
        return batch.spec_info.lengths
    return list(batch.extend_seq_lens_cpu)
