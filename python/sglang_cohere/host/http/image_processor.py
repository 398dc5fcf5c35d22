"""SGLang's multimodal processor for Cohere's vision models."""

import asyncio
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image
from sglang.srt.multimodal.processors.base_processor import BaseMultimodalProcessor
from torch import Tensor

from sglang_cohere.chat.limits import PromptTooLongError
from sglang_cohere.host.http.images import fetch_image, tiled_prompt
from sglang_cohere.host.http.limits import MAX_IMAGES
from sglang_cohere.host.launch.plan import plan_for_flags
from sglang_cohere.images.decoding import as_shown, decode_image
from sglang_cohere.images.patching import Patcher
from sglang_cohere.images.placeholders import expand_placeholders
from sglang_cohere.images.tiling import Tiler, encode_prompt
from sglang_cohere.spec import VisionSpec


class TiledImage:
    """Chat tiles its images itself, to learn the prompt's length before it submits it."""

    def __init__(self, tiles: list[Tensor]) -> None:
        self.tiles = tiles


class _TooManyTilesError(PromptTooLongError):
    def __str__(self) -> str:
        return (
            f"The images alone take more than the {self.limit} tokens of the context. Send fewer, "
            "or set their detail to low."
        )


class ImageProcessor(BaseMultimodalProcessor):
    def __init__(
        self, hf_config: Any, server_args: Any, processor: Any, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(hf_config, server_args, processor, *args, **kwargs)
        plan = plan_for_flags(server_args)
        assert plan
        spec = plan.spec
        assert spec.vision
        self._hf_processor = processor
        self._token = spec.vision.image_token_id
        self._has_axes = bool(spec.rotary_sections)
        self._context = spec.context_length
        self._tiler = (
            Tiler(processor, spec.vision)
            if isinstance(spec.vision, VisionSpec)
            else Patcher(processor, spec.vision)
        )

    async def process_mm_data_async(
        self,
        image_data: Sequence[Any] | None,
        input_text: str | list[int],
        request_obj: Any,
        **_: Any,
    ) -> Any:
        if request_obj.audio_data or request_obj.video_data or not image_data:
            raise ValueError("This model takes images, and neither audio nor video.")
        images = await self.tile_all(image_data, getattr(request_obj, "max_dynamic_patch", None))
        if isinstance(input_text, str):
            input_text = encode_prompt(self._hf_processor, input_text, self._token)
        tiles = [tile for image in images for tile in image.tiles]
        sizes = list(map(self._tiler.tokens_in, tiles))
        token_ids = self.with_image_tokens(input_text or [], images)
        arguments = (token_ids, tiles, sizes, self._token, self._has_axes)
        return await asyncio.get_running_loop().run_in_executor(
            self.io_executor, tiled_prompt, *arguments
        )

    async def tile_all(self, sources: Sequence[Any], max_tiles: int | None) -> list[TiledImage]:
        if len(sources) > MAX_IMAGES:
            raise ValueError(f"The request has {len(sources)} images; the limit is {MAX_IMAGES}.")
        loop = asyncio.get_running_loop()
        images = []
        tokens = 0
        # One at a time, so that only one decoded image is in memory.
        for number, source in enumerate(sources, 1):
            try:
                own = await loop.run_in_executor(self.io_executor, self._tile, source, max_tiles)
            except (OSError, ValueError) as error:
                raise ValueError(f"Image {number} cannot be used: {error}.") from error
            images.append(TiledImage(own))
            if (tokens := tokens + sum(map(self._tiler.tokens_in, own))) > self._context:
                raise _TooManyTilesError(tokens, self._context, is_counted=False)
        return images

    def with_image_tokens(self, token_ids: list[int], images: Sequence[TiledImage]) -> list[int]:
        tiles = [image.tiles for image in images]
        return expand_placeholders(
            token_ids, tiles, self._tiler, self._token, self._hf_processor.image_token
        )

    def _tile(self, source: Any, max_tiles: int | None) -> list[Tensor]:
        if isinstance(source, TiledImage):
            return source.tiles
        fields = source if isinstance(source, Mapping) else {"url": source}
        if dataclasses.is_dataclass(source):
            fields = vars(source)
        max_tiles = fields.get("max_dynamic_patch") or max_tiles
        max_tiles = 1 if fields.get("detail") == "low" else max_tiles or self._tiler.max_tiles
        if not isinstance(max_tiles, int) or max_tiles < 1:
            raise ValueError(f"max_dynamic_patch is {max_tiles!r}, not a positive whole number")
        url = fields.get("url")
        if isinstance(url, Image.Image):
            return self._tiler.tiles_of(as_shown(url), max_tiles)
        if not isinstance(url, str | bytes):
            raise ValueError("it is not a URL, a path or base64")
        return self._tiler.tiles_of(decode_image(fetch_image(url)), max_tiles)
