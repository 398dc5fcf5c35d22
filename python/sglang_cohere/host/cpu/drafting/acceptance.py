"""Samples as plain decoding would, for as long as that gives the drafts.

So every sampling setting keeps its exact distribution.
"""

import copy
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from torch import Tensor

from sglang_cohere.host.cpu.drafting.chain import Chain
from sglang_cohere.host.scheduler.non_finite import Peaks, peaks_of

_LOGPROB_LISTS = (
    "next_token_top_logprobs_val",
    "next_token_top_logprobs_idx",
    "next_token_token_ids_logprobs_val",
)


class Accepted(NamedTuple):
    """SGLang reads a rectangle of results, and of each request's row as many as were accepted."""

    tokens: Tensor
    output: Any
    width: int


def accept(runner: Any, forward_batch: Any, output: Any, chains: Sequence[Chain]) -> Accepted:
    """Also counts each chain's accepted drafts."""
    firsts = torch.tensor([0, *itertools.accumulate(len(chain.inputs) for chain in chains)][:-1])
    decoding = copy.copy(forward_batch)
    decoding.forward_mode = ForwardMode.DECODE
    going = list(range(len(chains)))
    steps: list[tuple[Tensor, Any, Tensor]] = []
    while going:
        rows = firsts + torch.tensor([chain.accepted for chain in chains])
        decoding.positions = forward_batch.positions[rows]
        if steps:
            decoding.sampling_info = _narrowed(forward_batch.sampling_info, going)
        sampled = LogitsProcessorOutput(next_token_logits=output.next_token_logits[rows])
        tokens = runner.sample(sampled, decoding)
        steps.append((tokens, sampled, rows))
        drawn = tokens.tolist()
        going = [index for index in going if _confirm(chains[index], drawn[index])]
    for chain in chains:
        chain.grammar.rewind()  # The scheduler advances it over the result.

    all_tokens, outputs, all_rows = zip(*steps, strict=True)
    merged = _merge_logprobs(outputs)
    rows = torch.stack(all_rows, dim=1).flatten()
    if output.hidden_states is not None:
        merged.hidden_states = output.hidden_states[rows]
    if peaks := peaks_of(output):
        merged.peaks = Peaks(peaks.table[:, rows])
    return Accepted(torch.stack(all_tokens, dim=1).flatten(), merged, len(steps))


def _confirm(chain: Chain, token: int) -> bool:
    is_drafted = chain.drafts[chain.accepted : chain.accepted + 1] == [token]
    if not (is_drafted and chain.grammar.advance(token)):
        return False
    chain.accepted += 1
    return True


def _narrowed(settings: Any, going: list[int]) -> Any:
    """Settings under which a draw changes no state of the other requests, whose step is over."""
    settings = copy.copy(settings)
    grammars = [g if row in going else None for row, g in enumerate(settings.grammars or ())]
    settings.grammars = grammars if any(grammars) else None
    if penalties := settings.penalties:
        kept = torch.isin(penalties.rows, torch.tensor(going))
        rows = {"rows": penalties.rows[kept], "penalty_indices": penalties.penalty_indices[kept]}
        settings.penalties = dataclasses.replace(penalties, **rows) if kept.any() else None
    settings.custom_logit_processors = None
    settings.facts = msgspec.structs.replace(
        settings.facts,
        custom_logit_processor=False,
        grammar=settings.grammars is not None,
        penalties=settings.penalties is not None,
    )
    return settings


def _merge_logprobs(steps: Sequence[Any]) -> Any:
    """One output with each request's steps side by side."""
    merged = steps[0]
    if merged.next_token_logprobs is not None:
        merged.next_token_logprobs = torch.stack([step.next_token_logprobs for step in steps], 1)
    for name in _LOGPROB_LISTS:
        if getattr(merged, name):
            by_request = zip(*(getattr(step, name) for step in steps), strict=True)
            setattr(merged, name, [torch.as_tensor(row) for rows in by_request for row in rows])
    if named := merged.next_token_token_ids_logprobs_idx:
        # SGLang turns the others into lists, but sends these to the client as they are.
        merged.next_token_token_ids_logprobs_idx = [ids for ids in named for _ in steps]
    return merged
