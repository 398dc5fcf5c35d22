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
        found = tile.shape[-1], self._tokens_for(1).count(spec.image_token_id)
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

    def expand(self, token_ids: Sequence[int], images: Sequence[Sequence[Tensor]]) -> list[int]:
        """Raises ValueError unless there is one placeholder for each image, or all are expanded."""
        token = self._spec.image_token_id
        tile_counts = list(map(len, images))
        found = token_ids.count(token)
        if found == len(tile_counts):
            marked = map(self._tokens_for, tile_counts)
            return [new for old in token_ids for new in (next(marked) if old == token else [old])]
        places = [index for index, old in enumerate(token_ids) if old == token]
        each = self._spec.tile_tokens
        runs = zip(places[::each], places[each - 1 :: each], strict=False)
        if found == each * sum(tile_counts) and all(b - a == each - 1 for a, b in runs):
            return list(token_ids)
        raise wrong_placeholders(len(images), found, self._processor.image_token)

    def _tokens_for(self, tiles: int) -> list[int]:
        text = self._processor.replace_image_token({"num_patches": [tiles]}, 0)
        return self._processor.tokenizer.encode(text, add_special_tokens=False)


def encode_prompt(processor: Any, text: str, image_token_id: int) -> list[int]:
    """Tokenises a prompt, with one image token for each placeholder and one BOS."""
    tokenizer = processor.tokenizer
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    text = text.replace(processor.image_token, tokenizer.convert_ids_to_tokens(image_token_id))
    return tokenizer.encode(text, add_special_tokens=not has_bos)


def wrong_placeholders(images: int, found: int, placeholder: str) -> ValueError:
    return ValueError(
        f"The request has {images} images, but its prompt has {found} placeholders. "
        f"Put one {placeholder} where each image belongs."
    )
