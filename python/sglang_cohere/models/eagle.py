"""Cohere's EAGLE head: a few blocks that guess the next state from a token and the last state."""

from typing import Any

import torch
from torch import Tensor, nn

from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.layers.vision.operations import Operations
from sglang_cohere.models.cohere2 import CohereForCausalLM, CohereModel
from sglang_cohere.spec import ModelSpec


class EagleModel(CohereModel):
    """A prefill graph holds only this module, so the input is made here."""

    def __init__(self, spec: ModelSpec, runtime: Runtime, prefix: str) -> None:
        super().__init__(spec, runtime, prefix)
        self._last_token = spec.vocab_size - 1
        self.fc = Operations(runtime).whole(2 * spec.hidden_size, spec.hidden_size, f"{prefix}.fc")

    def embed(self, input_ids: Tensor, forward_batch: Any) -> Tensor:
        # An image's tokens lie outside the vocabulary.
        embedded = self.embed_tokens(input_ids.clamp(max=self._last_token))
        return self.fuse(embedded, forward_batch.spec_info.hidden_states)

    def fuse(self, embedded: Tensor, states: Tensor) -> Tensor:
        return self.fc(torch.cat([embedded, states.to(embedded.dtype)], dim=1))[0]


class EagleCohereForCausalLM(CohereForCausalLM):
    """It has no embedding or head of its own, but uses those of the model that it drafts for."""

    body = EagleModel

    def set_embed_and_head(self, embedding: Tensor, head: Tensor) -> None:
        self.model.embed_tokens.weight = embedding
        # With --speculative-token-map the head is a plain tensor of the chosen rows.
        self.lm_head.weight = nn.Parameter(head, requires_grad=False)
