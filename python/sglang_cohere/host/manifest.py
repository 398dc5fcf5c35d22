"""Everything that we change in SGLang, and every private name of its that we rely on.

Each function's docstring says why it exists and when it can go. `cpu/manifest.py` has the rows of
the CPU platform. `test/host/test_manifest.py` checks all rows against the installed SGLang.
"""

import pkgutil
from typing import Any, Literal, NamedTuple

SUPPORTED_VERSIONS = ">=1.0.1,<1.1"


class Hook(NamedTuple):
    kind: Literal["step", "before", "after", "around", "replace", "override", "wrap"]
    """How ours gets to run.

    - step: around a stage of SGLang's argument pipeline, which is a public extension point.
    - before, after, around, replace: through SGLang's registry of hooks.
    - override: as a private method of a class that extends one of SGLang's.
    - wrap: another row's function calls it, and it wraps a part of a running server.
    """
    target: str
    """A step's name, or a path in `sglang.srt` with the parameters that we rely on."""
    function: str
    """Ours, as a path in `host`. It is imported only by a launch that needs it."""

    @property
    def path(self) -> str:
        return self.target if self.kind == "step" else f"sglang.srt.{self.target.split('(')[0]}"

    def load(self) -> Any:
        return pkgutil.resolve_name(f"{__package__}.{self.function}")


MANAGER = "managers.tokenizer_manager.TokenizerManager"
_APP = "entrypoints.http_server.app"
_CONFIG = "configs.model_config.ModelConfig"
_LOADER = "model_loader.loader.DefaultModelLoader"
_SCHEDULER = "managers.scheduler.Scheduler"
_STAGES = "managers.scheduler_pp_mixin.SchedulerPPMixin"
_UPDATER = "model_executor.model_runner_components.weight_updater"

# fmt: off
# In any process that imports SGLang.
EVERY_PROCESS = (
    Hook("step", "handle_hardware_runtime_validation", "plugin_loading:load_plugin"),
)

# Our CPU platform asks for these too, so that they hold for any model on it.
SAFE_DEFAULTS = (
    Hook("around", f"{MANAGER}.init_tokenizer_and_processor(self)", "http.setup:guard_server"),
    Hook("wrap", f"{_APP}.middleware_stack", "http.setup:refuse_other_sites"),
    Hook("around", "distributed.bootstrap._init_parallel_groups(*, dist_init_method, server_args)",
         "scheduler.listening:meet_on_loopback"),
)

# In any launch. Each leaves other models alone.
EVERY_LAUNCH = (
    Hook("after", "server_args.ServerArgs.add_cli_args(parser)", "launch.endings:shorten_usage"),
    Hook("step", "handle_model_source_paths", "launch.checkpoint_files:prepare_files"),
    Hook("step", "handle_hicache", "launch.prompt_cache:prepare_prompt_cache"),
    Hook("step", "handle_speculative_decoding", "launch.speculation:prepare_speculation"),
    Hook("step", "handle_page_major_kv_layout", "launch.shared_pool:share_by_default"),
    Hook("step", "handle_other_validations", "launch.arguments:check_arguments"),
    Hook("before", "hf_transformers.common.get_hf_text_config(config)",
         "launch.config:drop_empty_text_config"),
    Hook("around", f"{_CONFIG}._derive_context_length(self, context_length)",
         "launch.config:make_plan"),
    Hook("around", f"{_CONFIG}._verify_quantization(self)",
         "launch.quantization:choose_quantization"),
    Hook("after", "arg_groups.model_override_base.get_default_attn_backend"
         "(server_args, use_mla_backend, model_config)", "launch.arguments:avoid_aiter"),
    Hook("around", "hf_transformers.tokenizer.get_tokenizer(tokenizer_name)",
         "launch.tokenizer:load_tokenizer"),
    Hook("around", "model_loader.utils.get_model_architecture(model_config)",
         "model.registry:choose_model"),
    Hook("around", "model_loader.loader.get_model_loader(load_config, model_config)",
         "model.weights.files:choose_loader"),
    Hook("around", f"{_LOADER}._get_weights_iterator(self, source)",
         "model.weights.files:read_weights"),
    Hook("after", "model_executor.pool_configurator.create_memory_pool_configurator(kvc)",
         "scheduler.pool:size_hybrid_pool"),
    Hook("around", "managers.multimodal_processor.get_mm_processor_cls(hf_config)",
         "http.processors:choose_processor"),
    *SAFE_DEFAULTS,
    Hook("around", f"{MANAGER}.generate_request(self, obj, request)",
         "http.generation:guard_generation"),
    Hook("before", f"{MANAGER}._validate_one_request(self, obj, input_ids)",
         "http.checks.request:check_request"),
    Hook("after", f"{MANAGER}.init_tokenizer_and_processor(self)", "chat.install:install_chat"),
)

# In a scheduler that builds a Cohere model.
MODEL = (
    Hook("before", f"{_LOADER}._get_all_weights(self, model_config, model)",
         "model.weights.files:list_files"),
    Hook("around", f"{_UPDATER}._model_load_weights_direct(model, named_tensors)",
         "model.weights.updates:update_directly"),
    Hook("around", f"{_UPDATER}.WeightUpdater.update_weights_from_disk"
         "(self, model_path, load_format, weight_name_filter)",
         "model.weights.updates:check_before_update"),
    Hook("after", "mem_cache.kv.routed_cache.RoutedKVCache.__init__(self, *, arena)",
         "scheduler.pool:report_bytes"),
    Hook("after", "mem_cache.unified_radix_cache.UnifiedRadixCache.checkpoint_into_tree"
         "(self, req, *, up_to)", "scheduler.branch_points:keep_branch_points"),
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
)

# In that scheduler, with LoRA.
LORA = (
    Hook("after", "lora.utils.auto_detect_lora_target_modules(model)",
         "scheduler.lora:keep_adaptable"),
    Hook("around", "lora.lora_config.LoRAConfig.get_lora_config(self)",
         "scheduler.lora:read_config"),
    Hook("around", "lora.lora_manager.LoRAManager.load_lora_adapter_from_tensors"
         "(self, lora_ref, tensors, config_dict)", "scheduler.lora:load_from_tensors"),
    Hook("before", "lora.lora.LoRAAdapter._normalize_weights(self)",
         "scheduler.lora:check_adapter"),
    Hook("around", "lora.layers.ParallelLMHeadWithLoRA.forward(self, hidden_states)",
         "scheduler.lora:multiply_quantised_head"),
    Hook("around", f"{_SCHEDULER}._run_lora_update(self)", "scheduler.lora:survive_refusal"),
)

# In that scheduler, on a GPU whose attention backend needs NGRAM's drafts not to branch.
NGRAM_CHAINS = (
    Hook("after", "speculative.ngram_worker.NGRAMWorker._prepare_draft_tokens(self)",
         "scheduler.ngram_chains:keep_deepest_branch"),
)

# In the HTTP server of a Cohere model.
HTTP = (
    Hook("around", "entrypoints.openai.serving_base.OpenAIServingBase"
         "._parse_model_parameter(self, model)", "http.checks.request:split_adapter_name"),
    Hook("after", "entrypoints.http_server._wait_and_warmup(server_args)", "http.ready:say_ready"),
    Hook("wrap", f"{_APP}.build_middleware_stack", "http.setup:accept_key_header"),
    Hook("wrap", f"{_APP}.router.middleware_stack", "http.setup:limit_bodies"),
    Hook("wrap", f"{_APP}.routes", "http.admin:guard_admin_routes"),
    Hook("wrap", f"{MANAGER}.tokenizer.encode", "http.setup:limit_encoding"),
)

# In that server, if it has our chat.
CHAT = (
    Hook("wrap", f"{_APP}.routes", "chat.routes:add_routes"),
    *(Hook("wrap", f"{MANAGER}.tokenizer.{method}", "chat.stock_routes:escape_control_tokens")
      for method in ("apply_chat_template", "encode")),
)
# fmt: on

# The other private names that we use, under the module of `sglang.srt` that defines them.
PRIVATE_NAMES = {
    "arg_groups.fields.schedule": ["_swa_full_tokens_ratio_explicitly_set"],
    "arg_groups.resolution_hooks": ["_HOOKS"],
    "constrained.xgrammar_backend": ["_tokenizer_info"],
    "hf_transformers.tokenizer": ["_apply_post_load_fixes"],
    "lora.layers": ["_get_lm_head_batch_info"],
    "managers.scheduler": ["_request_dispatcher"],
    "model_executor.pool_configurator": [
        "_cell_size",
        "_make_pool_config",
        "_swa_cell_bytes",
        "_swa_full_tokens_ratio",
    ],
    "model_loader.loader": ["_prepare_weights"],
}

# We also add two attributes, each for a typed value that SGLang has no field for: `cohere_plan` on
# a ModelConfig, and `peaks` on a LogitsProcessorOutput.
