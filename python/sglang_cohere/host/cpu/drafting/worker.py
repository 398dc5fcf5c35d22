"""The worker that drafts and verifies on our CPU platform.

SGLang's workers verify a full tree for each request on every step, which a CPU cannot afford.
This one verifies a chain as long as its chances deserve, which may be no draft at all.
"""

import time
from typing import Any

import torch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from torch import Tensor

from sglang_cohere.host.cpu.drafting.acceptance import accept
from sglang_cohere.host.cpu.drafting.batches import ChainsToVerify
from sglang_cohere.host.cpu.drafting.chain import Chain, start_chain
from sglang_cohere.host.cpu.drafting.drafter import Drafter


class ChainWorker(BaseSpecWorker):
    def __init__(self, target_worker: Any, server_args: Any, **_: Any) -> None:
        super().__init__()
        flags = get_spec()
        self._target_worker = target_worker
        self._draft_worker = None
        self.model_runner = target_worker.model_runner
        self.speculative_num_draft_tokens = flags.speculative_num_draft_tokens
        self.speculative_num_steps = flags.speculative_num_steps
        self.topk = 1
        self._drafter = None
        if flags.speculative_draft_model_path:
            self._drafter = Drafter(server_args, self.model_runner.model)

    def forward_batch_generation(self, batch: Any, **_: Any) -> Any:
        if batch.forward_mode.is_decode():
            return self._decode(batch)
        result = self.target_worker.forward_batch_generation(batch)
        if self._drafter and batch.forward_mode.is_extend():
            self._drafter.note_prompts(batch.reqs, batch.seq_lens.tolist(), batch.extend_lens)
        result.new_seq_lens = batch.seq_lens
        result.next_draft_input = self._carried(batch.seq_lens)
        return result

    def clear_cache_pool(self) -> None:
        if self._drafter:
            self._drafter.forget()

    def _decode(self, batch: Any) -> Any:
        max_drafts = self.speculative_num_draft_tokens - 1
        context = self.model_runner.model_config.context_len
        chains = [start_chain(req, max_drafts, context, len(batch.reqs)) for req in batch.reqs]
        if self._drafter:
            self._drafter.draft(chains)
        for chain in chains:
            chain.drop_drafts_from_the_end_on()
        started = time.perf_counter()
        forward_batch = self._forward_batch(batch, chains)
        output = self.target_worker.forward_batch_generation(
            None, forward_batch=forward_batch, is_verify=True
        ).logits_output
        accepted = accept(self.model_runner, forward_batch, output, chains)
        if self._drafter:
            self._drafter.note_step(chains, batch.seq_lens.tolist(), time.perf_counter() - started)

        accept_lens = torch.tensor([1 + chain.accepted for chain in chains], dtype=torch.int32)
        lengths = batch.seq_lens + accept_lens
        return GenerationBatchResult(
            logits_output=accepted.output,
            next_token_ids=accepted.tokens,
            accept_lens=accept_lens,
            new_seq_lens=lengths,
            next_draft_input=self._carried(lengths),
            speculative_num_draft_tokens=self.speculative_num_draft_tokens,
            speculative_output_stride=accepted.width,
        )

    def _forward_batch(self, batch: Any, chains: list[Chain]) -> Any:
        """Turns the batch into one that verifies the chains. The scheduler undoes that later."""
        starts = batch.seq_lens.tolist()
        counts = [len(chain.inputs) for chain in chains]
        spans = zip(batch.req_pool_indices.tolist(), starts, counts, strict=True)
        rows, positions = torch.tensor(
            [(row, start + index) for row, start, count in spans for index in range(count)]
        ).T.contiguous()
        batch.forward_mode = ForwardMode.TARGET_VERIFY
        batch.input_ids = torch.tensor([token for chain in chains for token in chain.inputs])
        batch.out_cache_loc = batch.req_to_token_pool.req_to_token[rows, positions].long()
        batch.spec_info = ChainsToVerify(batch.input_ids, positions, counts, batch.seq_lens)
        # SGLang would shift the positions after an image as if all chains were of one length.
        images = batch.multimodal_inputs
        batch.multimodal_inputs = [None] * len(chains)
        forward_batch = ForwardBatch.init_new(
            batch, self.model_runner, return_hidden_states_before_norm=False
        )
        batch.multimodal_inputs = images
        if forward_batch.mrope_positions is not None and any(images or ()):
            shifts = torch.tensor([int(own.mrope_position_delta) if own else 0 for own in images])
            forward_batch.mrope_positions += shifts.repeat_interleave(torch.tensor(counts))
        return forward_batch

    def _carried(self, lengths: Tensor) -> Any:
        """A placeholder for the draft state that SGLang filters and merges between steps."""
        return NgramVerifyInput(
            draft_token_num=1, new_seq_lens=lengths, accept_tokens=lengths, accept_lens=lengths
        )
