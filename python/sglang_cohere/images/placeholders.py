"""Gives each image of a prompt its tokens."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from sglang_cohere.images.patching import Patcher
from sglang_cohere.images.tiling import Tiler


def expand_placeholders(
    token_ids: Sequence[int],
    images: Sequence[Sequence[Tensor]],
    tiler: Tiler | Patcher,
    token: int,
    placeholder: str,
) -> list[int]:
    """Raises ValueError unless there is one placeholder for each image, or all are expanded."""
    places = [index for index, old in enumerate(token_ids) if old == token]
    if len(places) == len(images):
        runs = map(tiler.tokens_for, images)
        return [new for old in token_ids for new in (next(runs) if old == token else [old])]
    bounds = [0, *itertools.accumulate(tiler.tokens_in(tile) for own in images for tile in own)]
    if len(places) == bounds[-1] and all(
        places[end - 1] - places[start] == end - 1 - start
        for start, end in itertools.pairwise(bounds)
    ):
        return list(token_ids)
    raise ValueError(
        f"The request has {len(images)} images, but its prompt has {len(places)} placeholders. "
        f"Put one {placeholder} where each image belongs."
    )
