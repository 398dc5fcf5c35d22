"""Cohere Compass (North-Micro-Vision): images at their own resolution, placed in two axes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sglang_cohere.layers.vision.compass_tower import CompassTower
from sglang_cohere.layers.vision.operations import Operations
from sglang_cohere.models.multimodal import MultimodalModel
from sglang_cohere.spec import CompassTowerSpec


class CohereCompassForConditionalGeneration(MultimodalModel):
    is_mrope_enabled = True

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        tower = self.spec.vision
        assert isinstance(tower, CompassTowerSpec)
        self.deepstack_visual_indexes = tower.deep_layers
        self.has_deep_features = bool(tower.deep_layers)
        self._dtype = torch.get_default_dtype()
        if self.runtime.stage.is_first:
            operations = Operations(self.runtime)
            self.vision_tower = CompassTower(
                tower, self.spec.hidden_size, operations, "vision_tower"
            )

    def get_image_feature(self, items: Sequence[Any]) -> list[Tensor]:
        return [self.vision_tower(item.feature).to(self._dtype) for item in items]

    def get_num_deepstack_embeddings(self) -> int:
        return len(self.deepstack_visual_indexes) * self.runtime.stage.is_first

    def separate_deepstack_embeds(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.tensor_split([self.spec.hidden_size], dim=1)
