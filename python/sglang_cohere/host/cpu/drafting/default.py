"""Whether a launch that names no speculative algorithm drafts from its prompts."""

import logging
from typing import Any

from sglang_cohere.host.architectures import OUR_IMPLEMENTATIONS
from sglang_cohere.host.launch.devices import uses_our_kernels
from sglang_cohere.host.launch.obstacles import first_obstacle
from sglang_cohere.host.launch.plan import plan_for_flags
from sglang_cohere.host.launch.shared_pool import runs_one_batch

logger = logging.getLogger(__name__)

# SGLang refuses each of these beside drafts, or a field of a request that needs it.
_SWITCHES = (
    "disable_hybrid_swa_memory",  # Beam search.
    "disable_radix_cache",  # Beam search, and input_embeds.
    "enable_mixed_chunk",
    "enable_return_aux_hidden_states",
    "enable_torch_compile",
    "enable_watermark",
    "is_embedding",
    "radix_cache_backend",
)


def default_algorithm(server_args: Any, flags: Any) -> str:
    """NGRAM wherever it changes no reply and rules out no flag or field, and otherwise NONE."""
    plan = plan_for_flags(server_args)
    if not plan or flags.model_impl not in OUR_IMPLEMENTATIONS:
        return "NONE"
    if flags.speculative_draft_model_path:
        raise ValueError(
            "--speculative-draft-model-path needs --speculative-algorithm STANDALONE or EAGLE."
        )
    if not plan.spec.mixes_layer_kinds:
        obstacle: str | None = "this model's beam search"
    else:
        obstacle = _obstacle(flags)
    if obstacle:
        logger.info("sglang-cohere makes no drafts from the prompt, because of %s.", obstacle)
    return "NONE" if obstacle else "NGRAM"


def _obstacle(flags: Any) -> str | None:
    from sglang.srt.arg_groups.model_override_base import attention_backends_of

    others = {
        "--attention-backend": not uses_our_kernels(attention_backends_of(flags)),
        "--attn-dp-size": (flags.attn_dp_size or 1) > 1,
        "--page-size": (flags.page_size or 1) > 1,
        "--pp-size": flags.pp_size > 1,
        "--startup-weight-load-mode": flags.startup_weight_load_mode != "serial",
        "--weight-cache-mode": flags.weight_cache_mode != "off",
        "SGLang's benchmark of one batch": runs_one_batch(),
        # These two round a token in a way that depends on the batch.
        "LoRA": flags.enable_lora or flags.lora_paths,
        "a --tp-size above 2": flags.tp_size > 2,
    }
    return first_obstacle(flags, _SWITCHES, others)
