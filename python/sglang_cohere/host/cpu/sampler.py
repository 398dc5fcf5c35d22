"""SGLang's sampler, with our kernel for the draw."""

import copy
from typing import Any

import torch
from sglang.srt.layers.sampler import Sampler
from torch import Tensor

from sglang_cohere.cpu.library import active_library
from sglang_cohere.cpu.sampling import draw_seeds, draw_tokens


class CpuSampler(Sampler):
    """Draws without sorting the vocabulary.

    Why: SGLang's sampler for PyTorch sorts all 256,000 tokens, and its seeded draw needs a GPU.
    Remove when: a sampler backend can supply the draw alone.
    """

    def forward(self, logits_output: Any, sampling_info: Any, *args: Any, **kwargs: Any) -> Tensor:
        if sampling_info.grammars:
            logits = logits_output.next_token_logits
            # A grammar that allows no token refuses this one, and SGLang ends only its request.
            logits[logits.amax(1).isneginf(), 0] = 0
        return super().forward(logits_output, sampling_info, *args, **kwargs)

    def _sample_from_probs(
        self, probs: Tensor, info: Any, positions: Tensor, *others: Any
    ) -> tuple[Tensor, Any]:
        given = info.sampling_seeds
        seeds = draw_seeds([None] * len(probs) if given is None else given.tolist(), positions)
        tokens = draw_tokens(active_library(), probs, info.top_ks, info.top_ps, info.min_ps, seeds)
        if info.sampling_mask_batch_indices is None:
            return tokens.to(torch.int32), None
        # SGLang finds the tokens that the mask allows. Its own seeded draw needs sgl_kernel.
        unseeded = copy.copy(info)
        unseeded.sampling_seeds = None
        _, mask = super()._sample_from_probs(probs, unseeded, positions, *others)
        places = _draw_unfiltered(mask.weights, seeds[mask.batch_rows])[:, None]
        chosen = places if mask.token_ids is None else mask.token_ids.gather(1, places)
        tokens[mask.batch_rows] = chosen.flatten().long()
        mask = mask._replace(selected_weight=mask.weights.gather(1, places).flatten())
        return tokens.to(torch.int32), mask


def _draw_unfiltered(weights: Tensor, seeds: Tensor) -> Tensor:
    ones = torch.ones(len(weights))
    return draw_tokens(active_library(), weights, ones * weights.shape[1], ones, ones * 0, seeds)
