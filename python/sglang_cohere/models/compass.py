"""Cohere Compass (North-Micro-Vision): images at their own resolution, placed in two axes."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sglang_cohere.host.http.images import embed_with_deep_features, mark_tiles
from sglang_cohere.layers.vision.compass_tower import CompassTower
from sglang_cohere.layers.vision.operations import Operations
from sglang_cohere.models.cohere2 import CohereForCausalLM
from sglang_cohere.spec import CompassTowerSpec


class CohereCompassForConditionalGeneration(CohereForCausalLM):
    is_mrope_enabled = True

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        tower = self.spec.vision
        assert isinstance(tower, CompassTowerSpec)
        self.deepstack_visual_indexes = tower.deep_layers
        self._dtype = torch.get_default_dtype()
        if self.runtime.stage.is_first:
            operations = Operations(self.runtime)
            self.vision_tower = CompassTower(
                tower, self.spec.hidden_size, operations, "vision_tower"
            )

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
            input_embeds, deep = embed_with_deep_features(self, input_ids, forward_batch)
        if forward_batch.mrope_positions is not None:
            positions = forward_batch.mrope_positions
        result = self.model(
            input_ids, positions, forward_batch, input_embeds, pp_proxy_tensors, **deep
        )
        return self.finish(result, input_ids, forward_batch, get_embedding)

    def pad_input_ids(self, input_ids: "array[int]", mm_inputs: Any) -> "array[int]":
        return mark_tiles(input_ids, mm_inputs)

    def get_image_feature(self, items: Sequence[Any]) -> list[Tensor]:
        return [self.vision_tower(item.feature).to(self._dtype) for item in items]

    def get_num_deepstack_embeddings(self) -> int:
        return len(self.deepstack_visual_indexes) * self.runtime.stage.is_first

    def separate_deepstack_embeds(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.tensor_split([self.spec.hidden_size], dim=1)
