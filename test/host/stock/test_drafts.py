"""Speculative decoding."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from support.host.stock import mended_at
from support.host.stock_engine import Engine, NeedsGpuError, forbid_triton, resolved
from support.models import write_config

_IMPORT_FROM_A_PLATFORM = """
from sglang.srt import platforms

def make_platform():
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
    return platforms.SRTPlatform()

platforms._resolve_platform = make_platform
import sglang.launch_server
"""


@mended_at("handle_speculative_decoding")
def test_dflash_draft_of_the_speculators_library_is_not_read(tmp_path):
    from sglang.srt.configs.model_config import ModelConfig

    layer = {"model_type": "llama", "hidden_size": 32, "num_attention_heads": 2}
    config = {"architectures": ["DFlashDraftModel"], "speculators_model_type": "dflash"}
    config |= {"transformer_layer_config": layer, "aux_hidden_state_layer_ids": [1]}
    config |= {"block_size": 4, "mask_token_id": 7, "draft_vocab_size": 16}
    with pytest.raises(ValueError, match="model_type"):
        ModelConfig(str(write_config(tmp_path, config)), is_draft_model=True)


@mended_at("handle_speculative_decoding")
def test_kv_memory_is_set_aside_for_a_draft_that_the_platforms_worker_runs(tmp_path):
    from sglang.srt.model_executor.pool_configurator import create_memory_pool_configurator
    from sglang.srt.platforms import current_platform
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    def tokens_in_a_megabyte(algorithm):
        setup.spec_algorithm = algorithm
        sizes = create_memory_pool_configurator(setup).calculate_pool_sizes(2**20, 1)
        return sizes.max_total_num_tokens

    setup = Engine(tmp_path).runner.kv_cache_configurator
    setup.spec_aux_config.eagle_draft_num_layers = 1
    current_platform.get_speculative_worker_cls = lambda algorithm: type("Worker", (), {})
    with_ngram = tokens_in_a_megabyte(SpeculativeAlgorithm.NGRAM)
    assert tokens_in_a_megabyte(SpeculativeAlgorithm.STANDALONE) < with_ngram


@pytest.mark.slow  # SGLang first compiles the corpus.
@mended_at("speculative.ngram_worker.NGRAMWorker._prepare_draft_tokens")
def test_ngram_drafts_branch_at_a_breadth_of_one():
    from sglang.srt.speculative.cpp_ngram.ngram_corpus import NgramCorpus

    width = 4
    corpus = NgramCorpus(max_bfs_breadth=1, draft_token_num=width, capacity=1000)
    # The longer match goes on with 3, and the shorter one mostly with 7.
    corpus.batch_put([[1, 2, 3], [8, 2, 7], [9, 2, 7]])
    corpus.synchronize()
    tokens, mask = corpus.batch_get(["request"], [[1, 2]], [2])
    depths = np.reshape(mask, (width, width)).sum(1) - 1
    assert {3, 7} <= set(tokens[depths == 1])


@mended_at("handle_speculative_decoding")
def test_min_p_is_refused_beside_a_built_in_algorithms_drafts(tmp_path):
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    engine = Engine(tmp_path)
    settings = {"temperature": 1, "min_p": 0.1}
    assert engine.generate(sampling_params=settings).is_success
    engine.scheduler.spec_algorithm = SpeculativeAlgorithm.NGRAM
    reply = engine.generate(sampling_params=settings)
    assert "min_p is not supported with NGRAM" in reply.text


@mended_at("sampling.sampling_params_pool._any_row_with_seed")
def test_seed_is_dropped_beside_drafts(tmp_path):
    from sglang.srt.runtime_context import get_spec

    def gather_both_ways(*rows):
        seeds["alone"] = gather(*rows).sampling_seeds
        with get_spec().override(speculative_algorithm="NGRAM"):
            beside_drafts = gather(*rows)
        seeds["beside drafts"] = beside_drafts.sampling_seeds
        return beside_drafts

    engine = Engine(tmp_path)
    pool = engine.scheduler.sampling_params_pool
    gather, pool.gather = pool.gather, gather_both_ways
    seeds = {}
    engine.generate(sampling_params={"temperature": 1, "sampling_seed": 3})
    assert seeds["alone"].tolist() == [3]
    assert seeds["beside drafts"] is None


@mended_at("mem_cache.allocation.assign_req_to_token_pool_func")
def test_slots_of_drafts_are_recorded_by_a_triton_kernel():
    from sglang.srt.mem_cache.allocation import assign_req_to_token_pool_func

    forbid_triton()
    table = torch.zeros(1, 4, dtype=torch.int32)
    row, start, end = torch.tensor([[0], [1], [3]])
    with pytest.raises(NeedsGpuError):
        assign_req_to_token_pool_func(row, table, start, end, torch.tensor([7, 8]), 1)


@mended_at("arg_groups.lora_hook.check_lora_speculative_compatibility")
def test_lora_is_refused_beside_a_plugins_algorithm(tmp_path):
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    SpeculativeAlgorithm.register("OWN", supports_overlap=True)(lambda _: object)
    lora = {"enable_lora": True, "max_lora_rank": 4, "lora_target_modules": ["o_proj"]}
    with pytest.raises(ValueError, match=r"LoRA is only compatible with .* not OWN"):
        resolved(tmp_path, speculative_algorithm="OWN", **lora)


@pytest.mark.slow  # It imports SGLang anew.
@mended_at("speculative.spec_info.SpeculativeAlgorithm.from_string")
def test_algorithms_cannot_be_imported_while_the_platform_is_made():
    command = [sys.executable, "-c", _IMPORT_FROM_A_PLATFORM]
    assert "circular import" in subprocess.run(command, capture_output=True, text=True).stderr


@mended_at("speculative.spec_sampling_mask.validate_spec_sampling_mask_request")
def test_sampling_mask_is_refused_beside_drafts():
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
    from sglang.srt.speculative.spec_sampling_mask import validate_spec_sampling_mask_request

    assert "not supported" in validate_spec_sampling_mask_request(None, SpeculativeAlgorithm.NGRAM)


@mended_at("mem_cache.allocation_sizing.decode_alloc_targets")
def test_slots_are_reserved_beyond_the_longest_reply():
    from sglang.srt.mem_cache import allocation_sizing

    allocation_sizing.get_decode_ahead = lambda: 24
    request = SimpleNamespace(
        kv=SimpleNamespace(kv_allocated_len=10, kv_committed_len=10),
        origin_input_ids=[7] * 10,
        sampling_params=SimpleNamespace(max_new_tokens=2),
    )
    assert allocation_sizing.decode_alloc_targets([request], page_size=1)[1] == [34]


@mended_at("mem_cache.allocation_sizing.get_decode_ahead")
def test_request_is_admitted_only_with_room_for_two_drafts():
    from sglang.srt.mem_cache.allocation_sizing import get_decode_ahead
    from sglang.srt.runtime_context import get_context

    flags = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 12, "page_size": 1}
    get_context().override_server_args(**flags).install()
    assert get_decode_ahead() == 24
