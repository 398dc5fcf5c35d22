"""How image tiles travel through SGLang."""

import itertools
import re
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from sglang.srt.managers.mm_utils import pad_mm_tokens, prepare_mm_inputs
from sglang.srt.managers.req_types import MultimodalDataItem, MultimodalProcessorOutput
from sglang.srt.multimodal.media_io import get_image_bytes
from sglang.srt.multimodal.modality import Modality
from sglang.srt.runtime_context import get_mm
from torch import Tensor

from sglang_cohere.images.patching import rotary_positions

# A JPEG in bare base64 begins with a slash too.
_LOCAL_FILE = re.compile(r"file://|/(?!9j/)")


def fetch_image(source: str | bytes) -> bytes:
    """Reads an image's file, within the server's limits on files, domains and sizes."""
    if isinstance(source, bytes) or not _LOCAL_FILE.match(source):
        return get_image_bytes(source)
    if not get_mm().allow_local_media_files:
        raise ValueError(
            "this server reads no local files. Send the image as a data: URL, or start the "
            "server with --allowed-local-media-paths FOLDER"
        )
    # Given a bare path, SGLang says whether it exists even outside the allowed folders.
    return get_image_bytes(Path(source).as_uri() if source.startswith("/") else source)


def tiled_prompt(
    token_ids: list[int],
    tiles: Sequence[Tensor],
    sizes: Sequence[int],
    image_token_id: int,
    has_axes: bool,
) -> Any:
    """Each tile is an item of `sizes` tokens, so that SGLang caches and chunks them singly."""
    places = [index for index, token in enumerate(token_ids) if token == image_token_id]
    starts = [places[before] for before in itertools.accumulate(sizes[:-1], initial=0)]
    items = [
        MultimodalDataItem(
            modality=Modality.IMAGE, feature=tile, offsets=[(start, start + size - 1)]
        )
        for tile, start, size in zip(tiles, starts, sizes, strict=True)
    ]
    for item in items:
        item.set_pad_value()  # Hashing here spares the scheduler.
    prompt = MultimodalProcessorOutput(
        input_ids=token_ids, mm_items=items, im_token_id=image_token_id
    )
    if has_axes:
        prompt.mrope_positions, shift = rotary_positions(len(token_ids), starts, tiles)
        prompt.mrope_position_delta = torch.tensor([[shift]])
    return prompt


def mark_tiles(token_ids: "array[int]", mm_inputs: Any) -> "array[int]":
    """Replaces each tile's tokens by its hash, so that the prefix cache tells them apart."""
    return pad_mm_tokens(token_ids, mm_inputs)


def embed_with_images(
    model: Any, token_ids: Tensor, batch: Any
) -> tuple[Tensor, dict[str, Tensor]]:
    """Also gives the body's argument with the features for its first layers, if any."""
    deep: dict[str, Tensor] = {}
    wanted = {Modality.IMAGE: True} if model.has_deep_features else {}
    return prepare_mm_inputs(token_ids, batch, model, deep, model, use_deepstack=wanted), deep
