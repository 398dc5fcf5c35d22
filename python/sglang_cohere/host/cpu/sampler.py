"""SGLang's sampler, with our kernel for the draw."""

from typing import Any

import torch
from sglang.srt.layers.sampler import Sampler
from torch import Tensor

from sglang_cohere.cpu.library import active_library
from sglang_cohere.cpu.sampling import draw_seeds, draw_tokens
from sglang_cohere.host.cpu.seeds import seeds_of, without_seeds


class CpuSampler(Sampler):
    def forward(self, logits_output: Any, sampling_info: Any, *args: Any, **kwargs: Any) -> Tensor:
        if sampling_info.grammars:
            logits = logits_output.next_token_logits
            # A grammar that allows no token refuses this one, and SGLang ends only its request.
            logits[logits.amax(1).isneginf(), 0] = 0
        return super().forward(logits_output, sampling_info, *args, **kwargs)

    def _sample_from_probs(
        self, probs: Tensor, info: Any, positions: Tensor, *others: Any
    ) -> tuple[Tensor, Any]:
        seeds = draw_seeds(seeds_of(info), positions)
        tokens = draw_tokens(active_library(), probs, info.top_ks, info.top_ps, info.min_ps, seeds)
        if info.sampling_mask_batch_indices is None:
            return tokens.to(torch.int32), None
        # SGLang finds the tokens that the mask allows. Its own seeded draw needs sgl_kernel.
        _, mask = super()._sample_from_probs(probs, without_seeds(info), positions, *others)
        places = _draw_unfiltered(mask.weights, seeds[mask.batch_rows])[:, None]
        chosen = places if mask.token_ids is None else mask.token_ids.gather(1, places)
        tokens[mask.batch_rows] = chosen.flatten().long()
        mask = mask._replace(selected_weight=mask.weights.gather(1, places).flatten())
        return tokens.to(torch.int32), mask

    def _sample_from_logprobs(self, logprobs: Tensor, info: Any, positions: Tensor) -> Tensor:
        seeds = draw_seeds(seeds_of(info), positions)
        return _draw_unfiltered(logprobs.float().exp(), seeds).to(torch.int32)


def _draw_unfiltered(weights: Tensor, seeds: Tensor) -> Tensor:
    ones = torch.ones(len(weights))
    return draw_tokens(active_library(), weights, ones * weights.shape[1], ones, ones * 0, seeds)
