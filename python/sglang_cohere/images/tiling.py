"""Cuts images into tiles with the checkpoint's own processor, and gives them their tokens."""

from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor

from sglang_cohere.spec import VisionSpec


class Tiler:
    def __init__(self, processor: Any, spec: VisionSpec) -> None:
        self._processor = processor
        self._spec = spec
        self.max_tiles: int = processor.image_processor.max_patches
        (tile,) = self.tiles_of(Image.new("RGB", (1, 1)), 1)
        found = tile.shape[-1], self.tokens_for([tile]).count(spec.image_token_id)
        if found != (spec.tile_size, spec.tile_tokens):
            raise ValueError(
                f"The checkpoint's processor makes tiles of {found[0]} pixels and {found[1]} image "
                f"tokens, but config.json implies {spec.tile_size} and {spec.tile_tokens}."
            )

    def tiles_of(self, image: Image.Image, max_tiles: int) -> list[Tensor]:
        """Cuts an image into tiles. Where there are several, a thumbnail of it comes last."""
        # Aya Vision's processor always crops, whatever its image processor's file says.
        crops = {"crop_to_patches": True} if hasattr(self._processor, "tile_token") else {}
        tiled = self._processor.image_processor(
            images=[image], max_patches=min(max_tiles, self.max_tiles), return_tensors="pt", **crops
        )
        # A view would take the whole image along to the scheduler.
        return [tile.clone() for tile in tiled["pixel_values"]]

    def tokens_in(self, _tile: Tensor) -> int:
        return self._spec.tile_tokens

    def tokens_for(self, tiles: Sequence[Tensor]) -> list[int]:
        """The tokens of one image: those of its tiles, and the markers around them."""
        text = self._processor.replace_image_token({"num_patches": [len(tiles)]}, 0)
        return self._processor.tokenizer.encode(text, add_special_tokens=False)


def encode_prompt(processor: Any, text: str, image_token_id: int) -> list[int]:
    """Tokenises a prompt, with one image token for each placeholder and one BOS."""
    tokenizer = processor.tokenizer
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    text = text.replace(processor.image_token, tokenizer.convert_ids_to_tokens(image_token_id))
    return tokenizer.encode(text, add_special_tokens=not has_bos)
