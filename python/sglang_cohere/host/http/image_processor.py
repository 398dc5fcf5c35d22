"""SGLang's multimodal processor for Cohere's vision models."""

import asyncio
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image
from sglang.srt.multimodal.processors.base_processor import BaseMultimodalProcessor
from torch import Tensor

from sglang_cohere.host.http.images import fetch_image, tiled_prompt
from sglang_cohere.host.http.limits import MAX_IMAGES
from sglang_cohere.host.launch.plan import plan_for_flags
from sglang_cohere.images.decoding import as_shown, decode_image
from sglang_cohere.images.patching import Patcher
from sglang_cohere.images.placeholders import expand_placeholders
from sglang_cohere.images.tiling import Tiler, encode_prompt
from sglang_cohere.spec import VisionSpec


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
        if len(image_data) > MAX_IMAGES:
            raise ValueError(
                f"The request has {len(image_data)} images; the limit is {MAX_IMAGES}."
            )
        loop = asyncio.get_running_loop()
        images = []
        sizes: list[int] = []
        # One at a time, so that only one decoded image is in memory.
        for number, source in enumerate(image_data, 1):
            try:
                own = await loop.run_in_executor(self.io_executor, self._tile, source, request_obj)
            except (OSError, ValueError) as error:
                raise ValueError(f"Image {number} cannot be used: {error}.") from error
            images.append(own)
            sizes += map(self._tiler.tokens_in, own)
            if sum(sizes) > self._context:
                raise ValueError(
                    f"The first {number} images alone take more than the {self._context} "
                    "tokens of the context. Send fewer, or set their detail to low."
                )
        if isinstance(input_text, str):
            input_text = encode_prompt(self._hf_processor, input_text, self._token)
        tiles = [tile for image in images for tile in image]
        token_ids = expand_placeholders(
            input_text or [], images, self._tiler, self._token, self._hf_processor.image_token
        )
        arguments = (token_ids, tiles, sizes, self._token, self._has_axes)
        return await loop.run_in_executor(self.io_executor, tiled_prompt, *arguments)

    def _tile(self, source: Any, request: Any) -> list[Tensor]:
        fields = source if isinstance(source, Mapping) else {"url": source}
        if dataclasses.is_dataclass(source):
            fields = vars(source)
        max_tiles = fields.get("max_dynamic_patch") or getattr(request, "max_dynamic_patch", None)
        max_tiles = 1 if fields.get("detail") == "low" else max_tiles or self._tiler.max_tiles
        if not isinstance(max_tiles, int) or max_tiles < 1:
            raise ValueError(f"max_dynamic_patch is {max_tiles!r}, not a positive whole number")
        url = fields.get("url")
        if isinstance(url, Image.Image):
            return self._tiler.tiles_of(as_shown(url), max_tiles)
        if not isinstance(url, str | bytes):
            raise ValueError("it is not a URL, a path or base64")
        return self._tiler.tiles_of(decode_image(fetch_image(url)), max_tiles)
