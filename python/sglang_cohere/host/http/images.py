"""How image tiles travel through SGLang. These names moved between its versions."""

from array import array
from collections.abc import Sequence
from typing import Any

from sglang.srt.managers.mm_utils import pad_mm_tokens, prepare_mm_inputs
from sglang.srt.multimodal.modality import Modality
from torch import Tensor

from sglang_cohere.host.version import sglang_is_before_1_0

if sglang_is_before_1_0():
    from sglang.srt.managers.schedule_batch import MultimodalDataItem, MultimodalProcessorOutput
    from sglang.srt.utils.common import get_image_bytes
else:
    from sglang.srt.managers.req_types import MultimodalDataItem, MultimodalProcessorOutput
    from sglang.srt.multimodal.media_io import get_image_bytes


def fetch_image(source: str | bytes) -> bytes:
    """Reads an image's file, within the server's limits on domains and sizes."""
    return get_image_bytes(source)


def tiled_prompt(token_ids: list[int], tiles: Sequence[Tensor], image_token_id: int) -> Any:
    """Each tile is an item, so that SGLang batches, caches and chunks them one by one."""
    places = [index for index, token in enumerate(token_ids) if token == image_token_id]
    each = len(places) // len(tiles)
    spans = zip(tiles, places[::each], places[each - 1 :: each], strict=True)
    items = [
        MultimodalDataItem(modality=Modality.IMAGE, feature=tile, offsets=[(first, last)])
        for tile, first, last in spans
    ]
    for item in items:
        item.set_pad_value()  # Hashing here spares the scheduler.
    return MultimodalProcessorOutput(
        input_ids=token_ids, mm_items=items, im_token_id=image_token_id
    )


def mark_tiles(token_ids: "array[int]", mm_inputs: Any) -> "array[int]":
    """Replaces each tile's tokens by its hash, so that the prefix cache tells them apart."""
    return pad_mm_tokens(token_ids, mm_inputs)


def embed_with_images(model: Any, token_ids: Tensor, batch: Any) -> Tensor:
    return prepare_mm_inputs(token_ids, batch, model, {}, multimodal_model=model)
