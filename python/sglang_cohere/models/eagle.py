"""Cohere's EAGLE head: a few blocks that guess the next state from a token and the last state."""

from typing import Any

import torch
from torch import Tensor

from sglang_cohere.layers.vision.operations import Operations
from sglang_cohere.models.cohere2 import CohereForCausalLM


class EagleCohereForCausalLM(CohereForCausalLM):
    """It has no embedding or head of its own, but uses those of the model that it drafts for."""

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        width = self.spec.hidden_size
        self.model.fc = Operations(self.runtime).whole(2 * width, width, "model.fc")

    def fuse(self, embedded: Tensor, states: Tensor) -> Tensor:
        fc: Any = self.model.fc
        return fc(torch.cat([embedded, states.to(embedded.dtype)], dim=1))[0]

    @torch.no_grad()
    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Any, **_: Any) -> Any:  # type: ignore[override]
        # An image's tokens lie outside the vocabulary.
        embedded = self.model.embed_tokens(input_ids.clamp(max=self.spec.vocab_size - 1))
        x = self.fuse(embedded, forward_batch.spec_info.hidden_states)
        return super().forward(input_ids, positions, forward_batch, x)

    def set_embed_and_head(self, embedding: Tensor, head: Tensor) -> None:
        self.model.embed_tokens.weight = embedding
        self.lm_head.weight = head
