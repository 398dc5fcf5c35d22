"""What the CPU platform changes in SGLang. `host/manifest.py` explains the rows."""

from sglang_cohere.host.manifest import MANAGER, SAFE_DEFAULTS, Hook

_ARENA = "mem_cache.kv.memory.arena.KVArena"
_KV_SETUP = "mem_cache.kv_cache_configurator.KVCacheConfigurator"

# fmt: off
# In every process, for any model.
PLATFORM = (
    Hook("step", "handle_missing_default_values", "cpu.launching:set_default_flags"),
    Hook("step", "handle_speculative_decoding", "cpu.drafting.flags:prepare_drafts"),
    Hook("step", "handle_int8_kv_cache_compatibility", "cpu.launching:allow_int8_cache"),
    Hook("step", "handle_unified_memory_pool", "cpu.launching:skip_unified_memory_checks"),
    Hook("around", "server_args.ServerArgs.check_server_args(self)",
         "cpu.launching:prepare_to_start"),
    Hook("before", "speculative.spec_info.SpeculativeAlgorithm.from_string(cls, name)",
         "cpu.drafting.algorithm:offer_algorithms"),
    Hook("replace", "arg_groups.lora_hook.check_lora_speculative_compatibility(server_args)",
         "cpu.drafting.flags:allow_lora"),
    Hook("replace", "utils.numa_utils.init_threads_binding(*, numa_index, world_size)",
         "cpu.resources:share_cores"),
    Hook("replace", "distributed.bootstrap._init_cpu_threads_env()",
         "cpu.resources:skip_stock_thread_setup"),
    Hook("replace", "configs.update_config.adjust_config_with_unaligned_cpu_tp(model_config)",
         "cpu.resources:keep_true_sizes"),
    Hook("replace", "utils.get_available_gpu_memory"
         "(device, gpu_id, distributed, empty_cache, cpu_group)", "cpu.resources:share_memory"),
    Hook("before", f"{_KV_SETUP}.config_from_budget(self, budget_bytes, *, cap_tokens)",
         "cpu.resources:limit_default_pool"),
    Hook("after", f"{_KV_SETUP}.resolve_max_num_reqs(self)",
         "cpu.resources:limit_default_requests"),
    Hook("before", f"{MANAGER}.release_memory_occupation(self)", "cpu.refusals:refuse_release"),
    Hook("replace", "sampling.sampling_params_pool._any_row_with_seed(has_seed, top_ks)",
         "cpu.seeds:keep_every_seed"),
    Hook("replace", "model_executor.model_runner.ModelRunner"
         ".maybe_enable_batch_invariant_mode(self)", "cpu.seeds:keep_pytorchs_operations"),
    *SAFE_DEFAULTS,
)

# In a scheduler.
SCHEDULER = (
    Hook("override", "layers.sampler.Sampler._sample_from_probs(self, probs, sampling_info, "
         "positions)", "cpu.sampler:CpuSampler._sample_from_probs"),
)

# In a scheduler that drafts.
DRAFTS = (
    Hook("replace", "mem_cache.allocation.assign_req_to_token_pool_func(req_pool_indices, "
         "req_to_token, start_offset, end_offset, out_cache_loc)",
         "cpu.drafting.slots:record_draft_slots"),
    Hook("replace", "mem_cache.allocation_sizing.decode_alloc_targets(reqs, *, page_size)",
         "cpu.drafting.slots:reserve_one_chain"),
    Hook("replace", "mem_cache.allocation_sizing.get_decode_ahead()",
         "cpu.drafting.slots:admit_as_without_drafts"),
    Hook("replace", "speculative.spec_sampling_mask.validate_spec_sampling_mask_request"
         "(req, spec_algorithm)", "cpu.drafting.flags:allow_sampling_mask"),
)

# In a scheduler with unified memory.
SHARED_POOL = (
    Hook("around", "platforms.interface.reject_out_of_tree_path(platform, *, subsystem)",
         "cpu.arena:allow_unified_memory"),
    Hook("after", "mem_cache.kv.sizing._request_estimate(plan, inp)",
         "cpu.resources:limit_default_requests"),
    Hook("replace", _ARENA, "cpu.arena:PagedArena"),
    Hook("override", f"{_ARENA}._initialize(self, raw)", "cpu.arena:PagedArena._initialize"),
    Hook("after", "mem_cache.kv.alloc.chain.ChainAllocator.flush_opportunistic(self)",
         "cpu.arena:release_gap"),
)

# In the scheduler of a Cohere model that keeps its prompts on disk.
PROMPT_CACHE = (
    Hook("around", "mem_cache.registry.create_unified_radix_cache(ctx, *, cache_class)",
         "cpu.prompt_cache.tree:add_files"),
)

# In the scheduler of a Cohere model with LoRA.
LORA = (
    Hook("around", "lora.lora_manager.LoRAManager.__init__(self, *, dtype, lora_backend)",
         "cpu.lora:manage_on_cpu"),
)
# fmt: on

PRIVATE_NAMES = {
    "arg_groups.fields.spec": ["_speculative_draft_quantization_explicitly_set"],
    "lora.backend.lmhead_mixing": ["_get_lm_head_pass_segments"],
    "mem_cache.kv.alloc.band": ["_byte_high_frontier", "_byte_low_frontier"],
    "mem_cache.unified_radix_cache": ["_all_reduce_attn_groups"],
}
