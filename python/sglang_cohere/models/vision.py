"""Command A Vision, Command A+ and Aya Vision: a text model that also embeds tiles."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sglang_cohere.layers.vision.operations import Operations
from sglang_cohere.layers.vision.projector import Projector
from sglang_cohere.layers.vision.tower import Tower
from sglang_cohere.models.multimodal import MultimodalModel
from sglang_cohere.spec import VisionSpec

# The tower takes this many patches at once. More would only need more memory.
_CPU_PATCHES = 1024
_GPU_PATCHES = 16384


class Cohere2VisionForConditionalGeneration(MultimodalModel):
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        vision = self.spec.vision
        operations = Operations(self.runtime)
        assert isinstance(vision, VisionSpec)
        patches = _CPU_PATCHES if self.runtime.packed else _GPU_PATCHES
        self._tiles_at_once = max(patches // vision.grid**2, 1)
        self._tile_tokens = vision.tile_tokens
        self._dtype = torch.get_default_dtype()
        if self.runtime.stage.is_first:
            self.vision_tower = Tower(vision, operations, "vision_tower")
            self.multi_modal_projector = Projector(
                vision, self.spec.hidden_size, operations, "multi_modal_projector"
            )

    def get_image_feature(self, items: Sequence[Any]) -> list[Tensor]:
        """Each item is one tile. Each result is a copy, because SGLang caches them singly."""
        embedded: list[Tensor] = []
        for first in range(0, len(items), self._tiles_at_once):
            tiles = torch.stack(
                [item.feature for item in items[first : first + self._tiles_at_once]]
            )
            rows = self.multi_modal_projector(self.vision_tower(tiles))
            embedded += [tile.to(self._dtype, copy=True) for tile in rows.split(self._tile_tokens)]
        return embedded


class AyaVisionForConditionalGeneration(Cohere2VisionForConditionalGeneration):
    """Aya Vision. The spec says how its tower and projector differ from Command A Vision's."""
