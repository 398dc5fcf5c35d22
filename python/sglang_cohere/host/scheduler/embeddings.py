"""Lets requests with `input_embeds` share a batch with the others."""

import itertools
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel


def place_embeddings(_: None, batch: Any) -> None:
    """Turns the given rows into replacements for those that the model would look up.

    Why: SGLang takes them for the whole batch, so a request with text beside them stops the
    scheduler.
    Remove when: `prepare_for_extend` keeps the two kinds of request apart.
    """
    given = batch.input_embeds
    batch.input_embeds = None
    if get_parallel().pp_rank > 0:
        batch.replace_embeds = batch.replace_positions = None
    elif given is not None:
        ends = itertools.accumulate(batch.extend_lens)
        spans = zip(batch.reqs, ends, batch.extend_lens, strict=True)
        rows = [
            range(end - count, end) for req, end, count in spans if req.input_embeds is not None
        ]
        positions = torch.tensor(list(itertools.chain(*rows)), device=given.device)
        if batch.replace_embeds is not None:
            given = torch.cat([given, batch.replace_embeds])
            positions = torch.cat([positions, batch.replace_positions])
        batch.replace_embeds = given
        batch.replace_positions = positions
