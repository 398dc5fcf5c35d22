"""Cuts an image into patches at its own resolution, and gives its tokens their positions."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from sglang_cohere.spec import CompassTowerSpec

# A limit on tiles counts those of the other vision models.
_TILE_PIXELS = 512 * 512


class Patcher:
    """Offers what `Tiler` does. A whole image is one piece, of [row, column, patch, pixel]."""

    max_tiles = sys.maxsize

    def __init__(self, processor: Any, spec: CompassTowerSpec) -> None:
        self._processor = processor
        self._spec = spec
        cutter = processor.image_processor
        found = (cutter.patch_size, cutter.merge_size, cutter.temporal_patch_size)
        if found != (wanted := (spec.patch_size, spec.downsample, spec.frames)):
            raise ValueError(
                f"The checkpoint's processor has patch, merge and temporal sizes of {found}, but "
                f"config.json has {wanted}."
            )

    def tiles_of(self, image: Image.Image, max_tiles: int) -> list[Tensor]:
        cutter = self._processor.image_processor
        size = {
            key: min(cutter.size[key], max_tiles * _TILE_PIXELS)
            for key in ("shortest_edge", "longest_edge")
        }
        cut = cutter(images=[image], size=size, return_tensors="pt")
        side = self._spec.downsample
        _, rows, columns = cut["image_grid_thw"][0].tolist()
        return [cut["pixel_values"].reshape(rows // side, columns // side, side**2, -1)]

    def tokens_in(self, piece: Tensor) -> int:
        return piece.shape[0] * piece.shape[1]

    def tokens_for(self, pieces: Sequence[Tensor]) -> list[int]:
        return [self._spec.image_token_id] * sum(map(self.tokens_in, pieces))


def rotary_positions(
    length: int, starts: Sequence[int], pieces: Sequence[Tensor]
) -> tuple[Tensor, int]:
    """[time | row | column, token], and how far the positions of later text lie from its indices.

    An image's rows and columns count on from its start, and the text after it from its longer side.
    """
    positions = torch.arange(length).repeat(3, 1)
    shift = 0
    for start, piece in zip(starts, pieces, strict=True):
        rows, columns = piece.shape[:2]
        index = torch.arange(rows * columns)
        end = start + len(index)
        positions[:, start:end] = (
            torch.stack([0 * index, index // columns, index % columns]) + start + shift
        )
        positions[:, end:] += max(rows, columns) - len(index)
        shift += max(rows, columns) - len(index)
    return positions, shift
