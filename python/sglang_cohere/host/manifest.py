"""Every patch that we apply to SGLang, and every private method of its that we override.

Each function's docstring says why it exists and when it can go. `attaching.py` applies the rows,
and `test/host/test_manifest.py` checks each of them against the installed SGLang.
"""

import enum
import pkgutil
from typing import Any, Literal, NamedTuple

SUPPORTED_VERSIONS = ">=1.0.1,<1.1"


class Need(enum.Enum):
    """The launches that need a hook."""

    EVERY_PROCESS = "any process that imports SGLang"
    EVERY_LAUNCH = "any launch; the hook leaves other models alone"
    MODEL = "a scheduler that builds a Cohere model"
    HTTP = "the HTTP server of a Cohere model"
    CHAT = "an HTTP server that has our chat"
    LORA = "a Cohere model with LoRA"
    NGRAM_CHAINS = "a Cohere model whose NGRAM drafts must not branch, on a GPU"
    SHARDED_STATE = "a Cohere model that loads a sharded state"
    CPU = "any model on our CPU platform"
    CPU_SCHEDULER = "a scheduler on our CPU platform"
    CPU_SHARED_POOL = "a Cohere model with unified memory on a CPU"
    CPU_LORA = "a Cohere model with LoRA on a CPU"


class Hook(NamedTuple):
    kind: Literal["step", "before", "after", "around", "replace", "override"]
    """A step wraps a stage of SGLang's argument pipeline, which is a public extension point."""
    target: str
    """A step's name, or a path in `sglang.srt` with the parameters that we rely on."""
    function: str
    """Ours, as a path in `host`. It is imported only by a launch that needs it."""

    @property
    def path(self) -> str:
        return self.target if self.kind == "step" else f"sglang.srt.{self.target.split('(')[0]}"

    def load(self) -> Any:
        return pkgutil.resolve_name(f"{__package__}.{self.function}")


def hooks_for(*needs: Need) -> list[Hook]:
    return [hook for need in needs for hook in MANIFEST[need]]


_ARENA = "mem_cache.kv.memory.arena.KVArena"
_CHAT = "entrypoints.openai.serving_chat.OpenAIServingChat"
_CONFIG = "configs.model_config.ModelConfig"
_KV_SETUP = "mem_cache.kv_cache_configurator.KVCacheConfigurator"
_LOADER = "model_loader.loader.DefaultModelLoader"
_MANAGER = "managers.tokenizer_manager.TokenizerManager"
_MESSAGES = "entrypoints.anthropic.serving.AnthropicServing"
_SCHEDULER = "managers.scheduler.Scheduler"
_RESPONSES = "entrypoints.openai.serving_responses.OpenAIServingResponses"
_STAGES = "managers.scheduler_pp_mixin.SchedulerPPMixin"
_TOKENIZER = "hf_transformers.tokenizer"

# fmt: off
_SAFE_DEFAULTS = (
    Hook("before", f"{_MANAGER}.init_tokenizer_and_processor(self)",
         "http.setup:restrict_clients"),
    Hook("around", "distributed.bootstrap._init_parallel_groups(*, dist_init_method, server_args)",
         "scheduler.listening:meet_on_loopback"),
)

MANIFEST: dict[Need, tuple[Hook, ...]] = {
    Need.EVERY_PROCESS: (
        Hook("step", "handle_hardware_runtime_validation", "plugin_loading:load_plugin"),
    ),
    Need.EVERY_LAUNCH: (
        Hook("step", "handle_model_source_paths", "launch.checkpoint_files:prepare_files"),
        Hook("step", "handle_speculative_decoding", "launch.speculation:draft_chains"),
        Hook("step", "handle_speculative_decoding", "launch.speculation:read_speculators_draft"),
        Hook("step", "handle_load_format", "launch.quantization:choose_load_format"),
        Hook("step", "handle_page_major_kv_layout", "launch.shared_pool:share_by_default"),
        Hook("step", "handle_unified_memory_pool", "launch.shared_pool:allow_our_drafts"),
        Hook("step", "handle_other_validations", "launch.arguments:check_arguments"),
        Hook("step", "handle_other_validations", "launch.signals:stop_all_on_sigterm"),
        Hook("before", "hf_transformers.common.get_hf_text_config(config)",
             "launch.config:drop_empty_text_config"),
        Hook("around", f"{_CONFIG}._derive_context_length(self, context_length)",
             "launch.config:settle_config"),
        Hook("around", f"{_CONFIG}._verify_quantization(self)",
             "launch.quantization:choose_quantization"),
        Hook("after", "arg_groups.model_override_base.get_default_attn_backend"
             "(server_args, use_mla_backend, model_config)", "launch.arguments:avoid_aiter"),
        Hook("around", "model_loader.utils.get_model_architecture(model_config)",
             "model.registry:choose_model"),
        Hook("around", "managers.multimodal_processor.get_mm_processor_cls(hf_config)",
             "model.registry:choose_processor"),
        Hook("around", f"{_LOADER}._get_weights_iterator(self, source)",
             "launch.checkpoint_files:read_weights"),
        Hook("around", "model_loader.loader.get_model_loader(load_config, model_config)",
             "model.weights.rank_weights:choose_loader"),
        Hook("around", "model_executor.model_runner_components.weight_updater"
             "._model_load_weights_direct(model, named_tensors)",
             "model.weights.rank_weights:update_directly"),
        Hook("after", "model_executor.pool_configurator.create_memory_pool_configurator(kvc)",
             "scheduler.pool:size_hybrid_pool"),
        Hook("after", f"{_TOKENIZER}._fix_v5_tokenizer_components"
             "(tokenizer, model_name_or_path, revision)",
             "launch.tokenizer:restore_text_splitting"),
        Hook("after", f"{_TOKENIZER}._apply_post_load_fixes()",
             "launch.tokenizer:release_parsed_vocabulary"),
        *_SAFE_DEFAULTS,
        Hook("after", f"{_MANAGER}.init_tokenizer_and_processor(self)",
             "http.checks.request:limit_inputs"),
        Hook("after", f"{_MANAGER}.init_tokenizer_and_processor(self)",
             "chat.install:install_chat"),
        Hook("before", f"{_MANAGER}.generate_request(self, obj)",
             "http.checks.request:check_batch"),
        Hook("around", f"{_MANAGER}.generate_request(self, obj)",
             "http.checks.grammar:limit_grammars"),
        Hook("around", f"{_MANAGER}.generate_request(self)", "http.results:check_results"),
        Hook("around", f"{_MANAGER}.generate_request(self, obj, request)",
             "http.streams:space_out_chunks"),
        Hook("before", f"{_MANAGER}._validate_one_request(self, obj, input_ids)",
             "http.checks.request:check_request"),
        Hook("before", f"{_MANAGER}._validate_one_request(self, obj, input_ids)",
             "launch.tokenizer:drop_second_bos"),
    ),
    Need.MODEL: (
        Hook("before", f"{_LOADER}._get_all_weights(self, model_config, model)",
             "launch.checkpoint_files:list_files"),
        Hook("after", "mem_cache.kv.routed_cache.RoutedKVCache.__init__(self, *, arena)",
             "launch.shared_pool:report_bytes"),
        Hook("after", "managers.schedule_batch.ScheduleBatch.prepare_for_extend(self)",
             "scheduler.embeddings:place_embeddings"),
        Hook("after", "model_executor.model_runner.ModelRunner.forward(self, forward_batch)",
             "scheduler.non_finite:note_peaks"),
        Hook("before", "managers.scheduler_components.batch_result_processor"
             ".SchedulerBatchResultProcessor.snapshot_auxiliary_output_starts(cls, batch, result)",
             "scheduler.non_finite:end_broken_requests"),
        Hook("after", f"{_STAGES}._pp_prepare_tensor_dict(self, result)",
             "scheduler.non_finite:send_peaks"),
        Hook("after", f"{_STAGES}._pp_prep_batch_result(self, batch, mb_metadata, pp_outputs)",
             "scheduler.non_finite:receive_peaks"),
        Hook("after", f"{_SCHEDULER}.init_request_dispatcher(self)",
             "scheduler.control:survive_control_errors"),
        Hook("around", "constrained.xgrammar_backend.XGrammarGrammarBackend.reset(self)",
             "scheduler.grammars:flush_without_waiting"),
        Hook("around", "model_executor.model_runner_components.weight_updater.WeightUpdater"
             ".update_weights_from_disk(self, model_path, load_format, weight_name_filter)",
             "model.weights.rank_weights:check_before_update"),
    ),
    Need.HTTP: (
        Hook("around", "entrypoints.openai.serving_base.OpenAIServingBase"
             "._parse_model_parameter(self, model)", "http.checks.request:split_adapter_name"),
        *(Hook("before", f"{_MANAGER}.{action}_expert_distribution_record(self)",
               "http.admin:require_expert_recorder")
          for action in ("start", "stop", "dump")),
        Hook("before", f"{_MANAGER}.configure_logging(self, obj)",
             "http.admin:check_logging"),
        Hook("before", f"{_MANAGER}.start_profile(self, req)",
             "http.admin:check_profile_plan"),
        Hook("before", f"{_MANAGER}.slow_down(self, obj)", "http.admin:check_pause"),
    ),
    Need.CHAT: (
        Hook("around", "entrypoints.openai.serving_tokenize.OpenAIServingTokenize"
             "._handle_non_streaming_request(self)", "chat.stock_routes:tokenize_off_the_loop"),
        Hook("replace", _MESSAGES, "chat.anthropic:CohereMessages"),
        Hook("override", f"{_MESSAGES}._convert_to_chat_completion_request"
             "(self, anthropic_request)",
             "chat.anthropic:CohereMessages._convert_to_chat_completion_request"),
        Hook("override", f"{_MESSAGES}._handle_non_streaming(self, chat_request)",
             "chat.anthropic:CohereMessages._handle_non_streaming"),
        Hook("override", f"{_MESSAGES}._handle_streaming(self, chat_request)",
             "chat.anthropic:CohereMessages._handle_streaming"),
        Hook("replace", _CHAT, "chat.completions:CohereChat"),
        Hook("override", f"{_CHAT}._process_messages(self, request, is_multimodal)",
             "chat.completions:CohereChat._process_messages"),
        Hook("override", f"{_CHAT}._engine_prompt(self, processed_messages, is_multimodal)",
             "chat.completions:CohereChat._engine_prompt"),
        Hook("override", f"{_CHAT}._convert_to_internal_request(self, request, raw_request)",
             "chat.completions:CohereChat._convert_to_internal_request"),
        Hook("override", f"{_CHAT}._build_chat_response(self, request, ret)",
             "chat.completions:CohereChat._build_chat_response"),
        Hook("override", f"{_CHAT}._generate_stream_content(self, *, content, index, request, "
             "created, parser_dict, has_tool_calls, choice_logprobs, continuous_usage_stats)",
             "chat.completions:CohereChat._generate_stream_content"),
        Hook("replace", _RESPONSES, "chat.responses:CohereResponses"),
        Hook("override", f"{_RESPONSES}._process_messages(self, request, is_multimodal)",
             "chat.responses:CohereResponses._process_messages"),
        Hook("override", f"{_RESPONSES}._engine_prompt(self, processed_messages, is_multimodal)",
             "chat.responses:CohereResponses._engine_prompt"),
        Hook("override", f"{_RESPONSES}._make_request(self, request)",
             "chat.responses:CohereResponses._make_request"),
        Hook("override", f"{_RESPONSES}._validate_model(self, model)",
             "chat.responses:CohereResponses._validate_model"),
        Hook("override", f"{_RESPONSES}._uses_required_tool_json(self)",
             "chat.responses:CohereResponses._uses_required_tool_json"),
        Hook("override", f"{_RESPONSES}._make_response_output_items(self, request, final_output, "
             "tokenizer, output_logprobs)",
             "chat.responses:CohereResponses._make_response_output_items"),
        Hook("override", f"{_RESPONSES}._encoding_output(self)",
             "chat.responses:CohereResponses._encoding_output"),
    ),
    Need.LORA: (
        Hook("after", "lora.utils.auto_detect_lora_target_modules(model)",
             "scheduler.lora:keep_adaptable"),
        Hook("around", "lora.lora_config.LoRAConfig.get_lora_config(self)",
             "scheduler.lora:read_config"),
        Hook("around", "lora.lora_manager.LoRAManager.load_lora_adapter_from_tensors"
             "(self, lora_ref, tensors, config_dict)", "scheduler.lora:load_from_tensors"),
        Hook("before", "lora.lora.LoRAAdapter._normalize_weights(self)",
             "scheduler.lora:check_adapter"),
        Hook("before", "lora.mem_pool.LoRAMemoryPool.load_lora_weight_to_buffer"
             "(self, uid, buffer_id)", "scheduler.lora:clear_vocabulary_slot"),
        Hook("around", "lora.layers.ParallelLMHeadWithLoRA.forward(self, hidden_states)",
             "scheduler.lora:multiply_quantised_head"),
        Hook("around", f"{_SCHEDULER}._run_lora_update(self)",
             "scheduler.lora:survive_refusal"),
    ),
    Need.NGRAM_CHAINS: (
        Hook("after", "speculative.ngram_worker.NGRAMWorker._prepare_draft_tokens(self)",
             "scheduler.ngram_chains:keep_deepest_branch"),
    ),
    Need.SHARDED_STATE: (
        Hook("override", f"{_LOADER}._get_weights_iterator(self, source)",
             "model.weights.sharded_loader:RankFileLoader._get_weights_iterator"),
    ),
    Need.CPU: (
        Hook("step", "handle_missing_default_values", "cpu.defaults:default_device"),
        Hook("step", "handle_missing_default_values", "cpu.refusals:refuse_gpu_flags"),
        Hook("step", "handle_cpu_backends", "cpu.defaults:default_backends"),
        Hook("step", "handle_speculative_decoding", "cpu.drafting.flags:prepare_drafts"),
        Hook("replace", "utils.numa_utils.init_threads_binding(*, numa_index, world_size)",
             "cpu.defaults:share_cores"),
        Hook("replace", "distributed.bootstrap._init_cpu_threads_env()",
             "cpu.defaults:skip_stock_thread_setup"),
        Hook("replace", "configs.update_config.adjust_config_with_unaligned_cpu_tp(model_config)",
             "cpu.defaults:keep_true_sizes"),
        Hook("replace", "utils.get_free_cpu_memory()", "cpu.defaults:count_page_cache_as_free"),
        Hook("after", "utils.get_available_gpu_memory()", "cpu.defaults:share_memory"),
        Hook("before", f"{_KV_SETUP}.config_from_budget(self, budget_bytes, *, cap_tokens)",
             "cpu.defaults:limit_default_pool"),
        Hook("after", f"{_KV_SETUP}.resolve_max_num_reqs(self)",
             "cpu.defaults:limit_default_requests"),
        Hook("before", "server_args.ServerArgs.check_server_args(self)",
             "cpu.refusals:check_launch"),
        Hook("after", "server_args.ServerArgs.check_server_args(self)",
             "cpu.forking:fork_children"),
        Hook("before", f"{_MANAGER}.release_memory_occupation(self)",
             "cpu.refusals:refuse_release"),
        Hook("replace", "mem_cache.allocation.assign_req_to_token_pool_func(req_pool_indices, "
             "req_to_token, start_offset, end_offset, out_cache_loc)",
             "cpu.drafting.slots:record_draft_slots"),
        Hook("after", "model_executor.forward_batch_info.ForwardBatch.init_new(cls, batch)",
             "cpu.seeds:note_seeds"),
        Hook("replace", "model_executor.model_runner.ModelRunner"
             ".maybe_enable_batch_invariant_mode(self)", "cpu.seeds:keep_pytorchs_operations"),
        *_SAFE_DEFAULTS,
    ),
    Need.CPU_SCHEDULER: (
        Hook("before", f"{_SCHEDULER}._handle_generate_request(self, recv_req)",
             "cpu.drafting.slots:hide_min_p"),
        Hook("before", f"{_SCHEDULER}.init_req_max_new_tokens(self, req)",
             "cpu.drafting.slots:restore_min_p"),
        Hook("around", "layers.sampler.sampler_argmax(logits)", "cpu.shortcuts:pick_best_tokens"),
        Hook("override", "layers.sampler.Sampler._sample_from_probs(self, probs, sampling_info, "
             "positions)", "cpu.sampler:CpuSampler._sample_from_probs"),
        Hook("override", "layers.sampler.Sampler._sample_from_logprobs(self, logprobs, "
             "sampling_info, positions)", "cpu.sampler:CpuSampler._sample_from_logprobs"),
    ),
    Need.CPU_SHARED_POOL: (
        Hook("around", "platforms.interface.reject_out_of_tree_path(platform, *, subsystem)",
             "cpu.arena:allow_unified_memory"),
        Hook("after", "mem_cache.kv.sizing._request_estimate(plan, inp)",
             "cpu.defaults:limit_default_requests"),
        Hook("replace", _ARENA, "cpu.arena:PagedArena"),
        Hook("override", f"{_ARENA}._initialize(self, raw)", "cpu.arena:PagedArena._initialize"),
        Hook("after", "mem_cache.kv.alloc.chain.ChainAllocator.flush_opportunistic(self)",
             "cpu.arena:release_gap"),
        Hook("replace", "mem_cache.kv.alloc.band.record_function", "cpu.shortcuts:ProfiledSpan"),
        Hook("around", "mem_cache.kv.alloc.id_space.UnitIds._translate(self, loc, *, dcp_size, "
             "out, out_width)", "cpu.shortcuts:look_up_slots"),
    ),
    Need.CPU_LORA: (
        Hook("around", "lora.lora_manager.LoRAManager.__init__(self, *, dtype, lora_backend)",
             "cpu.lora:manage_on_cpu"),
    ),
}
# fmt: on
