"""The sliding window in SGLang's attention backends. Triton's kernels run in its interpreter."""

import torch

from support.host.stock import mended_at
from support.host.stock_engine import TINY, Engine, resolved


def decode_error(engine, length):
    """How far a decoded token's logprob is from that of the same token after a prefill."""

    def outputs(prompt, count):
        settings = {"max_new_tokens": count}
        reply = engine.generate(input_ids=prompt, sampling_params=settings, return_logprob=True)
        return reply.json()["meta_info"]["output_token_logprobs"]

    prompt = list(range(5, 5 + length))
    (_, first, _), (decoded, _, _) = outputs(prompt, 2)
    [(prefilled, _, _)] = outputs([*prompt, first], 1)
    return abs(decoded - prefilled)


@mended_at("handle_other_validations")
def test_tritons_decode_and_prefill_count_the_window_differently(tmp_path):
    engine = Engine(tmp_path, attention_backend="triton", dtype="float32", disable_radix_cache=True)
    assert decode_error(engine, TINY["sliding_window"] - 1) < 1e-5
    assert decode_error(engine, TINY["sliding_window"]) > 1e-3


@mended_at("handle_speculative_decoding")
def test_triton_counts_a_draft_tokens_window_from_its_index_and_not_its_depth():
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

    # The root has four children, so each is one step from it, and well within a window of two.
    count, width = 5, 16
    tree = torch.eye(count, dtype=torch.bool)
    tree[:, 0] = True
    zeros = torch.zeros(count, 1, width)
    values = torch.eye(count, width)[:, None].contiguous()
    weights = torch.empty_like(values)
    extend_attention_fwd(
        *(zeros, zeros, values, weights, zeros, zeros),
        qo_indptr=torch.tensor([0, count]),
        kv_indptr=torch.tensor([0, 0]),
        kv_indices=torch.tensor([0]),
        custom_mask=tree.flatten(),
        is_causal=True,
        mask_indptr=torch.tensor([0, count**2]),
        max_len_extend=count,
        k_scale=1.0,
        v_scale=1.0,
        sliding_window_size=2,
        window_kv_offsets=torch.tensor([0]),
    )
    assert weights[1:, 0, 0].tolist() == [0.5, 0.5, 0, 0]


@mended_at("arg_groups.model_override_base.get_default_attn_backend")
def test_default_on_amd_is_aiter_although_it_gets_no_sliding_pool(tmp_path):
    from sglang.srt.arg_groups.model_override_base import (
        get_default_attn_backend,
        model_config_of,
        resolving_view,
    )
    from sglang.srt.platforms import current_platform
    from sglang.srt.runtime_context import override_platform

    server_args = resolved(tmp_path, attention_backend="aiter")
    assert resolving_view(server_args).disable_hybrid_swa_memory
    current_platform.is_out_of_tree = lambda: False
    with override_platform(is_hip=True):
        assert get_default_attn_backend(server_args, False, model_config_of(server_args)) == "aiter"
