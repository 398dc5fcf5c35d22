"""What the models that take images share."""

from array import array
from typing import Any

import torch
from torch import Tensor

from sglang_cohere.host.http.images import embed_with_images, mark_tiles
from sglang_cohere.models.cohere2 import CohereForCausalLM


class MultimodalModel(CohereForCausalLM):
    """A subclass builds a tower, which SGLang reaches through its `get_image_feature`."""

    is_mrope_enabled = False
    has_deep_features = False

    @torch.no_grad()
    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        forward_batch: Any,
        input_embeds: Tensor | None = None,
        pp_proxy_tensors: Any = None,
        get_embedding: bool = False,
    ) -> Any:
        deep: dict[str, Tensor] = {}
        if self.runtime.stage.is_first:
            input_embeds, deep = embed_with_images(self, input_ids, forward_batch)
        # A CUDA graph's batch has `mrope_positions` whatever the model.
        if self.is_mrope_enabled and forward_batch.mrope_positions is not None:
            positions = forward_batch.mrope_positions
        result = self.model(
            input_ids, positions, forward_batch, input_embeds, pp_proxy_tensors, **deep
        )
        return self.finish(result, input_ids, forward_batch, get_embedding)

    def pad_input_ids(self, input_ids: "array[int]", mm_inputs: Any) -> "array[int]":
        return mark_tiles(input_ids, mm_inputs)
