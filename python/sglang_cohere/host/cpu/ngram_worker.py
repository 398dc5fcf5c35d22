"""`--speculative-algorithm NGRAM` on our CPU platform.

SGLang's worker verifies a full tree for each request on every step, which a CPU cannot afford.
This one verifies a chain as long as the match deserves, and no draft at all without a match.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from torch import Tensor

from sglang_cohere.host.cpu.drafts import guess_next

_LOGPROB_LISTS = (
    "next_token_top_logprobs_val",
    "next_token_top_logprobs_idx",
    "next_token_token_ids_logprobs_val",
    "next_token_token_ids_logprobs_idx",
)


class ChainWorker(BaseSpecWorker):
    def __init__(self, target_worker: Any, **_: Any) -> None:
        super().__init__()
        self._target_worker = target_worker
        self._draft_worker = None
        self.model_runner = target_worker.model_runner
        self.speculative_num_draft_tokens = get_spec().speculative_num_draft_tokens
        self.speculative_num_steps = get_spec().speculative_num_steps
        self.topk = 1

    def forward_batch_generation(self, batch: Any, **_: Any) -> Any:
        if batch.forward_mode.is_decode():
            reqs = batch.reqs
            max_drafts = (
                0 if any(map(_counts_draws, reqs)) else self.speculative_num_draft_tokens - 1
            )
            return self._verify(batch, [self._chain(req, max_drafts, len(reqs)) for req in reqs])
        result = self.target_worker.forward_batch_generation(batch)
        result.new_seq_lens = batch.seq_lens
        result.next_draft_input = self._carried(batch.seq_lens)
        return result

    def add_external_corpus(self, *_: Any) -> NoReturn:
        raise ValueError("On a CPU, drafts come from the request itself, not from a corpus.")

    remove_external_corpus = add_external_corpus

    def list_external_corpora(self) -> dict[str, int]:
        return {}

    def _chain(self, req: Any, max_drafts: int, batch_size: int) -> list[int]:
        """The request's last token, which has no key yet, and then the drafts."""
        tokens = [*req.origin_input_ids_unpadded, *req.output_ids]
        left = req.sampling_params.max_new_tokens - len(req.output_ids)
        room = self.model_runner.model_config.context_len - len(tokens)
        max_drafts = min(max_drafts, left - 1, room)
        drafting = (
            max_drafts > 0 and req.grammar is None
        )  # SGLang advances a grammar once per step.
        return [tokens[-1], *(guess_next(tokens, max_drafts, batch_size) if drafting else ())]

    def _verify(self, batch: Any, chains: list[list[int]]) -> Any:
        forward_batch = self._forward_batch(batch, chains)
        output = self.target_worker.forward_batch_generation(
            None, forward_batch=forward_batch, is_verify=True
        ).logits_output
        accepted, steps = self._accept(forward_batch, output.next_token_logits, chains)

        # SGLang reads a rectangle of results, and of each row as many as were accepted.
        tokens = torch.stack([tokens for tokens, _, _ in steps], dim=1).flatten()
        merged = _merge_logprobs([step for _, step, _ in steps])
        if output.hidden_states is not None:
            rows = torch.stack([rows for _, _, rows in steps], dim=1).flatten()
            merged.hidden_states = output.hidden_states[rows]
        accept_lens = torch.tensor(accepted, dtype=torch.int32)
        lengths = batch.seq_lens + accept_lens
        return GenerationBatchResult(
            logits_output=merged,
            next_token_ids=tokens,
            accept_lens=accept_lens,
            new_seq_lens=lengths,
            next_draft_input=self._carried(lengths),
            speculative_num_draft_tokens=self.speculative_num_draft_tokens,
            speculative_output_stride=len(steps),
        )

    def _forward_batch(self, batch: Any, chains: list[list[int]]) -> Any:
        """Turns the batch into one that verifies the chains. The scheduler undoes that later."""
        starts = batch.seq_lens.tolist()
        counts = [len(chain) for chain in chains]
        spans = zip(batch.req_pool_indices.tolist(), starts, counts, strict=True)
        rows, positions = torch.tensor(
            [(row, start + index) for row, start, count in spans for index in range(count)]
        ).T.contiguous()
        batch.forward_mode = ForwardMode.TARGET_VERIFY
        batch.input_ids = torch.tensor([token for chain in chains for token in chain])
        batch.out_cache_loc = batch.req_to_token_pool.req_to_token[rows, positions].long()
        batch.spec_info = NgramVerifyInput(
            draft_token=batch.input_ids,
            positions=positions,
            draft_token_num=max(counts),
            new_seq_lens=batch.seq_lens,
        )
        batch.spec_info.chain_lengths = counts
        return ForwardBatch.init_new(
            batch, self.model_runner, return_hidden_states_before_norm=False
        )

    def _accept(
        self, forward_batch: Any, logits: Tensor, chains: list[list[int]]
    ) -> tuple[list[int], list[tuple[Tensor, Any, Tensor]]]:
        """Samples as plain decoding would, for as long as that gives the drafts.

        So every sampling setting keeps its exact distribution. Returns the tokens accepted for
        each request, and for each step the tokens, the sampler's output and the rows of logits.
        """
        firsts = torch.tensor([0, *itertools.accumulate(map(len, chains))][:-1])
        decoding = copy.copy(forward_batch)
        decoding.forward_mode = ForwardMode.DECODE
        accepted = [1] * len(chains)
        going = list(range(len(chains)))
        steps = []
        while going:
            rows = firsts + torch.tensor(accepted) - 1
            decoding.positions = forward_batch.positions[rows]
            output = LogitsProcessorOutput(next_token_logits=logits[rows])
            tokens = self.model_runner.sample(output, decoding)
            steps.append((tokens, output, rows))
            drawn = tokens.tolist()
            step = len(steps)
            going = [index for index in going if chains[index][step : step + 1] == [drawn[index]]]
            for index in going:
                accepted[index] += 1
        return accepted, steps

    def _carried(self, lengths: Tensor) -> Any:
        """A placeholder for the draft state that SGLang filters and merges between steps."""
        return NgramVerifyInput(
            draft_token_num=1, new_seq_lens=lengths, accept_tokens=lengths, accept_lens=lengths
        )


def _counts_draws(req: Any) -> bool:
    """Whether each call of the sampler changes its state, so that a step may make only one."""
    params = req.sampling_params
    penalised = (
        params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1
    )
    return bool(penalised or params.min_new_tokens or req.custom_logit_processor)


def _merge_logprobs(steps: Sequence[Any]) -> Any:
    """One output with each request's steps side by side."""
    merged = steps[0]
    if merged.next_token_logprobs is not None:
        merged.next_token_logprobs = torch.stack([step.next_token_logprobs for step in steps], 1)
    for name in _LOGPROB_LISTS:
        if getattr(merged, name):
            by_request = zip(*(getattr(step, name) for step in steps), strict=True)
            setattr(merged, name, [torch.as_tensor(row) for rows in by_request for row in rows])
    return merged
