"""PyTorch in the place of the GPU attention libraries, as their documentation describes them.

In all of them, queries are a sequence's last tokens, and a left window of n shows a query its
own key and the n before it.
"""

import itertools
from types import SimpleNamespace

import torch

from support.emulated_gpu.graphs import kernel


def attend(q, k, v, scale, causal=True, left=-1, mask=None):
    """[token, head, dim] for one sequence. Also returns the log of each softmax's sum."""
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    sees = mask if mask is not None else (behind >= 0) | (not causal)
    if left >= 0:
        sees = sees & (behind <= left)
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (torch.einsum("qhd,khd->qhk", q.float(), k) * scale).masked_fill(
        ~sees[:, None], -torch.inf
    )
    weights = scores.softmax(-1).masked_fill(~sees[:, None], 0)
    return torch.einsum("qhk,khd->qhd", weights, v).to(q.dtype), scores.logsumexp(-1)


def attend_to_pages(q, starts, k, v, tables, lengths, scale, causal=True, left=-1, masks=None):
    """`k` and `v` are [page, token, head, dim]."""
    results = []
    for index, (first, end) in enumerate(itertools.pairwise(starts.tolist())):
        length = int(lengths[index])
        pages = tables[index][: -(-length // k.shape[1])].long()
        keys, values = (x[pages].flatten(0, 1)[:length] for x in (k, v))
        mask = masks and masks[index].view(end - first, length)
        results.append(attend(q[first:end], keys, values, scale, causal, left, mask))
    # A kernel's result has a row for every query, also for those in no sequence.
    spare = q[int(starts[-1]) :]
    results.append((torch.zeros_like(spare), torch.zeros(spare.shape[:2])))
    return tuple(map(torch.cat, zip(*results, strict=True)))


def merge_state(first, first_lse, second, second_lse):
    share = torch.sigmoid(first_lse - second_lse).nan_to_num()[..., None]
    return (share * first + (1 - share) * second).to(first.dtype), first_lse.logaddexp(second_lse)


class FlashInferWrapper:
    is_cuda_graph_enabled = False

    def __init__(self, *_, **__):
        pass

    def forward(self, *arguments, **options):
        return self.forward_return_lse(*arguments, **options)[0]


class RaggedPrefill(FlashInferWrapper):
    def begin_forward(self, starts, *_, **__):
        self.starts = starts.clone()

    @kernel
    def forward_return_lse(self, q, k, v, causal, sm_scale, window_left=-1, **_):
        rows = list(itertools.starmap(slice, itertools.pairwise(self.starts.tolist())))
        results = [attend(q[r], k[r], v[r], sm_scale, causal, window_left) for r in rows]
        return tuple(map(torch.cat, zip(*results, strict=True)))


class PagedPrefill(FlashInferWrapper):
    def begin_forward(self, starts, key_starts, slots, *_, custom_mask=None, window_left=-1, **__):
        self._window_left = window_left  # SGLang reads it back.
        self.starts = starts.clone()
        self.lengths = key_starts.diff()
        self.tables = slots[: key_starts[-1]].clone().split(self.lengths.tolist())
        sizes = (starts.diff() * self.lengths).tolist()
        self.masks = None if custom_mask is None else custom_mask[: sum(sizes)].bool().split(sizes)

    @kernel
    def forward_return_lse(self, q, cache, sm_scale, causal=False, window_left=-1, **_):
        k, v = (x.view(-1, 1, *x.shape[-2:]) for x in cache)
        paged = (k, v, self.tables, self.lengths)
        return attend_to_pages(q, self.starts, *paged, sm_scale, causal, window_left, self.masks)


class PagedDecode(PagedPrefill):
    def begin_forward(self, key_starts, slots, *_, **__):
        super().begin_forward(torch.arange(len(key_starts)), key_starts, slots)


@kernel
def flash_attn_with_kvcache(
    q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, softmax_scale, causal, **options
):
    paged = (k_cache, v_cache, page_table, cache_seqlens)
    left = options["window_size"][0]
    result, lse = attend_to_pages(q, cu_seqlens_q, *paged, softmax_scale, causal, left)
    return (result, lse.T) if options.get("return_softmax_lse") else result


@kernel
def trtllm_attention(query, kv_cache, block_tables, seq_lens, bmm1_scale, window_left, **options):
    starts = options.get("cum_seq_lens_q")
    if starts is None:
        starts = torch.arange(len(seq_lens) + 1) * options.get("q_len_per_req", 1)
    k, v = (x.transpose(1, 2) for x in kv_cache)  # Its pages are [head, token, dim].
    paged = (k, v, block_tables, seq_lens)
    result, _ = attend_to_pages(query, starts, *paged, bmm1_scale, left=window_left)
    return result if options.get("out") is None else options["out"].copy_(result)


@kernel
def unified_attention(q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **options):
    paged = (k, v, block_table, seqused_k)
    left = options["window_size"][0]
    out.copy_(attend_to_pages(q, cu_seqlens_q, *paged, softmax_scale, left=left)[0])


FLASHINFER = {
    "BatchDecodeWithPagedKVCacheWrapper": PagedDecode,
    "BatchPrefillWithPagedKVCacheWrapper": PagedPrefill,
    "BatchPrefillWithRaggedKVCacheWrapper": RaggedPrefill,
    "_safe_merge_state": merge_state,
    "fast_decode_plan": PagedDecode.begin_forward,
}
FLASH_ATTENTION = {
    "flash_attn_with_kvcache": flash_attn_with_kvcache,
    "flash_attn_varlen_func": None,
    "get_scheduler_metadata": None,
    "merge_state_v2": merge_state,
}
TRTLLM = {
    "flashinfer": SimpleNamespace(
        decode=SimpleNamespace(trtllm_batch_decode_with_kv_cache=trtllm_attention),
        prefill=SimpleNamespace(trtllm_batch_context_with_kv_cache=trtllm_attention),
    )
}
AITER = {
    "asm_verify_attn_enabled": lambda: False,
    "reset_verify_attn_plan_cache": lambda: None,
    "unified_attention": unified_attention,
}
